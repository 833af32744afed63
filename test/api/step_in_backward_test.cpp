#include <catch2/catch_approx.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "support/saved.h"

namespace fsdp::test {
namespace {

using PathOf = std::function<std::vector<int>(int step)>;

// Each step has three backwards: one under `no_sync`, one that is reduced, and the last.
StateDict weights_after(bool steps_in_backward, const ShardOptions& options,
                        const PathOf& path_of) {
  seed(0);
  Stack model(5);
  model.layers[3]->weight = model.layers[0]->weight;
  model.layers[2]->bias.requires_grad_(false);
  shard_children(model, options);
  // The test device has the CPU's fused kernel, whose rounding depends on how tensors are joined.
  optim::AdamW fused(distinct_parameters(model), 0.05);
  torch::optim::AdamW stock(distinct_parameters(model), 0.05);
  torch::optim::AdamW& optimizer = device().is_privateuseone() ? stock : fused;
  const auto backward = [&](int step) {
    model.through(path_of(step), model.input(rank(), step)).square().mean().backward();
  };
  for (int step = 0; step < 12; step += 3) {
    optimizer.zero_grad(/*set_to_none=*/step != 6);
    if (step > 0) {
      backward(step);
      const NoSync accumulating(sharded_module(model));
      backward(step + 1);
    }
    std::optional<StepInBackward> scope;
    if (steps_in_backward) {
      scope.emplace(model, optimizer);
    }
    backward(step + 2);
    if (!steps_in_backward) {
      optimizer.step();
    }
  }
  return full_state_dict(model);
}

TEST_CASE("stepping in backward gives the same bits as stepping afterwards", "[stepping]") {
  const Mesh mesh = GENERATE(from_range(all_meshes()));
  const std::array<PathOf, 2> paths{
      [](int /*step*/) { return std::vector{0, 1, 2, 3, 4}; },
      [](int step) { return step % 3 == 2 ? std::vector{1, 0, 2, 1} : std::vector{4, 3}; }};
  for (std::size_t i = 0; i < paths.size() + 1; ++i) {
    ShardOptions options{.mesh = mesh};
    options.offload_policy = i == paths.size() ? std::optional(CPUOffloadPolicy()) : std::nullopt;
    const PathOf& path = paths.at(i % paths.size());
    INFO("path " << i << ", shards of " << mesh.shard.value_or(0) << ", copies "
                 << mesh.replicate.value_or(0));
    require_same(weights_after(true, options, path), weights_after(false, options, path));
  }
}

// Which ranks' gradients share a reduction depends on the schedule, and so does the rounding.
TEST_CASE("ranks that take different paths can step in backward", "[stepping]") {
  const ShardOptions options{.mesh = GENERATE(from_range(all_meshes()))};
  const PathOf path = [](int step) {
    return std::vector{(rank() + step) % 5, 2, (2 * rank()) % 5};
  };
  require_same(weights_after(true, options, path), weights_after(false, options, path), 1e-6);
}

TEST_CASE("stepping in backward keeps two units' gradients, as estimated", "[stepping]") {
  collectives::barrier(world());
  Stack model(8, 72);
  const ShardOptions options{.auto_wrap = wrap::by_name("*")};
  const MemoryUse estimate =
      estimate_memory(model, {.ranks = ranks(),
                              .shard = options,
                              .backend = world().backend() == "none" ? "shm" : world().backend(),
                              .resident_budget = 0,
                              .eight_bit_state = true,
                              .step_in_backward = true});
  shard(model, options);
  world().reset_peak_stats();
  optim::AdamW8bit optimizer(model.parameters());
  const StepInBackward scope(model, optimizer);
  for (int step = 0; step < 3; ++step) {
    model.loss(rank(), step).backward();
  }
  const MemoryReport report = memory_report(model, optimizer);
  REQUIRE(report.peak.gradients == 2 * report.peak.shards / 8);
  REQUIRE(report.current.gradients == 0);
  REQUIRE(estimate.gradients == report.peak.gradients);
  const Tensor most = collectives::all_reduce(torch::tensor(report.peak.optimizer),
                                              collectives::ReduceOp::Max, world());
  REQUIRE(estimate.optimizer == Catch::Approx(most.item<double>()).epsilon(0.05));
}

TEST_CASE("hooks run as their unit is reduced", "[stepping]") {
  Stack model(4);
  shard_children(model);
  std::vector<std::int64_t> reductions_before;
  for (const Tensor& weight : {model.parameters()[6], model.parameters()[0]}) {
    weight.register_hook([&](const Tensor& /*gradient*/) {
      reductions_before.push_back(world().stats().reductions);
    });
  }
  const StepInBackward scope(model);
  model.loss(rank(), 0).backward();
  REQUIRE(reductions_before.at(1) - reductions_before.at(0) == 2);
  REQUIRE(full_tensor(model.parameters()[6].grad()).norm().item<double>() > 0);
}

TEST_CASE("what can't follow a step in backward is refused by name", "[stepping]") {
  Stack model(3);
  shard_children(model);
  torch::optim::SGD optimizer = make_sgd(model);
  Muon muon(std::vector{model.parameters()[0]});
  require_refusal([&] { const StepInBackward scope(model, muon); }, {"element by element", "Muon"});
  torch::optim::SGD foreign(std::vector{torch::ones(3).requires_grad_()}, 0.1);
  require_refusal([&] { const StepInBackward scope(model, foreign); }, {"shape [3]"});

  const StepInBackward scope(model, optimizer);
  require_refusal([&] { const StepInBackward again(model, optimizer); }, {"already steps"});
  model.loss(rank(), 0).backward();
  const std::vector<std::function<void()>> uses{
      [&] { clip_grad_norm(model, 1); }, [&] { nn::utils::clip_grad_norm_(model.parameters(), 1); },
      [&] { optimizer.step(); }, [&] { optim::AdamW(model.parameters()).step(); }};
  for (const auto& use : uses) {
    require_refusal(use,
                    {"the gradient of parameter 'layer0.weight'", "has stepped the optimizer"});
  }
  const Tensor x = model.input(rank(), 0).requires_grad_();
  require_refusal(
      [&] {
        checkpoint([&](const Tensor& y) { return model.through({0}, y); },
                   checkpoint([&](const Tensor& y) { return model.through({0, 1}, y); }, x))
            .sum()
            .backward();
      },
      {"needs parameter 'layer0.", "again"});
}

}  // namespace
}  // namespace fsdp::test

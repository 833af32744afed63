#include <ATen/record_function.h>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "support/saved.h"

namespace fsdp::test {
namespace {

using torch::optim::AdamWOptions;
using StockAdamW = torch::optim::AdamW;
using FusedAdamW = fsdp::optim::AdamW;
using Groups = std::vector<torch::optim::OptimizerParamGroup>;

// Ours where the model is sharded, and LibTorch's in the plain run.
std::unique_ptr<StockAdamW> adamw_for(const Run& run, const Groups& groups,
                                      const AdamWOptions& options = AdamWOptions(0.05)) {
  return run.sharded() ? std::make_unique<FusedAdamW>(groups, options)
                       : std::make_unique<StockAdamW>(groups, options);
}

// For each operator that the work calls itself, its name and the length of its first list.
using Operators = std::vector<std::pair<std::string, std::size_t>>;

Operators operators_in(const std::function<void()>& work) {
  static Operators seen;
  seen.clear();
  const auto note = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    const bool has_list = !call.inputs().empty() && call.inputs()[0].isTensorList();
    seen.emplace_back(call.name(), has_list ? call.inputs()[0].toListRef().size() : 0);
    return nullptr;
  };
  const auto handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(note).needsInputs(true));
  work();
  at::removeCallback(handle);
  return seen;
}

TEST_CASE("the fused AdamW gives the stock one's weights", "[adamw]") {
  const Mesh mesh = GENERATE(from_range(all_meshes()));
  const bool amsgrad = GENERATE(false, true);
  check_parity([&](Run& run) {
    Awkward model;
    run.shard_children(model, {.mesh = mesh});
    const auto optimizer = adamw_for(
        run, {distinct_parameters(model)},
        AdamWOptions(0.02).betas({0.8, 0.9}).eps(1e-5).weight_decay(0.1).amsgrad(amsgrad));
    run.train(model, *optimizer, 4, [&](int r, int step) { return model.loss(r, step); });
  });
}

TEST_CASE("the fused AdamW follows groups, a schedule and clipping", "[adamw]") {
  check_parity([&](Run& run) {
    Stack model(3, 19);
    run.shard(model);
    std::array<std::vector<Tensor>, 2> by_rank;
    for (const Tensor& parameter : model.named_parameters().values()) {
      by_rank.at(parameter.dim() - 1).push_back(parameter);
    }
    const auto optimizer = adamw_for(
        run, {{by_rank[0], std::make_unique<AdamWOptions>(AdamWOptions(0.01).weight_decay(0))},
              {by_rank[1]}});
    torch::optim::StepLR schedule(*optimizer, 1, 0.5);
    for (int step = 0; step < 3; ++step) {
      optimizer->zero_grad();
      run.mean([&](int r) { return model.loss(r, step); }).backward();
      run.clip(model, 0.01);
      optimizer->step();
      schedule.step();
      run.observe(model);
    }
  });
}

TEST_CASE("parameters that miss steps keep their own count", "[adamw]") {
  check_parity([&](Run& run) {
    Stack model(4);
    run.shard(model);
    const auto optimizer = adamw_for(run, {model.parameters()});
    run.train(model, *optimizer, 6, [&](int r, int step) {
      return model.through({step % 3, 3}, model.input(r, step)).square().mean();
    });
  });
}

TEST_CASE("the fused AdamW takes a parameter twice, plain ones, and a closure", "[adamw]") {
  check_parity([&](Run& run) {
    Stack model(2);
    run.shard_children(model);
    const Tensor plain = batch(0, 0, {4, 3}).requires_grad_();
    const Tensor strided = batch(0, 1, {4, 3}).t().requires_grad_();
    std::vector<Tensor> parameters = model.parameters();
    parameters.insert(parameters.end(), {parameters[0], plain, strided});
    const auto optimizer = adamw_for(run, {parameters});
    for (int step = 0; step < 3; ++step) {
      const torch::NoGradGuard no_grad;
      run.observe("the closure's result", optimizer->step([&] {
        optimizer->zero_grad();
        run.mean([&](int r) { return model.loss(r, step); }).backward();
        const Tensor rest = plain.matmul(strided).sin().sum();
        rest.backward();
        return rest;
      }));
      run.observe(model);
      run.observe("a plain parameter", plain);
      run.observe("a strided one", strided);
    }
  });
}

TEST_CASE("a steady fused step is one kernel over one run a unit", "[adamw]") {
  Stack model(6, 16);
  shard(model.layers[0]);
  shard(model);
  FusedAdamW optimizer(model.parameters());
  take_step(model, optimizer);
  optimizer.zero_grad();
  model.loss(rank(), 1).backward();
  Operators operators = operators_in([&] { optimizer.step(); });
  std::erase_if(operators, [](const auto& each) { return each.second == 0; });
  REQUIRE(operators == Operators{{"aten::_fused_adamw_", 2}});
}

TEST_CASE("a fused step makes a graph that was built before it stale", "[adamw]") {
  Stack model(2);
  shard_children(model);
  FusedAdamW optimizer(model.parameters());
  model.loss(rank(), 0).backward();
  const Tensor loss = model.loss(rank(), 1);
  optimizer.step();
  REQUIRE_THROWS_WITH(loss.backward(), ContainsSubstring("modified"));
}

TEST_CASE("the fused AdamW resumes bit for bit, and shares the stock checkpoint", "[adamw]") {
  const SharedFolder folder;
  Awkward model;
  shard_children(model);
  FusedAdamW optimizer(distinct_parameters(model), AdamWOptions(0.02).amsgrad(true));
  model.train_steps(optimizer, 0, 2);
  save_checkpoint(folder / "fused", model, optimizer);
  const OptimizerStateDict saved = full_optimizer_state_dict(model, optimizer);
  model.train_steps(optimizer, 2, 4);
  const StateDict expected = full_state_dict(model);

  StockAdamW stock(distinct_parameters(model));
  load_checkpoint(folder / "fused", model, stock);
  require_same(full_optimizer_state_dict(model, stock), saved);
  save_checkpoint(folder / "stock", model, stock);

  FusedAdamW resumed(distinct_parameters(model));
  load_checkpoint(folder / "stock", model, resumed);
  model.train_steps(resumed, 2, 4);
  require_same(full_state_dict(model), expected);
}

TEST_CASE("state that the program holds follows the fused AdamW", "[adamw]") {
  Stack model(2, 16);
  shard(model);
  FusedAdamW optimizer(model.parameters());
  optimizer.zero_grad();
  model.loss(rank(), 0).backward();
  optimizer.StockAdamW::step();  // Its moments lie apart, so ours moves them.
  std::vector<std::pair<const torch::optim::AdamWParamState*, Tensor>> held;
  for (const auto& [parameter, state] : optimizer.state()) {
    const auto& own = dynamic_cast<const torch::optim::AdamWParamState&>(*state);
    held.emplace_back(&own, own.exp_avg());
  }
  take_step(model, optimizer);
  const LocalScope rows;
  for (const auto& [state, average] : held) {
    REQUIRE(average.equal(state->exp_avg()));
  }
}

TEST_CASE("an archive of the fused AdamW opens in a plain program", "[adamw]") {
  const SharedFolder folder;
  Stack model(2);
  shard(model);
  FusedAdamW optimizer(model.parameters());
  take_step(model, optimizer);
  export_archive(optimizer, folder / "optimizer.pt");
  const StateDict expected =
      full_optimizer_state_dict(model, optimizer, {.cpu_offload = true}).state;

  const Stack plain(2);
  StockAdamW stock(plain.parameters());
  torch::load(stock, (folder / "optimizer.pt").string());
  for (const auto& parameter : plain.named_parameters()) {
    const auto& state = dynamic_cast<torch::optim::AdamWParamState&>(
        *stock.state().at(parameter->unsafeGetTensorImpl()));
    REQUIRE(state.step() == 1);
    REQUIRE(state.exp_avg_sq().equal(expected[parameter.key() + ".exp_avg_sq"]));
  }
}

}  // namespace
}  // namespace fsdp::test

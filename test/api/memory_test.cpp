#include <catch2/generators/catch_generators.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

struct Speller : nn::Module {
  explicit Speller(int depth)
      : embedding(register_module("embedding", nn::Embedding(100, 32))),
        stack(register_module("stack", std::make_shared<Stack>(depth, 32))),
        head(register_module("head", nn::Linear(32, 100))) {}

  Tensor forward(const Tensor& tokens, bool through_call) {
    Tensor x = embedding(tokens);
    for (nn::Linear& layer : stack->layers) {
      x = through_call ? call(layer, x) : layer(x);
    }
    return head(x).sum();
  }

  nn::Embedding embedding;
  std::shared_ptr<Stack> stack;
  nn::Linear head;
};

struct Estimated {
  MemoryUse estimate;
  MemoryReport measured;
};

Estimated estimate_and_measure(int depth, ShardOptions options, bool through_call,
                               bool frozen = false) {
  collectives::barrier(world());
  Speller model = deferred_init([&] { return Speller(depth); });
  model.stack->layers[1]->weight.set_requires_grad(!frozen);
  options.auto_wrap = wrap::by_name("stack.*");
  const MemoryUse estimate =
      estimate_memory(model, {.ranks = ranks(),
                              .shard = options,
                              .through_call = through_call,
                              .backend = world().backend() == "none" ? "shm" : world().backend(),
                              .resident_budget = 0});
  shard(model, options);
  materialize(model);
  world().reset_peak_stats();
  torch::optim::AdamW optimizer(model.parameters());
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    const Tensor tokens = token_batch(rank(), step, {4}, 100);
    (through_call ? call(model, tokens, true) : model.forward(tokens, false)).backward();
    optimizer.step();
  }
  return {estimate, memory_report(model, optimizer)};
}

std::int64_t on_fullest_rank(std::int64_t bytes) {
  return collectives::all_reduce(torch::tensor(bytes), collectives::ReduceOp::Max, world())
      .item<std::int64_t>();
}

TEST_CASE("the estimate is within 5% of the peak of each kind", "[memory]") {
  const bool through_call = GENERATE(false, true);
  std::vector<ShardOptions> variants{
      {.reshard_after_forward = false},
      {.reshard_after_forward = ranks() % 2 == 0 ? 2 : 1},
      {.mp_policy = {.param_dtype = torch::kBFloat16, .reduce_dtype = torch::kFloat}},
      {.offload_policy = CPUOffloadPolicy()}};
  for (const Mesh& mesh : all_meshes()) {
    variants.push_back({.mesh = mesh});
  }
  for (std::size_t variant = 0; variant < variants.size(); ++variant) {
    const auto [estimate, measured] =
        estimate_and_measure(5, variants[variant], through_call, /*frozen=*/variant == 3);
    INFO("variant " << variant);
    for (const auto kind :
         {&MemoryUse::shards, &MemoryUse::gradients, &MemoryUse::optimizer, &MemoryUse::gathered,
          &MemoryUse::pool, &MemoryUse::total, &MemoryUse::offloaded}) {
      const std::int64_t peak = on_fullest_rank(measured.peak.*kind);
      CAPTURE(estimate.*kind, peak);
      REQUIRE(std::abs(estimate.*kind - peak) * 20 <= peak);
    }
    const MemoryUse& now = measured.current;
    REQUIRE(now.total == now.shards + now.gradients + now.optimizer + now.gathered + now.pool);
    REQUIRE(now.gathered == 0);
  }
}

TEST_CASE("gathered bytes don't grow at ten times the depth", "[memory]") {
  const ShardOptions options{.mp_policy = {.param_dtype = torch::kBFloat16}};
  const MemoryUse shallow = estimate_and_measure(16, options, false).measured.peak;
  const MemoryUse deep = estimate_and_measure(160, options, false).measured.peak;
  REQUIRE(shallow.gathered > 0);
  REQUIRE(deep.gathered == shallow.gathered);
  REQUIRE(deep.shards > 5 * shallow.shards);
}

TEST_CASE("an estimate needs no world of its size, and refuses what fully_shard would",
          "[memory]") {
  const Stack model = deferred_init([] { return Stack(10, 4096); });
  const auto estimate = [&](int size, const Mesh& mesh = {}) {
    return estimate_memory(
        model, {.ranks = size, .shard = {.auto_wrap = wrap::by_type<nn::Linear>(), .mesh = mesh}});
  };
  constexpr std::int64_t kBytes = 10LL * 4096 * 4097 * 4;
  REQUIRE(estimate(1).optimizer == 2 * kBytes);
  REQUIRE(estimate(64).shards * 64 >= kBytes);
  REQUIRE(estimate(64).shards * 62 < kBytes);
  REQUIRE_THAT(c10::str(estimate(1)),
               ContainsSubstring("optimizer") && ContainsSubstring("1280.3"));
  require_refusal([&] { estimate(0); }, {"0 ranks"});
  require_refusal([&] { estimate(6, {.shard = 4}); }, {"doesn't fit the world's 6 rank(s)"});
}

}  // namespace
}  // namespace fsdp::test

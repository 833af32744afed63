// What a step costs in collectives and bytes.

#include <catch2/generators/catch_generators.hpp>

#include "engine/engine.h"
#include "support/models.h"

namespace fsdp::test {
namespace {

constexpr std::int64_t kWidth = 96;
constexpr std::int64_t kLayerBytes = ((kWidth * kWidth) + kWidth) * 4;
// At most a row of padding for each rank.
std::int64_t unit_bytes() {
  return kLayerBytes + (ranks() * kWidth * 4);
}

Stats steady_cost_of(const std::function<void()>& step) {
  for (int i = 0; i < 3; ++i) {
    step();
  }
  return cost_of(step);
}

TEST_CASE("a steady step", "[economy]") {
  const bool reshard = GENERATE(true, false);
  Stack model(8, kWidth);
  shard_children(model, {.reshard_after_forward = reshard});
  torch::optim::AdamW optimizer(model.parameters());
  const Stats cost = steady_cost_of([&] { take_step(model, optimizer); });
  // Backward finds the last two layers resident, and doesn't read the first one's weight.
  REQUIRE(cost.gathers == (reshard ? 8 + 5 : 8));
  REQUIRE(cost.reductions == 8);
  REQUIRE(cost.votes == 2);
  require_steady_buffers(cost, model);
  REQUIRE(cost.prefetch_misses == 1);  // Nothing comes before the first.
  REQUIRE(cost.prefetch_hits == cost.gathers - 1);
  REQUIRE(cost.resident_bytes == 0);
  REQUIRE(cost.peak_resident_bytes <= (reshard ? 2 : 8) * unit_bytes());
  // Shards and gradients, the resident units, two inboxes and the peers' pieces.
  REQUIRE(cost.peak_live_bytes <= ((2 * 8 / ranks()) + (reshard ? 2 : 8) + 4) * unit_bytes());
}

TEST_CASE("the next unit is on its way, and a reduction starts before backward ends", "[economy]") {
  Stack model(6, kWidth);
  shard_children(model);
  torch::optim::SGD optimizer = make_sgd(model);
  take_step(model, optimizer);

  Tensor x;
  REQUIRE(cost_of([&] { x = model.through({0}, model.input(rank(), 0)); }).gathers == 2);
  const std::int64_t before = world().stats().reductions;
  std::int64_t during = 0;
  x.register_hook([&](const Tensor&) { during = world().stats().reductions - before; });
  model.through({1, 2, 3, 4, 5}, x).sum().backward();
  REQUIRE(during == 5);
}

TEST_CASE("adapters on frozen layers: resident bytes don't grow with depth", "[economy]") {
  const int depth = GENERATE(3, 12);
  check_parity(
      [&](Run& run) {
        Stack model(depth, kWidth);
        for (const auto& layer : model.layers) {
          layer->weight.set_requires_grad(false);
        }
        run.shard_children(model);
        const Stats cost = cost_of([&] { run.train(model, 3, model.losses()); });
        REQUIRE(cost.peak_resident_bytes <= 2 * unit_bytes());
        REQUIRE(cost.peak_live_bytes <= ((depth / ranks()) + 7) * unit_bytes());
      },
      kSinglePrecision);
}

TEST_CASE("a forward without a backward leaves nothing pinned", "[economy]") {
  Stack model(8, kWidth);
  shard_children(model);
  std::vector<Tensor> graphs;
  const Stats cost = cost_of([&] {
    for (int i = 0; i < 3; ++i) {
      graphs.push_back(model.loss(rank(), i));
    }
  });
  REQUIRE(cost.peak_resident_bytes <= 2 * unit_bytes());
}

TEST_CASE("inference prefetches too, and plays no reductions", "[economy]") {
  Stack model(8, kWidth);
  shard_children(model);
  torch::optim::SGD optimizer = make_sgd(model);
  take_step(model, optimizer);
  take_step(model, optimizer);
  const auto infer = [&] {
    const torch::NoGradGuard no_grad;
    model.loss(rank(), 0);
  };
  Stats steady;
  REQUIRE(cost_of([&] { steady = steady_cost_of(infer); }).reductions == 0);
  REQUIRE(steady.gathers == 8);
  REQUIRE(steady.votes == 1);
  REQUIRE(cost_of([&] { take_step(model, optimizer); }).votes == 2);
}

TEST_CASE("ranks on different paths settle on one route", "[economy]") {
  Stack model(6, kWidth);
  shard_children(model);
  const Stats cost = steady_cost_of(
      [&] { model.through({0, 1 + (rank() % 2), 3, 4}, model.input(rank(), 0)).sum().backward(); });
  REQUIRE(cost.votes == 2);
  REQUIRE(cost.reductions == (ranks() == 1 ? 4 : 5));
}

TEST_CASE("views and metadata need no gather", "[economy]") {
  Stack model(1);
  shard_children(model);
  const Tensor& weight = model.layers[0]->weight;
  const Stats cost = cost_of([&] {
    REQUIRE(weight.t()[1].detach().numel() == 6);
    REQUIRE(torch::zeros_like(weight).type_as(weight).sum().item<double>() == 0);
  });
  REQUIRE(cost.votes == 0);
}

TEST_CASE("a dropped model frees everything", "[economy]") {
  const auto* const last_act = GENERATE("nothing", "a step", "a forward", "unshard");
  const std::string act = last_act;
  const auto meet = [] { collectives::barrier(world()); };
  meet();
  const std::int64_t before = world().stats().live_bytes;
  const MemoryUse others = world().engine()->memory_report().current;
  std::int64_t rows = 0;
  {
    Stack model(5, kWidth);
    const ShardedModule first = shard(model.layers[0]);
    shard_children(model);
    torch::optim::AdamW optimizer(model.parameters());
    for (int i = 0; i < 2 && act != "nothing"; ++i) {
      take_step(model, optimizer);
    }
    if (act == "a forward") {
      model.loss(rank(), 0);
    } else if (act == "unshard") {
      first.unshard();
    }
    REQUIRE(world().stats().live_bytes > before);
    rows = memory_report(model).current.shards - others.shards;
    REQUIRE(rows > 0);
  }
  // Until the ranks next meet, each keeps its rows for the others, and not on a GPU.
  REQUIRE(world().stats().live_bytes == before + (ranks() > 1 ? rows : 0));
  const MemoryUse after = world().engine()->memory_report().current;
  REQUIRE((device().is_cpu() || after.total - after.offloaded == others.total - others.offloaded));
  meet();
  REQUIRE(world().stats().live_bytes == before);
}

}  // namespace
}  // namespace fsdp::test

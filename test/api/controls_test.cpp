#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <limits>

#include "support/models.h"

namespace fsdp::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

TEST_CASE("unshard keeps a unit for raw pointers, and reshard frees it", "[controls]") {
  torch::manual_seed(0);
  Stack model(5);
  const Tensor expected = model.layers[0]->weight.detach().clone();
  const ShardedModule first = shard(model.layers[0]);
  shard_children(model);
  const Tensor& weight = model.layers[0]->weight;
  REQUIRE_FALSE(first.is_unsharded());
  REQUIRE_THROWS_WITH(weight.data_ptr(),
                      ContainsSubstring("unit 'layer0' (torch::nn::LinearImpl) is sharded"));

  first.unshard();
  model.loss(rank(), 0);
  REQUIRE(first.is_unsharded());
  REQUIRE(
      torch::equal(torch::from_blob(weight.data_ptr(), {6, 6}, weight.device()).cpu(), expected));

  first.reshard();
  REQUIRE_FALSE(first.is_unsharded());
  REQUIRE_THROWS_WITH(weight.data_ptr(), ContainsSubstring("'layer0.weight'"));
}

TEST_CASE("unshard and reshard inside steps, on all ranks or on one", "[controls]") {
  const bool everywhere = GENERATE(true, false);
  check_parity([&](Run& run) {
    Stack model;
    const ShardedModule first = run.shard(model.layers[0]);
    const ShardedModule last = run.shard(model.layers[3], {.reshard_after_forward = false});
    run.shard_children(model);
    run.train(model, 4, [&](int r, int step) {
      const bool acts = everywhere || r == 0;
      if (acts) {
        first.unshard();
      }
      Tensor loss = model.loss(r, step);
      if (acts) {
        last.reshard();
        REQUIRE_FALSE(last.is_unsharded());
      }
      return loss;
    });
    REQUIRE_FALSE(first.is_unsharded());
  });
}

TEST_CASE("clip_grad_norm", "[controls]") {
  const double norm_type = GENERATE(2.0, 1.0, 3.5, kInfinity);
  const double max_norm = GENERATE(0.01, 100.0);
  check_parity([&](Run& run) {
    Stack model;
    run.shard_children(model);
    run.mean([&](int r) { return model.through({0, 2}, model.input(r, 0)).sum(); }).backward();
    run.clip(model, max_norm, norm_type);
    run.observe(model);
  });
}

TEST_CASE("clip_grad_norm without gradients, with a NaN, and with bad arguments", "[controls]") {
  Stack model(1, 16);
  shard_children(model);
  REQUIRE(clip_grad_norm(model, 1).item<double>() == 0);
  REQUIRE_THROWS_WITH(clip_grad_norm(model, -1), ContainsSubstring("max_norm is -1"));
  REQUIRE_THROWS_WITH(clip_grad_norm(model, 1, 0), ContainsSubstring("norm_type 0"));

  model.loss(rank(), 0).backward();
  model.parameters()[1].grad().fill_(std::nan(""));  // The bias lies on the last ranks alone.
  REQUIRE(std::isnan(clip_grad_norm(model, 1, GENERATE(2.0, kInfinity)).item<double>()));
}

TEST_CASE("a world on the caller's own group", "[controls]") {
  const InitOptions options = own_groups();
  const World own(options);
  REQUIRE(own.rank() == rank());
  REQUIRE(own.backend() == options.group->getBackendName());
  check_parity([&](Run& run) {
    Stack model;
    run.shard_children(model, {.world = own});
    run.train(model, 3, model.losses());
  });
  REQUIRE(own.stats().reductions == 12);
  collectives::barrier(world());  // No rank closes the group while another still reads from it.
  REQUIRE_THROWS_WITH(World(InitOptions()), ContainsSubstring("InitOptions::group"));
  REQUIRE_THROWS_WITH(init(InitOptions()), ContainsSubstring("exists already"));
}

}  // namespace
}  // namespace fsdp::test

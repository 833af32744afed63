#include "support/models.h"

namespace fsdp::test {
namespace {

TEST_CASE("scaled fp16 training follows fp32, where the gradients would vanish unscaled",
          "[grad_scaler]") {
  const auto change_under = [](const MixedPrecisionPolicy& policy, bool scales) {
    torch::manual_seed(0);
    Stack model(2);
    shard_children(model, {.mp_policy = policy});
    const Tensor before = full_tensor(model.parameters()[0]);
    torch::optim::SGD optimizer(model.parameters(), 1e6);
    GradScaler scaler(
        {.init_scale = 1U << 24U, .growth_interval = 2, .enabled = scales, .world = world()});
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      scaler.scale(model.loss(rank(), step) * 1e-8).backward();
      REQUIRE(scaler.step(optimizer));
      scaler.update();
    }
    REQUIRE(scaler.get_scale() == (scales ? 1U << 25U : 1U));
    return full_tensor(model.parameters()[0]) - before;
  };
  const Tensor expected = change_under({}, false);
  const auto error = [&](bool scales) {
    return ((change_under({.param_dtype = torch::kHalf}, scales) - expected).norm() /
            expected.norm())
        .item<double>();
  };
  REQUIRE(error(true) < 0.01);
  REQUIRE(error(false) == 1);
}

TEST_CASE("when one rank's shard overflows, all skip the step and lower the scale",
          "[grad_scaler]") {
  for (const Mesh& mesh : all_meshes()) {
    Stack model(1, 16);
    shard(model, {.mesh = mesh,
                  .mp_policy = {.param_dtype = torch::kHalf},
                  .offload_policy = CPUOffloadPolicy()});
    const Tensor weight = model.parameters()[0];
    const Tensor before = full_tensor(weight);
    torch::optim::SGD optimizer = make_sgd(model);
    GradScaler scaler({.init_scale = 8, .world = world()});
    scaler.scale(model.loss(rank(), 0)).backward();
    if (rank() == 0) {
      const LocalScope rows;
      weight.grad()[0][0].fill_(std::numeric_limits<float>::infinity());
    }
    scaler.unscale(optimizer);
    require_refusal([&] { scaler.unscale(optimizer); }, {"already"});
    REQUIRE_FALSE(scaler.step(optimizer));
    scaler.update();
    REQUIRE(full_tensor(weight).equal(before));

    GradScaler resumed({.world = world()});
    resumed.load_state_dict(scaler.state_dict());
    REQUIRE(resumed.get_scale() == 4);
  }
}

TEST_CASE("a scaler refuses what it would get wrong", "[grad_scaler]") {
  Stack model(1);
  const ShardedModule root = shard(model);
  torch::optim::SGD optimizer = make_sgd(model);
  GradScaler scaler({.world = world()});
  require_refusal([] { GradScaler({.backoff_factor = 2, .world = world()}); },
                  {"backoff_factor 2"});
  require_refusal([&] { scaler.update(); }, {"no step"});
  require_refusal([&] { scaler.load_state_dict({}); }, {"no number 'scale'"});
  const NoSync no_sync(root);
  model.loss(rank(), 0).backward();
  require_refusal([&] { scaler.step(optimizer); }, {"not reduced yet"});
}

}  // namespace
}  // namespace fsdp::test

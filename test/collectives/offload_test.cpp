#include <catch2/generators/catch_generators.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

TEST_CASE("clipping gives one process's norm on every mesh, with and without offload",
          "[offload]") {
  const auto offload =
      GENERATE(std::optional<CPUOffloadPolicy>(), std::optional(CPUOffloadPolicy()));
  for (const Mesh& mesh : all_meshes()) {
    check_parity([&](Run& run) {
      Stack model;
      model.layers[1]->bias.set_requires_grad(false);
      const Tensor& gain = model.register_parameter("loose", torch::ones({6}));
      run.shard_children(model, {.mesh = mesh, .offload_policy = offload});
      torch::optim::AdamW optimizer(model.parameters(), 0.01);
      for (int step = 0; step < 3; ++step) {
        optimizer.zero_grad(/*set_to_none=*/step < 2);
        for (int part = 0; part <= step; ++part) {
          run.mean(
                 [&](int r) { return (model.forward(model.input(r, part)) * gain).square().sum(); })
              .backward();
        }
        run.clip(model, 0.1);
        optimizer.step();
        run.observe(model);
      }
    });
  }
}

TEST_CASE("offload keeps shards, gradients and optimizer state on the host, and only those",
          "[offload]") {
  collectives::barrier(world());
  Stack model(4, 16);
  shard_children(model, {.offload_policy = CPUOffloadPolicy{.pin_memory = GENERATE(true, false)}});
  torch::optim::AdamW optimizer(model.parameters());
  for (int step = 0; step < 3; ++step) {
    take_step(model, optimizer);
  }
  require_steady_buffers(cost_of([&] { take_step(model, optimizer); }), model);
  REQUIRE(model.parameters()[0].is_cpu());
  REQUIRE(model.parameters()[0].grad().is_cpu());
  REQUIRE(model.layers[0]->weight.device() == world().device());
  const MemoryUse use = memory_report(model, optimizer).current;
  REQUIRE(use.offloaded == use.shards + use.gradients + use.optimizer);
}

}  // namespace
}  // namespace fsdp::test

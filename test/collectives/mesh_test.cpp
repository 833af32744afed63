#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

constexpr std::int64_t kMeshWidth = 24;

// A group of one rank sends nothing, unless the backend is called regardless.
bool sends(int group_size) {
  return group_size > 1 || (ranks() == 1 && c10::utils::has_env("FSDP_STOCK_COLLECTIVES"));
}

TEST_CASE("every mesh trains and clips as one process", "[mesh]") {
  for (const Mesh& mesh : all_meshes()) {
    check_parity([&](Run& run) {
      Stack model(4, kMeshWidth);
      run.shard_children(model, {.mesh = mesh});
      torch::optim::AdamW optimizer(model.parameters(), 1e-2);
      run.train(model, optimizer, 3, [&](int r, int step) {
        return model.through({r % 2, 2, 3}, model.input(r, step)).sum();
      });
      run.clip(model, 0.1);
      run.observe(model);
      nn::init::eye_(model.layers[0]->weight);
      for (const auto& item : run.sharded() ? full_state_dict(model) : model.named_parameters()) {
        run.observe(item.key(), item.value());
      }
    });
  }
}

TEST_CASE("what a mesh sends, with the all-reduce put off", "[mesh]") {
  for (const Mesh& mesh : all_meshes()) {
    check_parity([&](Run& run) {
      Stack model(3, kMeshWidth);
      const ShardedModule root = run.shard(
          model,
          {.auto_wrap = wrap::by_type<nn::Linear>(), .mesh = mesh, .reshard_after_forward = false});
      for (int step = 0; step < 2; ++step) {
        model.zero_grad();
        const Stats cost = cost_of([&] {
          for (int part = 0; part < 3; ++part) {
            root.set_requires_all_reduce(part == 2);
            run.mean([&](int r) { return model.loss(r, part + step); }).backward();
          }
        });
        run.observe(model);
        const std::int64_t full = run.sharded() ? cost.peak_resident_bytes : 0;
        REQUIRE(cost.all_gather_bytes == (sends(*mesh.shard) ? 3 * full : 0));
        REQUIRE(cost.reduce_scatter_bytes == cost.all_gather_bytes);
        REQUIRE(cost.all_reduce_bytes == (*mesh.replicate > 1 ? full / *mesh.shard : 0));
      }
    });
  }
}

TEST_CASE("replicate is plain data parallelism", "[mesh]") {
  check_parity([](Run& run) {
    Stack model;
    run.sharded() ? void(replicate(model, {.world = world()})) : model.to(world().device());
    REQUIRE(model.parameters()[0].sizes() == at::IntArrayRef{6, 6});
    const Stats cost = cost_of([&] { run.train(model, 3, model.losses()); });
    REQUIRE(cost.all_reduces == (run.sharded() && ranks() > 1 ? 3 : 0));
    REQUIRE((cost.all_gather_bytes == 0 || sends(1)));
  });
}

TEST_CASE("resharding to a smaller group after forward", "[mesh]") {
  for (const Mesh& mesh : all_meshes()) {
    const int group = mesh.shard.value_or(1);
    check_parity([&](Run& run) {
      Stack model(6, kMeshWidth);
      run.shard_children(model, {.reshard_after_forward = group});
      run.train(model, 3, model.losses());
      const Stats cost =
          cost_of([&] { run.mean([&](int r) { return model.loss(r, 0); }).backward(); });
      REQUIRE(cost.gathers == (run.sharded() ? 6 + (group > 1 ? 3 : 0) : 0));
    });
  }
}

TEST_CASE("the smaller group is one of consecutive ranks", "[mesh]") {
  const int group = ranks() == 4 ? 2 : ranks();
  std::vector<std::vector<int>> asked;
  InitOptions options = own_groups();
  options.make_subgroup = [&](const std::vector<int>& members) {
    asked.push_back(members);
    return device_group("smaller", members);
  };
  const World own(options);
  own.set_resident_budget(0);
  check_parity([&](Run& run) {
    Stack model(6, kMeshWidth);
    run.shard_children(model, {.reshard_after_forward = group, .world = own});
    run.train(model, 2, model.losses());
  });
  const int first = rank() / 2 * 2;
  REQUIRE(asked == (ranks() == 4 ? decltype(asked){{first, first + 1}} : decltype(asked)()));
  collectives::barrier(world());
}

TEST_CASE("a mesh that doesn't fit is refused", "[mesh]") {
  Stack model;
  require_refusal([&] { shard(model, {.mesh = {.replicate = 2, .shard = ranks()}}); },
                  {"the mesh 2 x ", "doesn't fit"});
  require_refusal([&] { shard(model, {.mesh = {.shard = 7}}); }, {"the mesh ? x 7"});
  require_refusal([&] { shard(model, {.mesh = {.replicate = 0}}); }, {"the mesh 0 x ?"});
  require_refusal([&] { shard(model, {.mesh = {.replicate = -1, .shard = -ranks()}}); },
                  {"doesn't fit"});
  require_refusal([&] { shard(model, {.reshard_after_forward = 7}); }, {"is 7; expected"});
  require_refusal([&] { replicate(model, {.mesh = {.shard = 1}}); }, {"takes no mesh"});
  if (ranks() == 4) {
    const World own(own_groups());
    require_refusal([&] { shard(model, {.mesh = {.shard = 2}, .world = own}); }, {"make_subgroup"});
    collectives::barrier(world());
  }
}

}  // namespace
}  // namespace fsdp::test

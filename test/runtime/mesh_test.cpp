#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <random>

#include "support/models.h"

namespace fsdp::test {
namespace {

constexpr std::int64_t kMeshWidth = 24;

// A group of one rank sends nothing, unless the backend is called regardless.
bool sends(int group_size) {
  return group_size > 1 ||
         (ranks() == 1 && (is_checked() || c10::utils::has_env("FSDP_STOCK_COLLECTIVES")));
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
  const World own({.device = world().device(),
                   .group = new_gloo_group(),
                   .make_subgroup = [&](const std::vector<int>& members) {
                     asked.push_back(members);
                     return gloo_group("smaller", members);
                   }});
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
  require_refusal([&] { shard(model, {.mesh = {.shard = 5}}); }, {"the mesh ? x 5"});
  require_refusal([&] { shard(model, {.mesh = {.replicate = 0}}); }, {"the mesh 0 x ?"});
  require_refusal([&] { shard(model, {.mesh = {.replicate = -1, .shard = -ranks()}}); },
                  {"doesn't fit"});
  require_refusal([&] { shard(model, {.reshard_after_forward = 5}); }, {"is 5; expected"});
  require_refusal([&] { replicate(model, {.mesh = {.shard = 1}}); }, {"takes no mesh"});
  if (ranks() == 4) {
    const World own({.device = world().device(), .group = new_gloo_group()});
    require_refusal([&] { shard(model, {.mesh = {.shard = 2}, .world = own}); }, {"make_subgroup"});
    collectives::barrier(world());
  }
}

// Draws the same on every rank, and in the plain run.
class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}
  int below(std::size_t count) { return static_cast<int>(random_() % count); }
  bool toss() { return below(2) == 0; }

 private:
  std::mt19937 random_;
};

void choose_controls(Dice& dice, Run& run, Stack& model) {
  const std::vector<Mesh> meshes = all_meshes();
  for (std::size_t i = 0; i < model.layers.size(); ++i) {
    const Mesh mesh = meshes[dice.below(meshes.size())];
    const std::array<std::variant<bool, int>, 3> reshards{
        true, false, mesh.shard == 4 ? 2 : mesh.shard.value_or(1)};
    const ShardOptions options{.mesh = mesh, .reshard_after_forward = reshards.at(dice.below(3))};
    const std::array<CommHook, 4> hooks{nullptr, nullptr, default_comm_hooks::reduce_scatter_hook,
                                        default_comm_hooks::all_reduce_hook};
    // Some layers are left to the root.
    const bool own_unit = i < 2 || dice.below(4) > 0;
    const ShardedModule unit = own_unit ? run.shard(model.layers[i], options) : ShardedModule();
    unit.register_comm_hook(hooks.at(dice.below(4)));
    unit.set_reshard_after_backward(dice.below(4) > 0);
    if (dice.toss() && own_unit && i > 0 && run.sharded()) {
      unit.set_modules_to_forward_prefetch({model.layers[0]});
      unit.set_modules_to_backward_prefetch({model.layers[0], model.layers[1]});
    }
  }
}

Tensor wander(Stack& model, const Tensor& input, Dice path, bool with_boundaries) {
  Tensor x = input * model.named_parameters()["gain"];
  for (int i = 0; i < 4; ++i) {
    auto& layer = model.layers[path.below(model.layers.size())];
    x = (with_boundaries ? call(layer, x) : layer(x)).tanh();
  }
  return x.sum();
}

TEST_CASE("random combinations of all controls", "[mesh]") {
  const int seed = GENERATE(range(0, 16));
  CAPTURE(seed);
  check_parity([&](Run& run) {
    Dice dice(seed);
    Stack model(5);
    model.register_parameter("gain", torch::ones({6}));
    model.layers[dice.below(5)]->weight.set_requires_grad(dice.toss());
    choose_controls(dice, run, model);
    const ShardedModule root = run.shard(model);
    torch::optim::SGD optimizer = make_sgd(model);
    const int variation = dice.below(2);  // With 0, all take one path at every step.
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad(dice.toss());
      for (int part = dice.below(3); part >= 0; --part) {
        root.set_requires_gradient_sync(dice.toss() || part == 0);
        root.set_requires_all_reduce(dice.toss() || part == 0);
        const bool with_boundaries = dice.toss();
        run.mean([&](int r) {
             const Dice path((seed * 1000) + (variation * ((step * 100) + (part * 10) + r)));
             return wander(model, model.input(r, (10 * step) + part), path, with_boundaries);
           })
            .backward();
      }
      if (dice.toss()) {
        run.clip(model, 0.5);
      }
      optimizer.step();
      run.observe(model);
    }
  });
}

}  // namespace
}  // namespace fsdp::test

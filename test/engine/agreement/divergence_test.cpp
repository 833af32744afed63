// Ranks that take different paths. The layers have one size, so a swap would raise no error.

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

using Path = std::vector<int>;

// On four ranks, 2 x 2 and 1 x 4.
std::vector<Mesh> sharding_meshes() {
  std::vector<Mesh> meshes = all_meshes();
  meshes.erase(meshes.begin(), meshes.begin() + (ranks() > 1 ? 1 : 0));
  return meshes;
}

void check_paths(const std::function<Path(int rank, int step)>& path, bool one_unit = false) {
  for (const Mesh& mesh : sharding_meshes()) {
    check_parity([&](Run& run) {
      Stack model(6);
      one_unit ? void(run.shard(model, {.mesh = mesh})) : run.shard_children(model, {.mesh = mesh});
      run.train(model, 4, [&](int r, int step) {
        return model.through(path(r, step), model.input(r, step)).square().sum();
      });
    });
  }
}

TEST_CASE("each rank picks another expert", "[divergence]") {
  check_paths([](int r, int step) { return Path{0, 1 + ((r + (step / 2)) % 4), 5}; },
              GENERATE(true, false));
}

TEST_CASE("only one rank uses a unit", "[divergence]") {
  const int user = GENERATE(0, 1) * (ranks() - 1);
  check_paths([&](int r, int) { return r == user ? Path{0, 1, 2, 3} : Path{1, 2, 3}; });
}

TEST_CASE("ranks use the units in opposite orders", "[divergence]") {
  check_paths(
      [](int r, int) { return r % 2 == 0 ? Path{0, 1, 2, 3, 4, 5} : Path{5, 4, 3, 2, 1, 0}; });
}

TEST_CASE("a step after a change of path takes two votes again", "[divergence]") {
  Stack model(6);
  shard_children(model);
  for (int change = 0; change < 3; ++change) {
    const auto step = [&] {
      model.through({0, 1 + ((rank() + change) % 4), 5}, model.input(rank(), 0)).sum().backward();
    };
    cost_of(step);
    cost_of(step);
    REQUIRE(cost_of(step).votes == 2);
  }
}

TEST_CASE("a rank that has fewer batches, or skips a backward, is told", "[divergence]") {
  Stack model(2);
  shard_children(model, {.mesh = GENERATE(from_range(sharding_meshes()))});
  const bool forwards = GENERATE(true, false);
  torch::optim::SGD optimizer = make_sgd(model);
  const auto train = [&] {
    for (int step = 0; step < 3; ++step) {
      if (step != 1 || rank() != ranks() - 1) {
        take_step(model, optimizer, step);
      } else if (forwards) {
        model.loss(rank(), step);
      }
    }
    full_state_dict(model);
  };
  if (forwards) {
    require_disagreement(train,
                         {c10::str("rank ", ranks() - 1, " has run a forward"), "use fsdp::join"});
  } else {
    require_disagreement(train,
                         {c10::str("\n  rank ", ranks() - 1, ": calling full_state_dict, in step"),
                          "finishing backward, in step", "unit 'layer0'", "use fsdp::join"});
  }
}

TEST_CASE("a rank whose backward reaches only frozen weights still gets the gradients",
          "[divergence]") {
  check_parity([](Run& run) {
    Stack model(2);
    for (const Tensor& parameter : model.layers[1]->parameters()) {
      parameter.set_requires_grad(false);
    }
    run.shard_children(model);
    run.train(model, 3, [&](int r, int step) {
      return model.through(r == 0 ? Path{0, 1} : Path{1}, model.input(r, step).requires_grad_())
          .sum();
    });
  });
}

TEST_CASE("ranks evaluate for different lengths, or not at all", "[divergence]") {
  const Mesh mesh = GENERATE(from_range(sharding_meshes()));
  check_parity([&](Run& run) {
    Stack model;
    run.shard_children(model, {.mesh = mesh});
    torch::optim::SGD optimizer = make_sgd(model);
    for (int round = 0; round < 3; ++round) {
      run.train(model, optimizer, 2, model.losses());
      const torch::NoGradGuard no_grad;
      run.each([&](int r) {
        Tensor x = model.input(r, round);
        for (int i = 0; i < (r + round) % 3; ++i) {
          x = model.forward(x);
        }
        return r == 0 ? x + model.layers[2]->weight.norm() : x;
      });
    }
    if (run.sharded()) {
      full_state_dict(model);  // The ranks that are done keep serving the others here.
    }
  });
}

}  // namespace
}  // namespace fsdp::test

// Ranks that take different paths. The layers have one size, so a swap would raise no error.

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <random>

#include "support/models.h"

namespace fsdp::test {
namespace {

using Path = std::vector<int>;

void check_paths(const std::function<Path(int rank, int step)>& path, bool one_unit = false) {
  check_parity([&](Run& run) {
    Stack model(6);
    one_unit ? void(run.shard(model)) : run.shard_children(model);
    run.train(model, 6, [&](int r, int step) {
      return model.through(path(r, step), model.input(r, step)).square().sum();
    });
  });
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

TEST_CASE("every rank takes a random path at every step", "[divergence]") {
  const int seed = GENERATE(range(0, 6));
  check_paths([&](int r, int step) {
    std::mt19937 random((seed * 10000) + (step / (1 + (seed % 2)) * 100) + r);
    Path path(1 + (random() % 7));
    std::ranges::generate(path, [&] { return static_cast<int>(random() % 6); });
    return path;
  });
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
  check_parity([](Run& run) {
    Stack model;
    run.shard_children(model);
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

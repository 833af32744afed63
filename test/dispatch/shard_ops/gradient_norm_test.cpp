#include <catch2/generators/catch_generators.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

TEST_CASE("the stock clipping takes two votes, however many gradients", "[gradient_norm]") {
  for (const Mesh& mesh : all_meshes()) {
    check_parity([&](Run& run) {
      Stack model(6);
      run.shard_children(model, {.mesh = mesh});
      for (const double order : {2.0, 1.0, 3.5}) {
        model.zero_grad();
        run.mean([&](int rank) { return model.loss(rank, 0); }).backward();
        double norm = 0;
        const Stats cost =
            cost_of([&] { norm = nn::utils::clip_grad_norm_(model.parameters(), 0.01, order); });
        REQUIRE(cost.votes <= 2);
        run.observe("the norm", torch::tensor(norm));
        run.observe(model);
      }
    });
  }
}

TEST_CASE("a gradient that changes between two norms gets a new one", "[gradient_norm]") {
  const int way = GENERATE(0, 1, 2, 3);
  check_parity([&](Run& run) {
    Stack model;
    run.shard_children(model);
    const auto backward = [&] { run.mean([&](int r) { return model.loss(r, 0); }).backward(); };
    backward();
    const std::vector<Tensor> all = model.parameters();
    const Tensor early = way == 0 ? local_tensor(all[4].grad()) : Tensor();
    for (const int index : {0, 1, 2}) {
      run.observe("a norm", all[index].grad().norm());
    }
    if (way == 3) {
      backward();
    } else if (way == 2) {
      all[4].grad().mul_(3);
    } else {
      (way == 0 ? early : local_tensor(all[4].grad())).mul_(3);
    }
    run.observe("the changed one's", all[4].grad().norm());
    all[5].grad().norm().zero_();
    run.observe("the next one's", all[5].grad().norm());
  });
}

TEST_CASE("one rank may look at gradients between two loops over their norms", "[gradient_norm]") {
  check_parity([&](Run& run) {
    Stack model;
    run.shard_children(model);
    run.mean([&](int rank) { return model.loss(rank, 0); }).backward();
    const std::vector<Tensor> all = model.parameters();
    for (const Tensor& parameter : all) {
      run.observe("a norm", parameter.grad().norm());
    }
    if (rank() == 0) {
      REQUIRE(local_tensor(all[1].grad()).numel() <= all[1].numel());
      run.observe("rank 0's", all[3].grad().norm());
    }
    nn::utils::clip_grad_norm_(all, 0.01);
    run.observe(model);
  });
}

}  // namespace
}  // namespace fsdp::test

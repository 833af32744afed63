#include "support/models.h"

namespace fsdp::test {
namespace {

using collectives::ReduceOp;

// Row i of rank r holds (r + 1) * (i + 1). It is not contiguous.
Tensor rows_of(int r) {
  return (torch::arange(1, (2 * ranks()) + 1, world().device()) * (r + 1.0)).expand({3, -1}).t();
}

TEST_CASE("each collective gives its result and leaves its input alone", "[collectives]") {
  const Tensor own = rows_of(rank());
  const int last = ranks() - 1;
  const std::map<ReduceOp, Tensor> expected{
      {ReduceOp::Sum, rows_of(0) * (ranks() * (ranks() + 1) / 2)},
      {ReduceOp::Mean, rows_of(0) * ((ranks() + 1) / 2.0)},
      {ReduceOp::Min, rows_of(0)},
      {ReduceOp::Max, rows_of(last)}};
  for (const auto& [op, whole] : expected) {
    REQUIRE(torch::equal(collectives::all_reduce(own, op, world()), whole));
    REQUIRE(
        torch::equal(collectives::reduce_scatter(own, op, world()), whole.chunk(ranks())[rank()]));
  }
  REQUIRE(torch::equal(collectives::all_gather(own, world()).chunk(ranks())[last], rows_of(last)));
  REQUIRE(torch::equal(collectives::all_gather(torch::tensor(rank()), world()),
                       torch::arange(ranks())));
  REQUIRE(torch::equal(collectives::broadcast(own, last, world()), rows_of(last)));
  REQUIRE(collectives::all_gather(own.narrow(0, 0, 0), world()).sum().item<double>() == 0);
  REQUIRE(torch::equal(own, rows_of(rank())));
}

TEST_CASE("results wait on first use, in any order, or when they are dropped", "[collectives]") {
  collectives::barrier(world());
  const std::int64_t live = world().stats().live_bytes;
  {
    const Tensor own = torch::ones({64}, world().device());
    std::vector<Tensor> results;
    for (int i = 0; i < 40; ++i) {
      results.push_back(collectives::all_gather(own, world()));
      collectives::all_reduce(own, ReduceOp::Sum, world());
      own.add_(1);
    }
    REQUIRE_THROWS_WITH(results.back().data_ptr(), ContainsSubstring("collectives::wait"));
    REQUIRE(collectives::wait(results.back()).data_ptr() != nullptr);
    for (int i = 0; i < 40; ++i) {
      const int pick = rank() % 2 == 0 ? i : 39 - i;
      REQUIRE(results[pick].view({-1, 8})[-1].mean().item<double>() == pick + 1);
    }
  }
  collectives::barrier(world());
  REQUIRE(world().stats().live_bytes == live);
}

TEST_CASE("a collective between forward and backward, where ranks took different paths",
          "[collectives]") {
  check_parity([](Run& run) {
    Stack model;
    run.shard_children(model);
    torch::optim::SGD optimizer = make_sgd(model);
    for (int step = 0; step < 4; ++step) {
      optimizer.zero_grad();
      const Tensor loss = run.mean(
          [&](int r) { return model.through({r % 2, 2, 3}, model.input(r, step)).square().sum(); });
      const Tensor mean = run.sharded()
                              ? collectives::all_reduce(loss.detach(), ReduceOp::Mean, world())
                              : loss.detach();
      (loss / mean).backward();
      optimizer.step();
      run.observe(model);
    }
  });
}

TEST_CASE("a result may be a gradient or a buffer that the engine reads", "[collectives]") {
  const auto mean = [](const Tensor& tensor) {
    return collectives::all_reduce(tensor, ReduceOp::Mean, world());
  };
  check_parity([&](Run& run) {
    Stack model(2);
    model.to(world().device());
    const Tensor& bias = model.layers[1]->bias;
    const Tensor buffer = model.register_buffer("buffer", mean(torch::ones({2}, world().device())));
    run.shard(model, {.ignored_params = {bias}});
    const Tensor& member = model.layers[0]->bias;
    const Tensor through = member.view_as(member);
    through.register_hook([&](const Tensor& g) { return run.sharded() ? mean(g) : g; });
    run.mean([&](int r) { return model.layers[1](through.mul(r + 1)).sum(); }).backward();
    if (run.sharded()) {
      bias.mutable_grad() = mean(bias.grad());
      buffer.set_data(mean(buffer));
      REQUIRE(full_state_dict(model)["buffer"].sum().item<double>() == 2);
    }
    run.clip(model, 0.01);
    run.observe("the ignored gradient", bias.grad());
  });
}

TEST_CASE("collectives refuse a backward, bad arguments, and ranks that differ", "[collectives]") {
  const Tensor leaf = torch::ones({ranks()}, world().device()).requires_grad_();
  const Tensor sum = collectives::all_reduce(leaf * 2, ReduceOp::Sum, world());
  REQUIRE(sum[0].item<double>() == 2 * ranks());
  require_refusal([&] { sum.sum().backward(); }, {"all_reduce, which is not differentiable"});
  require_refusal([&] { collectives::all_gather(leaf, world()).sum().backward(); }, {"all_gather"});

  require_refusal([&] { collectives::broadcast(leaf, ranks(), world()); },
                  {"the root of a broadcast"});
  require_refusal([&] { collectives::all_gather(Tensor(), world()); }, {"needs a dense tensor"});
  require_refusal([&] { collectives::reduce_scatter(leaf[0], ReduceOp::Sum, world()); },
                  {"can't split"});
  require_refusal([&] { collectives::all_reduce(torch::arange(2), ReduceOp::Mean, world()); },
                  {"Mean", "Long"});
  require_disagreement([&] { collectives::all_gather(torch::ones({rank() + 1}), world()); },
                       {"Float[1]", "Float[2]"});
}

}  // namespace
}  // namespace fsdp::test

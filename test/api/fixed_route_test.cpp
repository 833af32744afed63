#include <catch2/generators/catch_generators.hpp>

#include "gpu/on_streams.h"

namespace fsdp::test {
namespace {

void clipped_step(Stack& model, torch::optim::Optimizer& optimizer, const Tensor& input) {
  optimizer.zero_grad();
  model.forward(input).square().mean().backward();
  clip_grad_norm(model, 0.1);
  optimizer.step();
}

void repeat_until_fixed(FixedRoute& route, const std::function<void()>& step) {
  for (int steps = 0; !route.is_fixed(); ++steps) {
    REQUIRE(steps < 4);
    step();
    route.end_step();
  }
}

TEST_CASE("a fixed route trains as one process does, and takes no vote", "[fixed_route]") {
  const bool own_paths = GENERATE(false, true);
  check_parity([&](Run& run) {
    Stack model;
    run.shard_children(model);
    torch::optim::SGD optimizer = make_sgd(model);
    const auto loss = [&](int rank, int step) {
      return model.through({0, own_paths ? 1 + (rank % 2) : 1, 3}, model.input(rank, step)).sum();
    };
    const auto train = [&](int steps, FixedRoute* route) {
      for (int step = 0; step < steps; ++step) {
        optimizer.zero_grad();
        for (const int half : {0, 1}) {
          run.mean([&](int rank) { return loss(rank, (2 * step) + half); }).backward();
        }
        run.clip(model, 0.5);
        optimizer.step();
        if (route != nullptr) {
          route->end_step();
        }
      }
    };
    if (run.sharded()) {
      FixedRoute route(world());
      train(4, &route);
      REQUIRE(route.is_fixed());
      const Stats cost = cost_of([&] { train(5, &route); });
      REQUIRE(cost.votes == 0);
      REQUIRE(cost.allocations == 0);
    } else {
      train(4, nullptr);
      train(5, nullptr);
    }
    run.train(model, optimizer, 2, model.losses());
  });
}

TEST_CASE("a route that keeps changing is refused", "[fixed_route]") {
  Stack model;
  shard_children(model);
  FixedRoute route(world());
  require_refusal([] { const FixedRoute inner(world()); }, {"inside another"});
  const auto alternate = [&] {
    for (int step = 0; !route.is_fixed(); ++step) {
      model.through({0, rank() == 0 ? 1 + (step % 2) : 1}, model.input(rank(), 0)).sum().backward();
      route.end_step();
    }
  };
  require_refusal(alternate, {"each of 16 has differed"});
}

TEST_CASE("a schedule, Muon and the stock clipping fit a fixed route", "[fixed_route]") {
  Stack model(2);
  shard_children(model);
  const std::vector<Tensor> all = model.parameters();
  optim::Muon optimizer(std::vector{all[0], all[2]});
  double rate = 0.01;
  const auto step = [&] {
    optimizer.param_groups()[0].options().set_lr(rate *= 0.9);
    model.zero_grad();
    model.loss(rank(), 0).backward();
    nn::utils::clip_grad_norm_(all, 0.1);
    optimizer.step();
  };
  FixedRoute route(world());
  repeat_until_fixed(route, step);
  REQUIRE(cost_of(step).votes == 0);
  route.end_step();
}

TEST_CASE("ranks that drift apart on a fixed route hear of it at its end", "[fixed_route]") {
  Stack model(2);
  shard_children(model);
  torch::optim::SGD optimizer = make_sgd(model);
  const auto drift = [&] {
    FixedRoute route(world());
    repeat_until_fixed(route, [&] { take_step(model, optimizer); });
    for (int step = 0; step < 30; ++step) {
      optimizer.param_groups()[0].options().set_lr(step == 1 ? 0.01 * (1 + rank()) : 0.01);
      take_step(model, optimizer);
      route.end_step();
    }
  };
  require_disagreement(drift, {"have not updated parameter 'layer0.weight' alike"});
}

TEST_CASE("on a fixed route the device gets the same work at the same addresses", "[.gpu_cost]") {
  const bool mixed = GENERATE(false, true);
  Stack model;
  shard_children(model, {.mp_policy = {.param_dtype = mixed ? torch::kBFloat16 : torch::kFloat}});
  torch::optim::SGD optimizer = make_sgd(model);
  const Tensor input = model.input(rank(), 0);
  const auto step = [&] { clipped_step(model, optimizer, input); };
  const std::int64_t registered = sim::counters().registered_bytes;
  {
    FixedRoute route(world());
    repeat_until_fixed(route, step);
    REQUIRE((sim::counters().registered_bytes > registered) == (ranks() > 1));
    std::set<std::uint64_t> digests;
    sim::take_work_digest();
    sim::forbid_host_waits(true);
    const Stats cost = cost_of([&] {
      for (int i = 0; i < 100; ++i) {
        step();
        route.end_step();
        digests.insert(sim::take_work_digest());
      }
    });
    sim::forbid_host_waits(false);
    REQUIRE(cost.votes == 0);
    REQUIRE(digests.size() == 1);
  }
  REQUIRE(memory_report(model).current.pool == 0);
  require_no_faults();
}

// A capture changes its world for good, so this has one of its own.
TEST_CASE("a fixed step may be captured, but not an optimizer that counts", "[.gpu_cost]") {
  const World own(own_groups());
  Stack model;
  shard_children(model, {.world = own});
  torch::optim::SGD optimizer = make_sgd(model);
  const Tensor input = model.input(rank(), 0);
  const Tensor factor = torch::full({}, 0.5, device());
  const Tensor bias = local_tensor(model.parameters().back().detach());
  const auto step = [&] {
    clipped_step(model, optimizer, input);
    model.parameters()[0].grad().mul_(factor);
  };
  {
    FixedRoute route(own);
    repeat_until_fixed(route, step);
    fork_and_join([&] {
      const c10::StreamGuard on(stream(1));
      sim::set_capturing(true);
      step();
      route.end_step();
      optim::AdamW counting(model.parameters());
      require_refusal([&] { counting.step(); }, {"AdamW can't be captured"});
      sim::set_capturing(false);
    });
  }
  const torch::NoGradGuard no_grad;
  const Tensor before = model.forward(input);
  bias.data().add_(1);  // As a replay writes: unseen.
  REQUIRE(model.forward(input).gt(before).all().item<bool>());
  require_no_faults();
}

}  // namespace
}  // namespace fsdp::test

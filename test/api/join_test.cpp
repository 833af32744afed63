// The generated programs add accumulation, meshes and the other divisor.

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

// Rank 0 has the fewest, so on more than one rank it has none.
int batches_of(int r) {
  return r == ranks() - 1 ? 4 : r;
}

// The mean over the ranks that have the batch.
Tensor uneven_loss(const Run& run, Stack& model, int step) {
  std::vector<Tensor> losses;
  for (int r = 0; r < ranks(); ++r) {
    if (run.sharded() ? r == rank() : step < batches_of(r)) {
      losses.push_back(model.loss(r, step));
    }
  }
  return torch::stack(losses).mean();
}

void run_uneven(const Run& run, const std::function<void()>& callback,
                const std::function<void(int step)>& body) {
  if (run.sharded()) {
    const auto scope = join(callback, {.world = world()});
    for (int step = 0; step < batches_of(rank()); ++step) {
      body(step);
    }
  } else {
    for (int step = 0; step < batches_of(ranks() - 1); ++step) {
      body(step);
    }
  }
}

TEST_CASE("ranks with different numbers of batches train as one process", "[join]") {
  const Mesh mesh = GENERATE(from_range(all_meshes()));
  const bool fused = GENERATE(false, true);
  check_parity([&](Run& run) {
    Stack model(3);
    run.shard_children(model, {.mesh = mesh});
    torch::optim::AdamW stock(model.parameters(), 0.05);
    fsdp::optim::AdamW ours(model.parameters(), 0.05);
    torch::optim::AdamW& optimizer = fused && run.sharded() ? ours : stock;
    torch::optim::StepLR schedule(optimizer, 1, 0.5);
    const auto step = [&] {
      nn::utils::clip_grad_norm_(model.parameters(), 0.1);
      optimizer.step();
      schedule.step();
      run.observe(model);
    };
    for (int epoch = 0; epoch < 2; ++epoch) {
      run_uneven(run, step, [&](int i) {
        optimizer.zero_grad();
        uneven_loss(run, model, i).backward();
        step();
      });
      run.train(model, optimizer, 1, model.losses());
    }
  });
}

TEST_CASE("a rank that has joined follows zero_grad wherever the loop calls it", "[join]") {
  const bool set_to_none = GENERATE(true, false);
  const bool in_callback = GENERATE(true, false);
  check_parity([&](Run& run) {
    Stack model(2);
    run.shard_children(model);
    torch::optim::SGD optimizer = make_sgd(model);
    const auto callback = [&] {
      optimizer.step();
      in_callback ? optimizer.zero_grad(set_to_none) : void();
    };
    run_uneven(run, callback, [&](int i) {
      uneven_loss(run, model, i).backward();
      optimizer.step();
      optimizer.zero_grad(set_to_none);
    });
    run.observe(model);
  });
}

TEST_CASE("a unit's own divide factor stands, also if it is the world's size", "[join]") {
  check_parity([&](Run& run) {
    Stack model(1);
    run.shard(model).set_gradient_divide_factor(ranks());
    run_uneven(run, {}, [&](int i) {
      for (int r = 0; r < ranks(); ++r) {
        if (run.sharded() ? r == rank() : i < batches_of(r)) {
          (model.loss(r, i) / (run.sharded() ? 1 : ranks())).backward();
        }
      }
    });
    run.observe(model);
  });
}

TEST_CASE("a backward that throws on all active ranks can be tried again", "[join]") {
  check_parity([&](Run& run) {
    Stack model(3);
    run.shard_children(model);
    torch::optim::SGD optimizer = make_sgd(model);
    run_uneven(
        run, [&] { optimizer.step(); },
        [&](int i) {
          const Tensor hidden = model.through({0}, model.input(0, i));
          hidden.register_hook([](const Tensor&) { throw std::runtime_error("on purpose"); });
          REQUIRE_THROWS_WITH(model.through({1, 2}, hidden).sum().backward(),
                              ContainsSubstring("on purpose"));
          optimizer.zero_grad();
          uneven_loss(run, model, i).backward();
          optimizer.step();
        });
    run.observe(model);
  });
}

// Rank r plays r + 3 steps, and has a sample in its buffer for each one after its r-th.
int samples(int r, int step) {
  return step < r + 3 ? std::max(step - r, 0) : 0;
}

std::int64_t all_samples(int step) {
  std::int64_t total = 0;
  for (int r = 0; r < ranks(); ++r) {
    total += samples(r, step);
  }
  return total;
}

TEST_CASE("Q-learning, whose ranks fill their buffers and finish at different times", "[join]") {
  check_parity([&](Run& run) {
    Stack model(2);
    Stack target(2);
    run.shard_children(model);
    run.shard_children(target);
    torch::optim::AdamW optimizer(model.parameters(), 0.05);
    torch::optim::StepLR schedule(optimizer, 1, 0.5);
    const auto update = [&] {
      optimizer.step();
      schedule.step();
      const torch::NoGradGuard no_grad;
      torch::_foreach_lerp_(target.parameters(), model.parameters(), 0.25);
    };
    const auto sum_of_errors = [&](int r, int step) {
      const Tensor states = batch(r, step, {samples(r, step), 6});
      const Tensor goal = [&] {
        const torch::NoGradGuard no_grad;
        return target.forward(states);
      }();
      return (model.forward(states) - goal).square().sum();
    };
    std::optional<Join> scope;
    if (run.sharded()) {
      scope.emplace(update, JoinOptions{.divisor = JoinDivisor::AllRanks, .world = world()});
    }
    for (int step = 0; step < (run.sharded() ? rank() : ranks() - 1) + 3; ++step) {
      const std::int64_t total = all_samples(step);
      if (run.sharded()) {
        const Tensor own = torch::tensor(samples(rank(), step));
        REQUIRE(collectives::all_reduce(own, collectives::ReduceOp::Sum, world()).item<int>() ==
                total);
      }
      if (total == 0) {
        continue;
      }
      Tensor errors = torch::zeros({}, device());
      for (int r = 0; r < ranks(); ++r) {
        errors = !run.sharded() || r == rank() ? errors + sum_of_errors(r, step) : errors;
      }
      optimizer.zero_grad();
      (errors * (run.sharded() ? ranks() : 1) / total).backward();
      update();
    }
    scope.reset();
    run.observe(model);
    run.observe(target);
  });
}

TEST_CASE("an all-reduce in the loop is over the ranks that are still in it", "[join]") {
  using collectives::ReduceOp;
  const bool callback_has_one = GENERATE(false, true);
  Stack model(1);
  shard(model);
  torch::optim::SGD optimizer = make_sgd(model);
  const auto step = [&] {
    REQUIRE((!callback_has_one || mean_over_ranks(rank(), 1, world()) == (ranks() - 1) / 2.0));
    optimizer.step();
  };
  run_uneven(Run(true), step, [&](int i) {
    const int first = std::min(i + 1, ranks() - 1);
    const auto check = [&](at::ScalarType dtype) {
      const Tensor own = torch::full({2}, rank() + 1, dtype);
      REQUIRE(collectives::all_reduce(own, ReduceOp::Min, world())[1].item<int>() == first + 1);
      REQUIRE(collectives::all_reduce(-own, ReduceOp::Max, world())[1].item<int>() == -first - 1);
    };
    check(at::kLong);
    REQUIRE(mean_over_ranks(rank(), 1, world()) == (first + ranks() - 1) / 2.0);
    model.loss(rank(), i).backward();
    check(at::kFloat);
    const Tensor own = torch::tensor(rank(), at::kDouble);
    REQUIRE(collectives::all_reduce(own, ReduceOp::Mean, world()).item<double>() ==
            (first + ranks() - 1) / 2.0);
    step();
  });
}

TEST_CASE("ranks that have finished decoding serve the others", "[join]") {
  check_parity([&](Run& run) {
    Stack model;
    run.shard_children(model);
    const torch::NoGradGuard no_grad;
    const auto scope = join({}, {.world = world()});
    run.each([&](int r) {
      Tensor x = model.input(r, 0);
      for (int i = 0; i < batches_of(r); ++i) {
        x = model.forward(x);
      }
      return x;
    });
  });
}

TEST_CASE("a callback that does less than the loop is refused on every rank", "[join]") {
  Stack model(2);
  shard_children(model);
  torch::optim::SGD optimizer = make_sgd(model);
  const std::function<void()> step = [&] { optimizer.step(); };
  const Tensor bias = model.parameters()[1];
  const auto refuses = [&](const std::function<void()>& callback, const std::function<void()>& rest,
                           const std::string& phrase) {
    optimizer.zero_grad();
    optimizer.state().clear();  // The ranks' moments differ after a refusal.
    require_disagreement(
        [&] {
          run_uneven(Run(true), callback, [&](int i) {
            model.loss(rank(), i).backward();
            rest();
          });
        },
        {"fsdp::join", phrase});
  };
  refuses({}, step, "no step callback");
  refuses([] {}, step, "callback makes no such call");
  refuses(
      step,
      [&] {
        clip_grad_norm(model, 1);
        step();
      },
      "calling clip_grad_norm");
  refuses(
      step,
      [&] {
        step();
        collectives::all_gather(torch::ones({1}), world());
      },
      "calling all_gather");
  refuses(
      step,
      [&] {
        step();
        step();
      },
      "has not made the same writes");
  refuses(
      step,
      [&] {
        bias.grad().mul_(2);
        step();
      },
      "has not made the same writes");
  refuses(
      step,
      [&] {
        bias.mutable_grad() = bias.grad() * 2;
        step();
      },
      "has not made the same writes");
  refuses(
      [&] {
        step();
        optimizer.zero_grad();
      },
      step, "has cleared the gradient of 'layer0.weight'");
  const Tensor average = bias.detach().clone();
  refuses(
      step,
      [&] {
        step();
        average.lerp_(bias.detach(), 0.5);
      },
      "has not made the same writes");
  torch::optim::StepLR schedule(optimizer, 1, 0.5);
  refuses(
      step,
      [&] {
        step();
        schedule.step();
      },
      "another learning rate");
  optimizer.param_groups()[0].options().set_lr(0.05);
  fsdp::optim::AdamW fused(model.parameters(), 0.05);
  refuses([&] { fused.step(); },
          [&] {
            fused.param_groups()[0].options().set_lr(0.01);
            fused.step();
          },
          "another learning rate");
  bias.set_requires_grad(false);
  refuses(
      step,
      [&] {
        step();
        bias.set_requires_grad(true);
      },
      "has 'layer0.bias' frozen");
}

TEST_CASE("a scope inside another is refused, and an exception leaves one at once", "[join]") {
  require_refusal(
      [] {
        const auto outer = join({}, {.world = world()});
        const auto inner = join({}, {.world = world()});
      },
      {"inside another"});
  REQUIRE_NOTHROW(Join({}, {.world = world()}));
}

TEST_CASE("a signal to one rank stops all at the same step", "[join]") {
  const StopSignal signal({SIGUSR1}, world());
  REQUIRE_FALSE(signal.requested());
  REQUIRE((rank() < ranks() - 1 || std::raise(SIGUSR1) == 0));
  REQUIRE(signal.requested());
  REQUIRE_FALSE(StopSignal({SIGUSR1}, world()).requested());
  require_refusal([] { const StopSignal never({SIGKILL}, world()); }, {"signal 9"});
}

}  // namespace
}  // namespace fsdp::test

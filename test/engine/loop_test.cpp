// Training loops that are not just forward, backward, step.

#include <c10/core/StreamGuard.h>

#include <array>
#include <catch2/generators/catch_generators.hpp>

#include "memory/streams.h"
#include "support/models.h"

namespace fsdp::test {
namespace {

// Two ordinary steps first, so that the odd loop meets a learned route, and two more after it.
void check_loop(const std::function<void(Run&, Stack&, torch::optim::Optimizer&, int)>& loop) {
  const bool reshard = GENERATE(true, false);
  check_parity([&](Run& run) {
    Stack model;
    run.shard_children(model, {.reshard_after_forward = reshard});
    torch::optim::SGD optimizer = make_sgd(model);
    run.train(model, optimizer, 2, model.losses());
    for (int step = 10; step < 13; ++step) {
      optimizer.zero_grad();
      loop(run, model, optimizer, step);
      run.observe(model);
      optimizer.step();
    }
    run.train(model, optimizer, 2, model.losses());
  });
}

Tensor loss_of(Run& run, Stack& model, int step) {
  return run.mean([&](int r) { return model.loss(r, step); });
}

TEST_CASE("gradients accumulate over backward passes", "[loop]") {
  check_loop([](Run& run, Stack& model, auto& optimizer, int step) {
    for (int part = 0; part < 3; ++part) {
      // Layer 3 first gets a gradient in the last part.
      const std::vector<int> path = part < 2 ? std::vector{0, 1, 2} : std::vector{0, 2, 3};
      run.mean([&](int r) { return model.through(path, model.input(r, step + part)).sum(); })
          .backward();
      run.observe(model);
    }
    optimizer.zero_grad(/*set_to_none=*/false);
    loss_of(run, model, step).backward();
  });
}

TEST_CASE("a gradient that the program kept is not overwritten", "[loop]") {
  Stack model(2, 16);
  shard_children(model);
  torch::optim::SGD optimizer = make_sgd(model);
  take_step(model, optimizer, 0);
  const Tensor kept = model.parameters()[0].grad().detach().flatten();
  const Tensor before = kept.clone();
  take_step(model, optimizer, 1);
  REQUIRE(torch::equal(kept, before));
  REQUIRE_FALSE(torch::equal(model.parameters()[0].grad().flatten(), before));
}

TEST_CASE("a unit is called twice", "[loop]") {
  check_loop([](Run& run, Stack& model, auto&, int step) {
    run.mean(
           [&](int r) { return model.through({0, 1, 2, 3, 0, 2, 2}, model.input(r, step)).sum(); })
        .backward();
  });
}

TEST_CASE("two forwards, then two backwards", "[loop]") {
  check_loop([](Run& run, Stack& model, auto&, int step) {
    const Tensor first = loss_of(run, model, step);
    const Tensor second = loss_of(run, model, step + 100);
    first.backward();
    run.observe(model);
    second.backward();
  });
}

TEST_CASE("a retained graph", "[loop]") {
  check_loop([](Run& run, Stack& model, auto&, int step) {
    const Tensor loss = loss_of(run, model, step);
    loss.backward({}, /*retain_graph=*/true);
    run.observe(model);
    loss.backward();
  });
}

TEST_CASE("backward for chosen inputs only", "[loop]") {
  check_loop([](Run& run, Stack& model, auto&, int step) {
    loss_of(run, model, step)
        .backward({}, false, false, {{model.layers[1]->weight, model.layers[2]->bias}});
  });
}

TEST_CASE("autograd::grad leaves the gradients alone", "[loop]") {
  check_loop([](Run& run, Stack& model, auto&, int step) {
    run.each([&](int r) {
      const Tensor x = model.input(r, step).requires_grad_();
      const auto gradients =
          torch::autograd::grad({model.forward(x).sum()}, {x, model.layers[1]->weight});
      return torch::cat(gradients);
    });
    REQUIRE_FALSE(model.layers[1]->weight.grad().defined());
  });
}

TEST_CASE("a penalty on gradients, with create_graph", "[loop]") {
  check_loop([](Run& run, Stack& model, auto&, int step) {
    run.mean([&](int r) {
         const Tensor x = model.input(r, step).requires_grad_();
         const Tensor y = model.forward(x).sum();
         const auto gradients =
             torch::autograd::grad({y}, {x, model.layers[2]->weight}, {}, true, true);
         return y + gradients[0].square().sum() + gradients[1].square().sum();
       })
        .backward();
  });
}

TEST_CASE("a forward with gradients enabled and no backward", "[loop]") {
  check_loop([](Run& run, Stack& model, auto&, int step) {
    loss_of(run, model, step + 100);
    if (step != 11) {
      loss_of(run, model, step).backward();
    }
  });
}

TEST_CASE("reentrant checkpointing", "[loop]") {
  check_loop([](Run& run, Stack& model, auto&, int step) {
    const auto part = [&](const std::vector<int>& path) {
      return [&model, path](const Tensor& x) { return model.through(path, x); };
    };
    run.mean([&](int r) {
         const Tensor x = checkpoint(part({1, 2}), model.through({0}, model.input(r, step)));
         return checkpoint([=](const Tensor& y) { return checkpoint(part({3, 1}), y).sin(); }, x)
             .sum();
       })
        .backward();
  });
}

TEST_CASE("a submodule, or a member tensor, is used by itself", "[loop]") {
  check_loop([](Run& run, Stack& model, auto&, int step) {
    run.mean([&](int r) {
         const auto& layers = model.layers;
         // One operator here takes the parameters of three units.
         const Tensor all =
             torch::cat({layers[0]->weight, layers[3]->weight.t(), layers[1]->weight});
         return model.layers[2](model.input(r, step)).mm(all.t()).sin().sum();
       })
        .backward();
  });
}

TEST_CASE("inference mode and no-grad, before, between and after steps", "[loop]") {
  check_parity([](Run& run) {
    Stack model;
    run.shard_children(model);
    torch::optim::SGD optimizer = make_sgd(model);
    for (int round = 0; round < 3; ++round) {
      for (int i = 0; i < 3; ++i) {
        const c10::InferenceMode inference;
        loss_of(run, model, i);
      }
      run.train(model, optimizer, 2, model.losses());
      const torch::NoGradGuard no_grad;
      loss_of(run, model, round);
    }
  });
}

TEST_CASE("two models and two optimizers", "[loop]") {
  check_parity([](Run& run) {
    Stack maker(3);
    Stack critic(3);
    run.shard_children(maker);
    run.shard_children(critic);
    torch::optim::SGD maker_optimizer = make_sgd(maker);
    torch::optim::Adam critic_optimizer(critic.parameters(), 0.01);
    for (int step = 0; step < 4; ++step) {
      std::map<int, Tensor> made;
      run.each([&](int r) { return made[r] = maker.forward(maker.input(r, step)); });
      critic_optimizer.zero_grad();
      run.mean(
             [&](int r) { return critic.forward(made[r].detach()).mean() - critic.loss(r, step); })
          .backward();
      critic_optimizer.step();

      maker_optimizer.zero_grad();
      run.mean([&](int r) { return -critic.forward(made[r]).mean(); }).backward();
      maker_optimizer.step();
      run.observe(maker);
      run.observe(critic);
    }
  });
}

// On the CPU there is one stream, but on a GPU these are real.
TEST_CASE("two models on two streams that are not the default", "[loop]") {
  const c10::impl::VirtualGuardImpl runtime(world().device().type());
  const c10::Stream main = runtime.getStream(device());
  const std::array sides{runtime.getNewStream(world().device()),
                         runtime.getNewStream(world().device())};
  const auto wait = [&](c10::Stream waiter, c10::Stream other) {
    if (waiter != other) {
      detail::Mark(other).wait(waiter);
    }
  };
  check_parity([&](Run& run) {
    std::array<Stack, 2> models{Stack(4, 64), Stack(4, 64)};
    std::ranges::for_each(models, [&](Stack& model) { run.shard_children(model); });
    std::ranges::for_each(sides, [&](c10::Stream side) { wait(side, main); });
    for (std::size_t turn = 0; turn < 6; ++turn) {
      const c10::StreamGuard on(sides.at(turn % 2));
      run.train(models.at(turn % 2), 1, models.at(turn % 2).losses());
    }
    std::ranges::for_each(sides, [&](c10::Stream side) { wait(main, side); });
  });
}

TEST_CASE("an update between a forward and its backward acts as in one process", "[loop]") {
  check_loop([](Run& run, Stack& model, auto& sgd, int step) {
    loss_of(run, model, step).backward();
    const Tensor stale = loss_of(run, model, step);
    torch::optim::Adam(model.parameters()).step();
    REQUIRE_THROWS_WITH(stale.backward(), ContainsSubstring("modified by an inplace operation"));
    sgd.zero_grad();

    // SGD writes through data(), which autograd doesn't notice: backward reads the new weights.
    loss_of(run, model, step).backward();
    const Tensor unnoticed = loss_of(run, model, step);
    sgd.step();
    unnoticed.backward();
  });
}

TEST_CASE("every rank throws, catches and retries", "[loop]") {
  const bool in_backward = GENERATE(true, false);
  const bool set_to_none = GENERATE(true, false);
  check_loop([&](Run& run, Stack& model, auto& optimizer, int step) {
    const auto failing = [&](int r) {
      // The ranks get differently far.
      const Tensor x =
          model.through(r % 2 == 0 ? std::vector{0} : std::vector{0, 1}, model.input(r, step));
      if (!in_backward) {
        throw std::runtime_error("on purpose");
      }
      x.register_hook([](const Tensor&) -> Tensor { throw std::runtime_error("on purpose"); });
      return model.through(r % 2 == 0 ? std::vector{1, 2, 3} : std::vector{2, 3}, x).sum();
    };
    loss_of(run, model, step).backward();
    REQUIRE_THROWS_WITH(run.mean(failing).backward(), ContainsSubstring("on purpose"));
    optimizer.zero_grad(set_to_none);
    loss_of(run, model, step).backward();
  });
}

}  // namespace
}  // namespace fsdp::test

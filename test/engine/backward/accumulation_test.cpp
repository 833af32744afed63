// Putting reductions off, and the controls of what is gathered when.

#include <catch2/generators/catch_generators.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

wrap::Policy each_layer() {
  return wrap::by_type<nn::Linear>();
}

void backward_on(Run& run, Stack& model, const std::vector<int>& path, int step) {
  run.mean([&](int r) {
       return (model.through(path, model.input(r, step)) * model.named_parameters()["gain"]).sum();
     })
      .backward();
}

// With a parameter that the model reads from its table.
std::shared_ptr<Stack> stack_with_gain() {
  auto model = std::make_shared<Stack>();
  model->register_parameter("gain", torch::ones({6}));
  return model;
}

TEST_CASE("no_sync reduces once for all microbatches", "[accumulation]") {
  check_parity([](Run& run) {
    const auto model = stack_with_gain();
    const ShardedModule root = run.shard(model, {.auto_wrap = each_layer()});
    torch::optim::SGD optimizer = make_sgd(model);
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad(/*set_to_none=*/step != 2);
      const Stats unsynced = cost_of([&] {
        const NoSync guard(root);
        backward_on(run, *model, {0, 1, 2}, step);  // The last microbatch doesn't use layer 1.
        backward_on(run, *model, {0, 1, 2}, step + 10);
      });
      const Stats synced = cost_of([&] { backward_on(run, *model, {0, 2, 3}, step + 20); });
      REQUIRE(unsynced.reductions + unsynced.reduce_scatter_bytes + unsynced.all_reduces == 0);
      REQUIRE(synced.reductions == (run.sharded() ? 5 : 0));
      optimizer.step();
      run.observe(model);
    }
  });
}

TEST_CASE("zero_grad clears what is not reduced yet", "[accumulation]") {
  const bool set_to_none = GENERATE(true, false);
  const bool whole = GENERATE(true, false);
  for (const Mesh& mesh : all_meshes()) {
    check_parity([&](Run& run) {
      const auto model = stack_with_gain();
      const ShardedModule root = run.shard(model, {.auto_wrap = each_layer(), .mesh = mesh});
      whole ? root.set_requires_gradient_sync(false) : root.set_requires_all_reduce(false);
      backward_on(run, *model, {0, 1, 2}, 0);
      model->zero_grad(set_to_none);
      backward_on(run, *model, {0, 2}, 1);
      whole ? root.set_requires_gradient_sync(true) : root.set_requires_all_reduce(true);
      backward_on(run, *model, {2, 3}, 2);
      run.observe(model);
    });
  }
}

TEST_CASE("zero_grad between forward and backward, while a peer is already reducing",
          "[accumulation]") {
  const bool whole = GENERATE(true, false);
  for (const Mesh& mesh : all_meshes()) {
    check_parity([&](Run& run) {
      const auto model = stack_with_gain();
      const ShardedModule root = run.shard(model, {.auto_wrap = each_layer(), .mesh = mesh});
      const auto put_off = [&](bool on) {
        whole ? root.set_requires_gradient_sync(!on) : root.set_requires_all_reduce(!on);
      };
      for (int round = 0; round < 3; ++round) {
        put_off(true);
        backward_on(run, *model, {0, 1, 2, 3}, round);
        put_off(!whole);
        // Rank 0's forward is longer each time, so it plays the others' reductions in it.
        const Tensor loss = run.mean([&](int r) {
          Tensor x = model->input(r, round + 10);
          for (int lap = 0; lap < (r == 0 ? round + 2 : 1); ++lap) {
            x = model->forward(x);
          }
          return x.sum();
        });
        model->zero_grad();
        loss.backward();
        put_off(false);
        backward_on(run, *model, {0, 3}, round + 20);
        run.observe(model);
      }
    });
  }
}

TEST_CASE("a gradient that is not reduced yet can't be used", "[accumulation]") {
  Stack model;
  shard(model, {.auto_wrap = each_layer()});
  torch::optim::SGD optimizer = make_sgd(model);
  {
    const auto guard = no_sync(model);
    model.loss(rank(), 0).backward();
  }
  require_refusal([&] { optimizer.step(); },
                  {"the gradient of parameter 'layer0.weight'", "no_sync"});
  require_refusal([&] { clip_grad_norm(model, 1); }, {"'layer0.weight' is not reduced yet"});

  const Tensor x = model.through({0}, model.input(rank(), 0));
  x.register_hook([](const Tensor&) -> Tensor { throw std::runtime_error("on purpose"); });
  REQUIRE_THROWS_WITH(model.through({1}, x).sum().backward(), "on purpose");
  require_refusal([&] { model.loss(rank(), 0).backward(); }, {"was lost when a backward threw"});
  take_step(model, optimizer);

  sharded_module(model).set_requires_gradient_sync(rank() == 0);
  require_disagreement([&] { model.loss(rank(), 0).backward(); },
                       {"no_sync, all-reduce and stepping settings"});
}

TEST_CASE("the gradient divide factor", "[accumulation]") {
  check_parity([](Run& run) {
    const auto model = stack_with_gain();
    const ShardedModule root = run.shard(model, {.auto_wrap = each_layer()});
    root.set_gradient_divide_factor(0.5);
    for (int part = 0; part < 2; ++part) {
      const Tensor loss = run.mean(
          [&](int r) { return (model->loss(r, part) * model->named_parameters()["gain"]).sum(); });
      (run.sharded() ? loss : loss * ranks() / 0.5).backward();
    }
    run.observe(model);
    require_refusal([&] { root.set_gradient_divide_factor(0); }, {"divide factor is 0"});
  });
}

TEST_CASE("units that stay after backward are gathered once for all microbatches",
          "[accumulation]") {
  check_parity([](Run& run) {
    const auto model = stack_with_gain();
    const ShardedModule root = run.shard(model, {.auto_wrap = each_layer()});
    root.set_reshard_after_forward(false);
    root.set_reshard_after_backward(false);
    torch::optim::SGD optimizer = make_sgd(model);
    for (int step = 0; step < 3; ++step) {
      const Stats cost = cost_of([&] {
        optimizer.zero_grad();
        for (int part = 0; part < 3; ++part) {
          backward_on(run, *model, {0, 1, 2, 3}, (10 * part) + step);
        }
        optimizer.step();
      });
      REQUIRE(cost.gathers == (run.sharded() ? 5 : 0));
      run.observe(model);
    }
  });
}

TEST_CASE("explicit prefetch lists", "[accumulation]") {
  check_parity([](Run& run) {
    Stack model(6);
    run.shard_children(model);
    const auto& layers = model.layers;
    if (run.sharded()) {
      sharded_module(layers[0]).set_modules_to_forward_prefetch({layers[1], layers[2], layers[3]});
      sharded_module(layers[5]).set_modules_to_backward_prefetch({layers[1]});
      require_refusal([&] { sharded_module(layers[0]).set_modules_to_forward_prefetch({model}); },
                      {"a unit of their own"});

      // They hold from the first step, before any order is recorded.
      Tensor x;
      REQUIRE(cost_of([&] { x = model.through({0}, model.input(rank(), 0)); }).gathers == 4);
      REQUIRE(cost_of([&] { x = model.through({1, 2, 3}, x); }).gathers == 0);
      model.through({4, 5}, x).sum().backward();

      // Once the backward is recorded, the list takes the place of its prefetch.
      const Tensor early = model.through({0, 1, 2, 3, 4}, model.input(rank(), 0));
      const Tensor loss = model.through({5}, early).sum();
      REQUIRE(cost_of([&] { torch::autograd::grad({loss}, {early}); }).gathers == 1);
      collectives::barrier(world());
    }
    run.train(model, 3, model.losses());
  });
}

TEST_CASE("a larger budget saves gathers, and is kept to", "[accumulation]") {
  const World own = without_budget(World(own_groups()));
  const auto [units, gathers] = GENERATE(table<int, int>({{0, 8 + 5}, {5, 8 + 2}, {8, 8}}));
  check_parity([&](Run& run) {
    Stack model(8, 24);
    run.shard_children(model, {.world = own});
    run.train(model, 1, model.losses());
    const std::int64_t bytes = own.stats().peak_resident_bytes / 2;
    if (run.sharded()) {
      own.set_resident_budget(units * bytes);
    }
    const std::int64_t before = own.stats().gathers;
    run.train(model, 1, model.losses());
    if (run.sharded()) {
      REQUIRE(own.stats().gathers - before == gathers);
      REQUIRE(own.stats().peak_resident_bytes == std::max(units, 2) * bytes);
    }
  });
  collectives::barrier(world());
}

TEST_CASE("by default a small model is gathered once a step", "[accumulation]") {
  const World own(own_groups());
  check_parity([&](Run& run) {
    Stack model(8, 24);
    run.shard_children(model, {.world = own});
    run.train(model, 3, model.losses());
  });
  REQUIRE(own.stats().gathers == 3L * 8);
  REQUIRE(own.stats().resident_bytes == 0);
  collectives::barrier(world());
}

}  // namespace
}  // namespace fsdp::test

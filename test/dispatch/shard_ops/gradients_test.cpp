// Gradients that are asked for, or watched, through `parameters()`.

#include <catch2/generators/catch_generators.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

TEST_CASE("fsdp::grad gives the mean over ranks, and leaves .grad alone", "[gradients]") {
  check_parity([](Run& run) {
    Stack model(3);
    const nn::ParameterList list(torch::ones({6}, torch::requires_grad()));
    model.register_module("list", list);
    run.shard_children(model);
    run.mean([&](int r) { return model.loss(r, 0); }).backward();
    const std::vector<Tensor> p = model.parameters();
    const std::vector<Tensor> wanted{p[0], model.layers[0]->bias, p[0], p[4], p[6]};
    for (int step = 1; step < 3; ++step) {
      // Only rank 0 uses any of them, and no rank the last layer.
      const Tensor loss = run.mean([&](int r) {
        const Tensor x = model.input(r, step);
        return r == 0 ? model.through({0, 1}, x * list->at(0)).sum() : model.through({1}, x).sum();
      });
      const Tensor twice = torch::full({}, 2.0, loss.options());
      for (const Tensor& gradient :
           run.sharded()
               ? grad({loss}, wanted,
                      {.grad_outputs = {twice}, .retain_graph = true, .allow_unused = true})
               : torch::autograd::grad({loss}, wanted, {twice}, true, false, true)) {
        run.observe("a gradient", gradient);
      }
      run.observe(model);
      loss.backward();
      run.observe(model);
    }
  });
}

TEST_CASE("fsdp::grad and torch::autograd::grad name what to do instead", "[gradients]") {
  Stack model(2);
  shard_children(model);
  const std::vector<Tensor> p = model.parameters();
  const auto loss = [&] { return model.through({0}, model.input(rank(), 0)).sum(); };
  const bool allow_unused = GENERATE(false, true);
  require_refusal([&] { torch::autograd::grad({loss()}, {p[0]}, {}, {}, false, allow_unused); },
                  {"'layer0.weight'", "fsdp::grad"});
  require_refusal([&] { grad({loss()}, p); }, {"'layer1.weight'", "allow_unused"});
  require_refusal([&] { grad({loss()}, {p[0], torch::ones({1})}); }, {"tensor 1 is no parameter"});
  REQUIRE_FALSE(p[0].grad().defined());
  const auto guard = no_sync(model);
  require_refusal([&] { grad({loss()}, {p[0]}); }, {"no_sync"});
}

TEST_CASE("backward for some of parameters()", "[gradients]") {
  check_parity([](Run& run) {
    Stack model(2);
    run.shard_children(model);
    const std::vector<Tensor> some{model.parameters()[0], model.parameters()[3]};
    {
      const LocalScope local;
      some[0].norm();  // Autograd records it on the shard itself.
    }
    run.mean([&](int r) { return model.loss(r, 0); }).backward({}, {}, false, some);
    run.observe(model);
  });
}

TEST_CASE("hooks on parameters see the reduced gradient of each backward", "[gradients]") {
  check_parity([](Run& run) {
    Stack model(2);
    const nn::ParameterList list(torch::ones({6}, torch::requires_grad()));
    model.register_module("list", list);
    const auto clamp = [](const Tensor& g) { return g.clamp(-0.01, 0.01); };
    model.parameters()[1].register_hook(clamp);
    run.shard_children(model);
    const std::vector<Tensor> p = model.parameters();
    p[0].register_hook([](const Tensor& g) { return g / g.norm(); });
    p[0].register_hook([](const Tensor& g) { return g * batch(0, 0, {6, 6}).gt(0); });
    model.layers[1]->weight.register_hook(clamp);
    p[4].register_hook(clamp);
    const unsigned watcher = p[3].register_hook([&](const Tensor& g) { run.observe("seen", g); });
    for (int step = 0; step < 3; ++step) {
      run.mean([&](int r) { return model.forward(model.input(r, step) * list->at(0)).sum(); })
          .backward();
      run.observe(model);
      if (step == 1) {
        p[3].remove_hook(watcher);
      }
    }
  });
}

TEST_CASE("one rank logs gradients and weights from a hook", "[gradients]") {
  const bool all_have_hooks = GENERATE(false, true);
  check_parity([&](Run& run) {
    Stack model(2);
    run.shard_children(model);
    const auto log = [&](const Tensor& gradient) {
      if (rank() == 0) {
        run.observe("its range", gradient.detach().cpu().abs().max());
        run.observe("a weight", model.parameters()[0].detach().std());
      }
    };
    torch::optim::SGD optimizer = make_sgd(model);
    if (rank() == 0 || all_have_hooks) {
      model.parameters()[2].register_hook(log);
    }
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad(/*set_to_none=*/step != 1);
      for (int part = 0; part < 2; ++part) {
        run.mean([&](int r) { return model.loss(r, (2 * step) + part); }).backward();
      }
      optimizer.step();
      run.observe(model);
    }
  });
}

TEST_CASE("a hook that changes the gradient on one rank alone is refused", "[gradients]") {
  Stack model(1);
  shard(model);
  if (rank() == 0) {
    model.parameters()[0].register_hook([](const Tensor& gradient) { return gradient * 2; });
  }
  torch::optim::SGD optimizer = make_sgd(model);
  take_step(model, optimizer);
  require_disagreement([&] { model.loss(rank(), 1); }, {"not updated parameter 'layer0.weight'"});
}

TEST_CASE("a hook is refused under no_sync", "[gradients]") {
  Stack model(1);
  shard(model);
  model.parameters()[0].register_hook([](const Tensor&) {});
  const auto guard = no_sync(model);
  require_refusal([&] { model.loss(rank(), 0).backward(); },
                  {"a hook on parameter 'layer0.weight'"});
}

struct Doubled : torch::autograd::Function<Doubled> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return x * 2;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 const torch::autograd::variable_list& gradients) {
    return {gradients[0] * 2};
  }
};

TEST_CASE("a custom function takes a shard, alone or beside its member", "[gradients]") {
  const bool beside = GENERATE(false, true);
  check_parity([&](Run& run) {
    Stack model(2);
    run.shard_children(model);
    run.train(model, 3, [&](int r, int step) {
      const Tensor x = model.input(r, step).mm(Doubled::apply(model.parameters()[0]));
      return model.through(beside ? std::vector{0, 1} : std::vector{1}, x).square().sum();
    });
  });
}

TEST_CASE("a copy of a shard gets a gradient, and a sum into one passes it on", "[gradients]") {
  check_parity([](Run& run) {
    Stack model(1);
    run.shard(model);
    const Tensor weight = model.parameters()[0];
    const Tensor copy = (weight.detach() * 2).requires_grad_();
    const Tensor total = torch::zeros_like(weight);
    total.add_(weight.square()).mul_(copy.t());
    model.input(0, 0).mm(total).sum().backward();
    run.observe("the copy's gradient", copy.grad());
    run.observe(model);
  });
}

TEST_CASE("a hook indexes the gradient, and its parts have norms", "[gradients]") {
  check_parity([](Run& run) {
    Stack model(1);
    run.shard(model);
    model.parameters()[0].register_hook([](const Tensor& gradient) {
      return gradient.clone().index_put_({torch::indexing::Slice(0, 4)}, 0);
    });
    run.train(model, 2, model.losses());
    for (const Tensor& part : model.parameters()[0].grad().chunk(3)) {
      run.observe("a part's norm", part.norm());
    }
  });
}

}  // namespace
}  // namespace fsdp::test

#include <ATen/autocast_mode.h>

#include <catch2/generators/catch_generators.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

struct Noisy : nn::Module {
  Tensor inner(const Tensor& x) { return torch::dropout(first(x).tanh(), 0.3, /*train=*/true); }

  Tensor forward(const Tensor& x, bool recomputes) {
    const auto part = [this](const Tensor& input) { return inner(input); };
    return norm(second(recomputes ? activation_checkpoint(part, x) : part(x)));
  }

  nn::Linear first = register_module("first", nn::Linear(6, 6));
  nn::Linear second = register_module("second", nn::Linear(6, 6));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(6));
};

struct Outcome {
  std::vector<Tensor> tensors;
  Stats cost;
};

enum Where : std::uint8_t { kNowhere = 0, kInside = 1, kOutside = 2, kBoth = 3 };

Outcome train_noisy(Where where, const MixedPrecisionPolicy& policy) {
  torch::manual_seed(rank());
  nn::ModuleList model;
  for (int i = 0; i < 4; ++i) {
    model->push_back(std::make_shared<Noisy>());
  }
  shard_children(model, {.mp_policy = policy});
  torch::optim::SGD optimizer = make_sgd(model);
  Outcome outcome;
  for (int step = 0; step < 3; ++step) {
    outcome.cost = cost_of([&] {
      optimizer.zero_grad();
      Tensor x = batch(rank(), step, {5, 6});
      for (const auto& child : model->children()) {
        Noisy& block = *child->as<Noisy>();
        const bool inside = (where & kInside) != 0;
        x = (where & kOutside) != 0 ? activation_checkpoint(block, x, inside)
                                    : call(block, x, inside);
      }
      x.to(torch::kFloat).sin().sum().backward();
      optimizer.step();
    });
  }
  outcome.tensors = full_state_dict(model).values();
  outcome.tensors.push_back(torch::rand({3}, world().device()));
  return outcome;
}

TEST_CASE(
    "checkpoints inside and outside a unit change no weight, statistic or draw, and add no "
    "gather",
    "[activation_checkpoint]") {
  const auto policy =
      GENERATE(MixedPrecisionPolicy(), MixedPrecisionPolicy{.param_dtype = torch::kBFloat16});
  const Outcome expected = train_noisy(kNowhere, policy);
  for (const Where where : {kInside, kOutside, kBoth}) {
    const Outcome found = train_noisy(where, policy);
    for (std::size_t i = 0; i < expected.tensors.size(); ++i) {
      REQUIRE(found.tensors[i].equal(expected.tensors[i]));
    }
    REQUIRE(found.cost.gathers == expected.cost.gathers);
    REQUIRE(found.cost.reductions == expected.cost.reductions);
    REQUIRE(found.cost.votes == expected.cost.votes);
  }
}

TEST_CASE("a checkpoint may capture results, share weights, and be differentiated twice",
          "[activation_checkpoint]") {
  check_parity([](Run& run) {
    Stack model(3);
    run.shard_children(model);
    const auto loss = [&](int r, int step) {
      const Tensor input = model.input(r, step).requires_grad_();
      const Tensor early = model.through({0}, input);
      const auto part = [&model, early](const std::vector<Tensor>& xs, double gain) {
        const Tensor y = model.through({0, 1}, xs[0] + xs[1]) * early;
        return std::tuple(y * gain, xs[0], y.argmax(), y.exp());
      };
      const std::vector<Tensor> xs{early, early.sin()};
      const auto [first, same, index, unused] =
          run.sharded() ? activation_checkpoint(part, xs, 2.0) : part(xs, 2.0);
      const Tensor sum = model.through({2}, first + same).sum();
      return sum + torch::autograd::grad({sum}, {input}, {}, true, /*create_graph=*/true)[0]
                       .square()
                       .sum();
    };
    run.train(model, 3, loss);
    const Tensor once_more = run.mean([&](int r) { return loss(r, 0); });
    const std::vector<Tensor> wanted{model.parameters()[2]};
    run.observe("one gradient", (run.sharded() ? grad({once_more}, wanted)
                                               : torch::autograd::grad({once_more}, wanted))[0]);
  });
}

TEST_CASE("a checkpoint keeps no activation, and repeats its function under the same autocast",
          "[activation_checkpoint]") {
  const c10::DeviceType device = world().device().type();
  nn::Linear linear(6, 6);
  linear->to(world().device());
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> hidden;
  std::vector<at::ScalarType> dtypes;
  const auto part = [&](const Tensor& x) {
    const Tensor inner = linear(x).exp();
    hidden.push_back(inner.storage().getWeakStorageImpl());
    dtypes.push_back(inner.scalar_type());
    return inner.sum();
  };
  at::autocast::set_autocast_enabled(device, true);
  const Tensor result = activation_checkpoint(part, batch(0, 0, {2, 6}));
  at::autocast::set_autocast_enabled(device, false);
  at::autocast::clear_cache();
  REQUIRE(hidden[0].expired());
  result.backward();
  REQUIRE(dtypes.size() == 2);
  REQUIRE(dtypes[1] == dtypes[0]);
  REQUIRE_FALSE(at::autocast::is_autocast_enabled(device));
  REQUIRE(linear->weight.grad().defined());
  require_refusal([&] { result.backward(); }, {"a second time"});
}

TEST_CASE("a function that can't be repeated is refused", "[activation_checkpoint]") {
  nn::Linear linear(6, 6);
  const Tensor x = torch::ones({2, 6});
  require_refusal(
      [&] { activation_checkpoint([&](const Tensor& t) { return linear(t.relu_()); }, x); },
      {"wrote to one of its arguments"});
  for (const Tensor& changed : {x, linear->weight}) {
    const Tensor loss = activation_checkpoint(linear, x).sum();
    changed.detach().add_(1);
    require_refusal([&] { loss.backward(); }, {"modified by an inplace operation"});
  }
  const Tensor in_training = activation_checkpoint(linear, x).sum();
  linear->eval();
  require_refusal([&] { in_training.backward(); }, {"train() or eval()"});
  nn::Linear expert = linear;
  const Tensor routed = activation_checkpoint([&] { return expert(x).sum(); });
  expert = nn::Linear(6, 6);
  require_refusal([&] { routed.backward(); }, {"other weights"});
  bool turned = false;
  const Tensor loss =
      activation_checkpoint([&] { return (turned ? linear(x).sin() : linear(x).cos()).sum(); });
  turned = true;
  require_refusal([&] { loss.backward(); }, {"other operators in backward"});
}

}  // namespace
}  // namespace fsdp::test

// On a GPU, backward runs on a thread of its own. All must be as if it ran on the caller's.

#include <ATen/SequenceNumber.h>

#include "dispatch/handle_ops/precision.h"
#include "support/models.h"

namespace fsdp::test {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Halve : torch::autograd::Function<Halve> {
  static Tensor forward(AutogradContext* /*context*/, const Tensor& x) { return x / 2; }
  static variable_list backward(AutogradContext* /*context*/, const variable_list& gradients) {
    return {gradients[0] / 2};
  }
};

struct WithCustomNode : nn::Module {
  Tensor forward(const Tensor& x) { return x + Halve::apply(linear(x).tanh()); }

  nn::Linear linear = register_module("linear", nn::Linear(6, 6));
};

TEST_CASE("a recomputed call holds its unit around its own custom nodes alone", "[device_thread]") {
  constexpr int kBlocks = 8;
  nn::ModuleList model;
  for (int i = 0; i < kBlocks; ++i) {
    model->push_back(std::make_shared<WithCustomNode>());
  }
  shard_children(model);
  const auto step = [&] {
    Tensor x = batch(rank(), 0, {3, 6}).requires_grad_();
    for (int i = 0; i < kBlocks; ++i) {
      x = activation_checkpoint(model->ptr<WithCustomNode>(i), x);
    }
    x.sum().backward();
  };
  // To numbers that the device's thread has not reached, however many backwards it has run.
  for (int i = 0; i < 1'000'000; ++i) {
    at::sequence_number::get_and_increment();
  }
  step();
  step();
  REQUIRE(cost_of(step).gathers == (2 * kBlocks) - 2);
}

TEST_CASE("a LocalScope around backward reaches its hooks", "[device_thread]") {
  Stack model(2);
  shard_children(model);
  for (const bool scoped : {true, false}) {
    const Tensor loss = model.loss(rank(), 0);
    std::optional<bool> seen;
    loss.register_hook([&](const Tensor& /*gradient*/) { seen = LocalScope::is_active(); });
    const auto scope = scoped ? std::make_unique<LocalScope>() : nullptr;
    loss.backward();
    REQUIRE(seen == scoped);
  }
}

TEST_CASE("a backward inside a call knows that the activations are cast", "[device_thread]") {
  using detail::Activations;
  using detail::ActivationScope;
  for (const Activations outside : {Activations::Cast, Activations::AsBuilt}) {
    for (const bool create_graph : {false, true}) {
      const Tensor x = batch(rank(), 0, {3}).requires_grad_();
      const Tensor y = x.square().sum();
      std::optional<Activations> seen;
      y.register_hook([&](const Tensor& /*gradient*/) { seen = ActivationScope::current(); });
      const ActivationScope scope(outside);
      torch::autograd::grad({y}, {x}, {}, std::nullopt, create_graph);
      REQUIRE(seen == outside);
    }
  }
}

}  // namespace
}  // namespace fsdp::test

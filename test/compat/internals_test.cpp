// What we assume of LibTorch's private interfaces. A new version that changes one fails here first.

#include <torch/torch.h>

#include <array>
#include <catch2/matchers/catch_matchers_predicate.hpp>

#include "compat/autograd.h"
#include "compat/dispatch.h"
#include "compat/leaves.h"
#include "compat/module.h"
#include "compat/observer.h"
#include "compat/storage.h"
#include "dispatch/call/op_traits.h"
#include "dispatch/trap.h"
#include "support/models.h"

namespace fsdp::test {
namespace {

TEST_CASE("the trap's key lies above autograd, is ours alone, and passes to views", "[compat]") {
  using c10::DispatchKey;
  const c10::DispatchKeySet keys(
      {compat::kTrapKey, DispatchKey::AutogradCPU, DispatchKey::AutocastCUDA});
  REQUIRE(keys.highestPriorityTypeId() == compat::kTrapKey);
  REQUIRE(c10::Dispatcher::singleton().getRegistrationsForDispatchKey(compat::kTrapKey).empty());

  detail::install_trap();
  const Tensor keyed = compat::tensor_over(torch::ones({6}).storage(), 0, at::kFloat, {2, 3}, true);
  for (const Tensor& alias :
       {keyed.t(), keyed.detach(), keyed.data(), keyed[1], keyed.view(at::kInt),
        at::_unsafe_view(keyed, {6}), keyed.reshape({6})}) {
    REQUIRE(compat::is_keyed(alias));
  }
  for (const Tensor& fresh : {keyed + 1, keyed.clone(), torch::zeros_like(keyed)}) {
    REQUIRE_FALSE(compat::is_keyed(fresh));
  }
}

TEST_CASE("operators are classified from their schemas and tags", "[compat]") {
  using detail::OpKind;
  const auto traits = [](const char* name, const char* overload) {
    return detail::traits_of(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload));
  };
  REQUIRE(traits("aten::transpose", "int").kind == OpKind::View);
  REQUIRE(traits("aten::unbind", "int").kind == OpKind::View);
  REQUIRE(traits("aten::reshape", "").kind == OpKind::Composite);
  REQUIRE(traits("aten::addcdiv_", "").kind == OpKind::ElementWise);
  REQUIRE(traits("aten::zeros_like", "").kind == OpKind::Like);
  REQUIRE(traits("aten::randn_like", "").random);
  REQUIRE(traits("aten::max", "out").kind == OpKind::ElementWise);
  REQUIRE(traits("aten::sum", "").kind == OpKind::Whole);
  REQUIRE(traits("aten::uniform_", "").kind == OpKind::Whole);
  REQUIRE(traits("aten::embedding_renorm_", "").access[0] == detail::Access::Write);
  REQUIRE(traits("aten::_foreach_add_", "List").access[0] == detail::Access::Write);
}

TEST_CASE("a borrowed storage throws its message only while it has no memory", "[compat]") {
  std::array<float, 2> memory{3, 4};
  const auto storage = c10::make_intrusive<compat::BorrowedStorage>(nullptr, 8, c10::kCPU);
  const Tensor tensor = compat::tensor_over(c10::Storage(storage), 0, at::kFloat, {2});
  storage->set_absence_message("gone fishing");
  for (int round = 0; round < 2; ++round) {
    storage->point_at(nullptr);
    REQUIRE_THROWS_WITH(tensor.const_data_ptr(), ContainsSubstring("gone fishing"));
    REQUIRE_THROWS_WITH(tensor.data_ptr(), ContainsSubstring("gone fishing"));
    REQUIRE(tensor.flatten().unsqueeze(0).size(1) == 2);
    storage->point_at(memory.data());
    REQUIRE(tensor.data_ptr() == memory.data());
    REQUIRE(tensor.norm().item<float>() == 5);
  }
}

TEST_CASE("linked leaves share requires_grad, and pass on a gradient for the shard", "[compat]") {
  const Tensor handle = torch::ones({2}, torch::requires_grad());
  const Tensor shard = torch::ones({2});
  Tensor taken;
  compat::link_leaves(
      handle, shard, handle, [](compat::LeafMisuse) { throw std::logic_error("refused"); },
      [&](const Tensor& gradient) { taken = gradient; });
  int expected = 0;
  const Tensor both = handle + (shard * 3);
  both.register_hook([&](const Tensor&) { expected = compat::expected_gradients(handle); });
  both.sum().backward();
  REQUIRE(expected == 2);
  REQUIRE(taken[0].item<int>() == 3);
  REQUIRE_FALSE(shard.grad().defined());
  handle.mutable_grad().reset();
  REQUIRE(shard.requires_grad());
  shard.set_requires_grad(false);
  REQUIRE_FALSE(handle.requires_grad());
  REQUIRE_FALSE(handle.grad().defined());
  shard.mutable_grad() = torch::ones({1});
  REQUIRE_THROWS_WITH(handle.grad(), "refused");
}

TEST_CASE("hooks that we take over wait for us, except under autograd::grad", "[compat]") {
  const Tensor leaf = torch::ones({1}, torch::requires_grad());
  leaf.register_hook([](const Tensor& gradient) { return gradient * 2; });
  compat::take_over_hooks(leaf);
  const unsigned later = leaf.register_hook([](const Tensor& gradient) { return gradient + 1; });
  REQUIRE(torch::autograd::grad({leaf.sum()}, {leaf})[0].item<int>() == 3);
  leaf.sum().backward();
  REQUIRE(leaf.grad().item<int>() == 1);
  leaf.remove_hook(later);
  REQUIRE(compat::run_hooks(leaf, leaf.grad()).item<int>() == 2);
}

TEST_CASE("the end of backward is the end of the outermost one", "[compat]") {
  const Tensor leaf = torch::ones({2}, torch::requires_grad());
  std::vector<std::string> order;
  leaf.register_hook([&](const Tensor&) {
    REQUIRE(compat::accumulates_everywhere());
    compat::visit_graph(
        [&](const Tensor& each) { order.emplace_back(each.is_same(leaf) ? "leaf" : "other"); },
        [](const torch::autograd::Node&) {});
    order.emplace_back("outer");
  });
  const auto inner = [&](const Tensor& x) {
    if (compat::graph_task_id() != compat::kNoGraphTask) {
      x.register_hook(
          [&](const Tensor&) { compat::at_end_of_backward([&] { order.emplace_back("end"); }); });
    }
    return x * 2;
  };
  checkpoint(inner, leaf).sum().backward();
  REQUIRE(order == std::vector<std::string>{"leaf", "outer", "end"});
}

TEST_CASE("a backward that throws destroys its callback without a call", "[compat]") {
  const Tensor leaf = torch::ones({2}, torch::requires_grad());
  const auto calls = std::make_shared<int>(0);
  leaf.register_hook([&](const Tensor&) {
    compat::at_end_of_backward([calls] { ++*calls; });
    throw std::runtime_error("on purpose");
  });
  REQUIRE_THROWS(leaf.sum().backward());
  REQUIRE(*calls == 0);
  REQUIRE(calls.use_count() == 1);
}

TEST_CASE("severing a Gloo group ends its waits, with an error that we know", "[compat]") {
  const compat::Backend group = new_gloo_group();
  std::vector<Tensor> tensors{torch::zeros({1})};
  const auto work = ranks() > 1 ? group->recv(tensors, (rank() + 1) % ranks(), 0) : nullptr;
  collectives::barrier(world());
  compat::sever(*group);
  if (work) {
    const auto is_known = [](const std::exception& error) {
      return compat::is_lost_peer(error) && !std::string(error.what()).ends_with("to complete");
    };
    REQUIRE_THROWS_MATCHES(work->wait(), std::exception,
                           Catch::Matchers::Predicate<std::exception>(is_known));
  }
  REQUIRE_FALSE(compat::is_lost_peer(std::runtime_error("out of memory")));
}

TEST_CASE("an observer sees the program's own operators, also those of a backward", "[compat]") {
  struct Names : compat::OperatorObserver {
    void before(const c10::OperatorHandle& op, compat::IValues arguments) override {
      seen += fmt::format("{}/{}", op.schema().name(), arguments.size());
    }
    void after(compat::IValues results) override { seen += fmt::format("/{} ", results.size()); }
    std::string seen;
  } outer, inner;
  const Tensor x = torch::ones({2, 2}, device()).requires_grad_();
  const Tensor negative = x.neg();
  {
    const compat::ObserverScope outer_scope(outer);
    torch::linear(x, x);
    const compat::ObserverScope inner_scope(inner);
    torch::autograd::grad({negative}, {x}, {x});
  }
  x.sin();
  REQUIRE(inner.seen == "aten::neg/1/1 ");
  REQUIRE(outer.seen == "aten::linear/3/1 " + inner.seen);
}

TEST_CASE("parameters() reads the table that we write", "[compat]") {
  nn::Linear layer(2, 2);
  const Tensor other = torch::ones({1});
  compat::parameter_table(*layer)["weight"] = other;
  REQUIRE(layer->parameters()[0].is_same(other));
  REQUIRE_FALSE(layer->weight.is_same(other));
}

}  // namespace
}  // namespace fsdp::test

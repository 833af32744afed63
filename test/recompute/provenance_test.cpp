// What a checkpointed function reads, between its forward and its recomputation.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/record_function.h>

#include <catch2/generators/catch_generators.hpp>

#include "device/device.h"
#include "support/models.h"

namespace fsdp::test {
namespace {

using Part = std::function<Tensor(const Tensor&)>;

Tensor on_device(const Tensor& tensor) {
  return tensor.to(device());
}

// The change comes between the forward and the backward.
void require_noticed(const Part& part, const std::function<void()>& change,
                     std::initializer_list<std::string> phrases) {
  const Tensor x = batch(rank(), 0, {3, 6}).requires_grad_();
  const auto outer = [&](const Tensor& input) { return activation_checkpoint(part, input).cos(); };
  const Tensor alone = activation_checkpoint(part, x).sum();
  const Tensor nested = activation_checkpoint(outer, x).sum();
  change();
  require_refusal([&] { alone.backward(); }, phrases);
  require_refusal([&] { nested.backward(); }, {"can't be repeated"});
}

TEST_CASE("a captured tensor that has changed is named", "[provenance]") {
  // A small one on the host is known by its bytes, and any other by its storage.
  const std::int64_t rows = GENERATE(1, 1000);
  const auto fresh = [&](int seed) { return batch(rank(), seed, {rows, 6}); };
  Tensor mask = fresh(1);
  Tensor other = fresh(2);
  const Part part = [&](const Tensor& x) { return (x + mask.mean(0)).sin() * other[0]; };
  require_noticed(part, [&] { mask.add_(1); }, {"'self' of aten::mean", "modified by an inplace"});
  require_noticed(part, [&] { other[0].neg_(); }, {"'other' of aten::mul", "[6]", "inplace"});
  require_noticed(part, [&] { mask = fresh(3); }, {"aten::mean", "another than in forward"});
  require_noticed(part, [&] { std::swap(mask, other); }, {"the function", "can't be repeated"});
  require_noticed(part,
                  [&] {
                    mask.reset();  // So that the next may get its address.
                    mask = fresh(4);
                  },
                  {"aten::mean"});
}

TEST_CASE("a captured number that has changed is named", "[provenance]") {
  double temperature = 2;
  require_noticed([&](const Tensor& x) { return (x / temperature).softmax(1); },
                  [&] { temperature = 3.5; }, {"aten::div(other = 3.5)"});
  require_noticed([&](const Tensor& x) { return x * on_device(torch::tensor(temperature)); },
                  [&] { temperature = 4; }, {"can't be repeated"});
  require_noticed([&](const Tensor& x) { return (x * 4.0).sin() * 5.0 * temperature; },
                  [&] { temperature = 5; }, {"aten::mul(other = 5"});

  const Tensor table = batch(0, 0, {4, 6});
  int layer = 0;
  require_noticed([&](const Tensor& x) { return x * table[layer]; }, [&] { ++layer; },
                  {"'other' of aten::mul"});
  const Part repeated = [&](const Tensor& x) {
    Tensor gain = table[0];
    for (int i = 0; i < layer + 2; ++i) {
      gain = gain.sin();
    }
    return x * gain;
  };
  require_noticed(repeated, [&] { --layer; }, {"aten::mul", "other operands"});
}

TEST_CASE("values that come through a pointer on the host are compared", "[provenance]") {
  std::vector<float> values(GENERATE(6, 6000), 1);
  const std::int64_t count = std::ssize(values);
  const Tensor held = torch::ones({6});
  const std::vector<std::function<Tensor()>> sources{
      [&] { return torch::tensor(values); },
      [&] { return torch::from_blob(values.data(), {count}, torch::kFloat); },
      [&] {
        const Tensor filled = torch::zeros({count}, torch::kFloat);
        std::ranges::copy(values, filled.data_ptr<float>());
        return filled.add_(1);
      },
      [&] { return Tensor(held); }};
  for (const auto& source : sources) {
    const Part part = [&](const Tensor& x) { return x * on_device(source().narrow(0, 0, 6)); };
    activation_checkpoint(part, batch(0, 0, {6}).requires_grad_()).sum().backward();
    const auto change = [&] {
      ++values[2];
      held.data().add_(1);
    };
    require_noticed(part, change, {"has"});
  }
}

TEST_CASE("a change that goes through a kernel of the program's own is noticed", "[provenance]") {
  double temperature = 2;
  const Part part = [&](const Tensor& x) {
    const Tensor input = x * temperature;
    const Tensor output = torch::empty(x.sizes(), x.options());
    {
      const at::DisableRecordFunctionGuard no_operator;
      output.copy_(input.detach());
    }
    return x * output;
  };
  activation_checkpoint(part, batch(0, 0, {6}).requires_grad_()).sum().backward();
  require_noticed(part, [&] { ++temperature; }, {"aten::mul"});
}

TEST_CASE("a function whose own side effects would change its result is refused", "[provenance]") {
  Tensor state = batch(0, 1, {GENERATE(1, 1000), 6});
  const auto nothing = [] {};
  require_noticed([&](const Tensor& x) { return x * state.mul_(2).sum(0); }, nothing,
                  {"aten::mul_"});
  require_noticed([&](const Tensor& x) { return x * std::exchange(state, state + 1).sum(0); },
                  nothing, {"aten::sum"});
  const at::Generator own = at::detail::createCPUGenerator(1);
  require_noticed([&](const Tensor& x) { return x * on_device(torch::randn({6}, own)); }, nothing,
                  {"aten::randn drew other random numbers"});

  Tensor cache;
  const Tensor loss = activation_checkpoint(
      [&](const Tensor& x) {
        cache = cache.defined() ? cache : torch::randn_like(x);
        return torch::dropout(x * cache, 0.5, /*train=*/true).sum();
      },
      batch(0, 0, {6}).requires_grad_());
  require_refusal([&] { loss.backward(); }, {"aten::dropout drew other random numbers"});
}

struct Tempered : nn::Module {
  Tensor forward(const Tensor& x) {
    RECORD_FUNCTION("a range of the program's own", std::vector<c10::IValue>());
    return (linear(x) * temperature + shift).tanh();
  }

  nn::Linear linear = register_module("linear", nn::Linear(6, 6));
  Tensor shift = register_buffer("shift", torch::ones({6}));
  double temperature = 1;
};

TEST_CASE("a member of a sharded module that has changed is named", "[provenance]") {
  Tempered model;
  shard(model);
  model.linear->bias.requires_grad_(false);
  const auto require_named = [&](const std::function<void()>& change, const std::string& words) {
    const Tensor loss = activation_checkpoint(model, batch(rank(), 0, {3, 6})).sum();
    change();
    require_refusal([&] { loss.backward(); }, {"Tempered in activation_checkpoint", words});
  };
  require_named([&] { model.temperature = 0.5; }, "aten::mul(other = 0.5)");
  require_named([&] { model.shift.add_(1); }, "'other' of aten::add");
  require_named([&] { model.linear->parameters()[1].add_(1); }, "'self' of aten::addmm");
}

// Each of its habits changes something between the forward and the backward, and no result.
struct Restless : nn::Module {
  Tensor table_for(const Tensor& x) {
    if (!table.defined() || table.size(0) < x.size(0)) {
      table = torch::arange(x.size(0), x.options()).unsqueeze(1).cos().expand({-1, 6}).clone();
    }
    return table.narrow(0, 0, x.size(0));
  }

  Tensor forward(const Tensor& x) {
    calls.add_(1);
    total = total.defined() ? total + x.mean() : x.mean();
    if (!std::exchange(is_filled, true)) {
      filled.copy_(torch::arange(6000, x.options()).view({1000, 6}).sin());
    }
    const Tensor used = scratch.narrow(0, 0, x.size(0)).copy_(x.detach()).mul_(0.5);
    const Tensor unset = torch::empty({x.size(0), 6}, x.options());
    const Tensor square = torch::addmm(unset, x, linear->weight, /*beta=*/0);
    return norm(linear(x) * table_for(x) + filled[1]) + used + square;
  }

  nn::Linear linear = register_module("linear", nn::Linear(6, 6));
  nn::BatchNorm1d norm =
      register_module("norm", nn::BatchNorm1d(nn::BatchNormOptions(6).momentum(0.3)));
  Tensor calls = on_device(torch::zeros({}));
  Tensor filled = on_device(torch::zeros({1000, 6}));
  Tensor scratch = on_device(torch::zeros({1000, 6}));
  bool is_filled = false;
  Tensor table;
  Tensor total;
};

TEST_CASE("caches, counters, statistics and scratch space may change", "[provenance]") {
  const bool nests = GENERATE(false, true);
  check_parity([&](Run& run) {
    Restless model;
    run.shard(model);
    const Part once = [&](const Tensor& x) { return activation_checkpoint(model, x); };
    const Part apply = [&](const Tensor& x) {
      if (!run.sharded()) {
        return model.forward(x);
      }
      return nests ? activation_checkpoint(once, x) : once(x);
    };
    run.train(model, 3, [&](int r, int step) {
      Tensor loss = torch::zeros({}, device());
      for (const int rows : {3, 4 + step, 2}) {  // Microbatches, which outgrow the table.
        loss = loss + apply(apply(batch(r, step, {rows, 6})).tanh()).sin().mean();
      }
      return loss;
    });
  });
}

TEST_CASE("noticing changes makes the host wait for nothing", "[provenance]") {
  Restless model;
  shard(model);
  for (int step = 0; step < 3; ++step) {
    const Tensor first = batch(rank(), step, {4, 6});
    const Tensor second = batch(rank(), step, {3, 6});
    sim::forbid_host_waits(step > 0);
    (activation_checkpoint(model, first).sum() + activation_checkpoint(model, second).sum())
        .backward();
    sim::forbid_host_waits(false);
  }
  REQUIRE(sim::take_faults().empty());
}

TEST_CASE("a function may limit a table, differentiate and communicate", "[provenance]") {
  check_parity([](Run& run) {
    Stack model(2);
    nn::Embedding table(nn::EmbeddingOptions(9, 6).max_norm(1));
    table->to(device());
    table->weight.requires_grad_(false);
    run.shard_children(model);
    const Tensor tokens = token_batch(0, 0, {3}, 9);
    const Part part = [&](const Tensor& x) {
      const Tensor force = torch::autograd::grad({model.forward(x + table(tokens)).sum()}, {x}, {},
                                                 true, /*create_graph=*/true)[0];
      const Tensor one = torch::ones({}, x.options());
      const Tensor weight = model.parameters()[0].detach();
      return force * (run.sharded() ? collectives::all_reduce(one) : one * ranks()) *
             (run.sharded() ? full_tensor(weight) : weight).sum();
    };
    const Tensor loss = run.mean([&](int r) {
      const Tensor x = model.input(r, 0).requires_grad_();
      return (run.sharded() ? activation_checkpoint(part, x) : part(x)).square().sum();
    });
    loss.backward({}, /*retain_graph=*/true);
    loss.backward();
    run.observe(model);
  });
}

TEST_CASE("a collective passes a change on", "[provenance]") {
  Tensor count = on_device(torch::ones({}));
  require_noticed([&](const Tensor& x) { return x / collectives::all_reduce(count); },
                  [&] { count = count + 1; }, {"another than in forward"});
}

}  // namespace
}  // namespace fsdp::test

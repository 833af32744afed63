#include <catch2/generators/catch_generators.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// What a kernel sees: the memory, with no dispatcher between.
Tensor raw(const Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), nullptr, tensor.options(),
                       tensor.device());
}

struct RawProduct : torch::autograd::Function<RawProduct> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight) {
    context->save_for_backward({x, weight});
    return x.mm(raw(weight));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    return {gradients[0].mm(raw(saved[1]).t()), saved[0].t().mm(gradients[0])};
  }
};

struct RawLayer : nn::Module {
  std::tuple<Tensor, int> forward(const Tensor& x) {
    return {RawProduct::apply(x, weight).tanh(), 0};
  }
  Tensor weight = register_parameter("weight", torch::randn({6, 6}));
};

TEST_CASE("kernels that read raw pointers work in forward and backward", "[hooks]") {
  const bool one_unit = GENERATE(true, false);
  check_parity([&](Run& run) {
    nn::ModuleList layers;
    for (int i = 0; i < 5; ++i) {
      layers->push_back(std::make_shared<RawLayer>());
    }
    one_unit ? void(run.shard(layers)) : run.shard_children(layers);
    if (run.sharded()) {
      REQUIRE_THROWS_WITH(layers->at<RawLayer>(0).forward(batch(0, 0, {3, 6})),
                          ContainsSubstring("fsdp::call"));
    }
    const Stats cost = cost_of([&] {
      run.train(layers, 3, [&](int r, int step) {
        Tensor x = batch(r, step, {3, 6});
        for (std::size_t i = r % 2; i < layers->size(); ++i) {
          x = std::get<0>(call(layers->at<RawLayer>(i), x));
        }
        return x.sum();
      });
    });
    REQUIRE(cost.resident_bytes == 0);
    REQUIRE((one_unit || cost.peak_resident_bytes <= 3L * 6 * 8 * 8));
  });
}

struct Renormalizing : nn::Module {
  Tensor forward(const Tensor& x) {
    weight.data().mul_(0.9);
    return RawProduct::apply(x, weight);
  }
  Tensor weight = register_parameter("weight", torch::randn({6, 6}));
};

TEST_CASE("a write inside a call leaves the pointers valid", "[hooks]") {
  check_parity([](Run& run) {
    Renormalizing layer;
    run.shard(layer);
    for (int step = 0; step < 3; ++step) {
      call(layer, batch(0, step, {3, 6})).sum().backward();
      run.observe(layer);
    }
  });
}

struct Many : nn::Module {
  static std::map<std::string, Tensor> forward(const std::vector<Tensor>& list, int& calls,
                                               const std::optional<Tensor>& maybe,
                                               std::unique_ptr<int> owned) {
    calls += *owned;
    return {{"sum", list[0] + list[1] + maybe.value_or(torch::zeros({}))}};
  }
};

TEST_CASE("hooks see and replace tensors, in order, until they are removed", "[hooks]") {
  Many module;
  std::string order;
  const HookHandle doubling =
      register_forward_pre_hook(module, [&](nn::Module&, TensorList& inputs) {
        order += "a" + std::to_string(inputs.size());
        inputs[0] = inputs[0] * 2;
      });
  HookHandle once;
  once = register_forward_pre_hook(module, [&](nn::Module&, TensorList&) {
    order += 'b';
    once.remove();
  });
  register_forward_hook(module,
                        [&](nn::Module& self, const TensorList& inputs, TensorList& outputs) {
                          order += &self == &module ? "c" : "?";
                          outputs[0] = outputs[0] + (100 * inputs[0]);
                        });

  const std::vector list{torch::tensor(1), torch::tensor(2)};
  int calls = 0;
  const auto result = [&](const std::optional<Tensor>& maybe) {
    return call(module, list, calls, maybe, std::make_unique<int>(1))["sum"].item<int>();
  };
  REQUIRE(result(torch::tensor(10)) == 214);
  REQUIRE(result(std::nullopt) == 204);
  doubling.remove();
  doubling.remove();
  REQUIRE(result(std::nullopt) == 103);
  REQUIRE(order == "a3bca2cc");
  REQUIRE(calls == 3);
  REQUIRE(list[0].item<int>() == 1);

  register_forward_pre_hook(module, [](nn::Module&, TensorList& inputs) { inputs.clear(); });
  require_refusal([&] { result(std::nullopt); }, {"left 0 tensors in a list of 2"});
}

TEST_CASE("hooks on a sharded model, one of which throws once", "[hooks]") {
  check_parity([](Run& run) {
    Stack model;
    bool armed = true;
    register_forward_hook(model.layers[1],
                          [&](nn::Module&, const TensorList&, TensorList& outputs) {
                            if (std::exchange(armed, false)) {
                              throw std::runtime_error("on purpose");
                            }
                            outputs[0] = outputs[0] * raw(model.layers[1]->bias.detach()).sum();
                          });
    run.shard_children(model);
    REQUIRE_THROWS_WITH(call(model.layers[1], model.input(0, 0)), "on purpose");
    run.train(model, 3, [&](int r, int step) {
      return model.forward(call(model.layers[1], model.input(r, step))).sum();
    });
  });
}

TEST_CASE("full parameters are readable and writable for a scope", "[hooks]") {
  const int shards = GENERATE(1, 0);
  check_parity([&](Run& run) {
    Stack model;
    model.register_parameter("loose", torch::ones({3}));
    run.shard_children(model, {.mesh = {.shard = shards == 0 ? ranks() : shards}});
    run.train(model, 2, model.losses());
    model.loss(rank(), 0);
    {
      const auto scope = run.sharded() ? std::make_unique<FullParameters>(model) : nullptr;
      const torch::NoGradGuard no_grad;
      for (const auto& item : model.named_parameters()) {
        run.observe(item.key(), raw(item.value()));
      }
      // One rank writes through a pointer, and another through an operator.
      if (!run.sharded() || rank() == 0) {
        raw(model.layers[0]->weight).mul_(2);
      }
      if (!run.sharded() || rank() == ranks() - 1) {
        model.named_parameters()["layer2.bias"].fill_(0.5);
        model.named_parameters()["loose"][1].zero_();
      }
    }
    run.observe(model);
    run.train(model, 2, model.losses());
  });
}

TEST_CASE("a scope of full parameters that doesn't write back", "[hooks]") {
  Stack model;
  const Tensor own = model.register_parameter("own", torch::ones({4}));
  shard_children(model);
  const auto total = [&] { return full_state_dict(model)["own"].sum().item<double>(); };
  {
    const FullParameters scope(model, {.recurse = false, .writeback = false});
    raw(own).zero_();
    REQUIRE_FALSE(sharded_module(model.layers[0]).is_unsharded());
    require_refusal(total, {"inside a FullParameters scope"});
    require_refusal([&] { model.layers[0]->parameters()[0].data().zero_(); },
                    {"End the scope first"});
  }
  REQUIRE(total() == 4);
  const auto failing = [&] {
    const FullParameters scope(model);
    raw(own).zero_();
    throw std::runtime_error("on purpose");
  };
  REQUIRE_THROWS_WITH(failing(), "on purpose");
  REQUIRE(total() == 4);
  REQUIRE(world().stats().resident_bytes == 0);
}

}  // namespace
}  // namespace fsdp::test

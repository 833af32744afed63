// Unusual parameters, and the containers that hold them.

#include <catch2/generators/catch_generators.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

std::int64_t total_over_ranks(std::int64_t value) {
  return collectives::all_reduce(torch::tensor(value), collectives::ReduceOp::Sum, world())
      .item<std::int64_t>();
}

struct Head : nn::Module {
  explicit Head(const Tensor& tied) : weight(register_parameter("weight", tied)) {}
  Tensor weight;
  Tensor bias = register_parameter("bias", torch::randn({7}));
};

struct Tied : nn::Module {
  Tensor loss(int r, int step) {
    const Tensor tokens = token_batch(r, step, {5}, 7);
    return torch::cross_entropy_loss(
        torch::linear(body->forward(table(tokens)), head->weight, head->bias), tokens);
  }

  nn::Embedding table = register_module("table", nn::Embedding(7, 6));
  std::shared_ptr<Stack> body = register_module("body", std::make_shared<Stack>());
  std::shared_ptr<Head> head = register_module("head", std::make_shared<Head>(table->weight));
};

TEST_CASE("a weight that is tied across units has one shard", "[parameters]") {
  check_parity([](Run& run) {
    Tied model;
    run.shard_children(model.body);
    run.shard_children(model);
    const auto parameters = model.named_parameters();
    REQUIRE(parameters["table.weight"].is_same(parameters["head.weight"]));
    torch::optim::AdamW optimizer(distinct_parameters(model), 1e-2);
    run.train(model, optimizer, 4, [&](int r, int step) { return model.loss(r, step); });
    REQUIRE(optimizer.state().size() == parameters.size() - 1);
  });
}

TEST_CASE("a module that two parents share", "[parameters]") {
  check_parity([](Run& run) {
    nn::Linear shared(6, 6);
    nn::Sequential first(shared, nn::Tanh(), nn::Linear(6, 6));
    nn::Sequential second(nn::Linear(6, 6), nn::Tanh(), shared);
    nn::ModuleList both(first, second);
    run.shard_children(both);
    run.train(both, 3, [&](int r, int step) {
      return second->forward(first->forward(batch(r, step, {3, 6}))).square().mean();
    });
  });
}

struct Odd : nn::Module {
  [[nodiscard]] Tensor loss(int r, int step) const {
    const Tensor x = batch(r, step, {3, 5});
    return (x * row * scalar).sin().sum() + empty.sum() + hollow.sum() +
           (x.mm(column) * 3).cos().sum();
  }

  Tensor scalar = register_parameter("scalar", torch::tensor(0.7));
  Tensor row = register_parameter("row", torch::randn({1, 5}));
  Tensor empty = register_parameter("empty", torch::randn({0, 5}));
  Tensor hollow = register_parameter("hollow", torch::randn({3, 0}));
  Tensor column = register_parameter("column", torch::randn({1, 5}).t());
};

TEST_CASE("zero-dim, one-row and empty parameters, through step, clip, export and load",
          "[parameters]") {
  check_parity([](Run& run) {
    Odd model;
    run.shard(model);
    torch::optim::AdamW optimizer(model.parameters(), 1e-2);
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      run.mean([&](int r) { return model.loss(r, step); }).backward();
      run.clip(model, 0.5);
      optimizer.step();
      run.observe(model);
    }
    const StateDict saved = run.sharded() ? full_state_dict(model) : model.named_parameters();
    Odd loaded;
    run.shard(loaded);
    const torch::NoGradGuard no_grad;
    loaded.scalar.copy_(saved["scalar"]);
    loaded.row.copy_(saved["row"]);
    loaded.empty.copy_(saved["empty"]);
    loaded.hollow.copy_(saved["hollow"]);
    loaded.column.copy_(saved["column"]);
    run.observe(loaded);
  });
}

TEST_CASE("shards have the whole shape, and rows that add up to it", "[parameters]") {
  Odd odd;
  Stack stack(1, 64);
  const nn::ParameterList list(torch::ones({64, 64}));
  shard(odd);
  shard(stack);
  shard(list);
  const auto shards = odd.named_parameters();
  REQUIRE(shards["scalar"].dim() == 0);
  REQUIRE(total_over_ranks(local_tensor(shards["scalar"]).size(0)) == 1);
  REQUIRE(total_over_ranks(local_tensor(shards["row"]).size(0)) == 1);
  REQUIRE(total_over_ranks(local_tensor(shards["hollow"]).size(0)) == 3);

  stack.loss(rank(), 0).backward();
  const Tensor weight = stack.parameters()[0];
  for (const Tensor& each : {weight, weight.grad(), weight.detach() * weight.grad(),
                             torch::zeros_like(weight), list->at(0)}) {
    REQUIRE(each.sizes() == at::IntArrayRef{64, 64});
    REQUIRE(each.strides() == at::IntArrayRef{64, 1});
    const Tensor rows = local_tensor(each);
    REQUIRE_FALSE(annotations::is_managed(rows));
    REQUIRE(rows.size(0) <= (65 / ranks()) + 1);
    REQUIRE(total_over_ranks(rows.size(0)) == 64);
    REQUIRE_THROWS_WITH(each.const_data_ptr(), ContainsSubstring("local_tensor"));
  }
}

struct Mixed : nn::Module {
  [[nodiscard]] Tensor loss(int r, int step) const {
    const Tensor x = batch(r, step, {3, 5}).index_select(1, order).mm(wide) * steps;
    return (x.to(torch::kFloat) * narrow).sin().mean().to(torch::kDouble) + (x * turn).abs().mean();
  }

  Tensor wide = register_parameter("wide", torch::randn({5, 3}));
  Tensor narrow = register_parameter("narrow", torch::randn({3}, torch::kFloat));
  Tensor turn = register_parameter("turn", torch::randn({3}, torch::kComplexDouble));
  Tensor steps = register_parameter("steps", torch::arange(3), /*requires_grad=*/false);
  Tensor order = register_buffer("order", torch::randperm(5));
};

TEST_CASE("several dtypes in one unit, and an integer buffer", "[parameters]") {
  check_parity(
      [](Run& run) {
        Mixed model;
        run.shard(model);
        run.train(model, 3, [&](int r, int step) { return model.loss(r, step); });
        run.observe("the buffer", model.order);
      },
      {.tolerance = kSinglePrecision.tolerance});
}

TEST_CASE("a weight that no rank uses keeps no gradient and takes no step", "[parameters]") {
  const bool own_unit = GENERATE(true, false);
  check_parity([&](Run& run) {
    Stack model;
    own_unit ? run.shard_children(model) : void(run.shard(model));
    torch::optim::AdamW optimizer(model.parameters(),
                                  torch::optim::AdamWOptions(0.01).weight_decay(0.5));
    // Layer 1 is used in the first two steps only, so the route still lists it after that.
    run.train(model, optimizer, 5, [&](int r, int step) {
      return model
          .through(step < 2 ? std::vector{0, 1, 3} : std::vector{0, 3}, model.input(r, step))
          .sum();
    });
    REQUIRE(optimizer.state().size() == 6);
    const auto& state =
        optimizer.state().at(model.layers[1]->parameters()[0].unsafeGetTensorImpl());
    REQUIRE(dynamic_cast<const torch::optim::AdamWParamState&>(*state).step() == 2);
  });
}

TEST_CASE("layers are frozen and unfrozen between steps", "[parameters]") {
  check_parity([](Run& run) {
    Stack model;
    model.layers[0]->weight.set_requires_grad(false);
    run.shard_children(model);
    torch::optim::SGD optimizer = make_sgd(model);
    run.train(model, optimizer, 2, model.losses());

    model.layers[0]->parameters()[0].set_requires_grad(true);
    model.layers[2]->weight.requires_grad_(false);
    REQUIRE(model.layers[0]->weight.requires_grad());
    REQUIRE_FALSE(model.layers[2]->parameters()[0].requires_grad());
    run.train(model, optimizer, 2, model.losses());

    for (const Tensor& parameter : model.parameters()) {
      parameter.set_requires_grad(false);
    }
    model.layers[3]->weight.set_requires_grad(true);
    run.train(model, optimizer, 2, model.losses());
  });
}

TEST_CASE("weight-decay groups chosen by dim() or by name", "[parameters]") {
  const bool by_name = GENERATE(true, false);
  check_parity([&](Run& run) {
    Stack model;
    run.shard_children(model);
    std::vector<Tensor> decayed;
    std::vector<Tensor> others;
    for (const auto& item : model.named_parameters()) {
      const bool decays = by_name ? item.key().ends_with("weight") : item->dim() >= 2;
      (decays ? decayed : others).push_back(item.value());
    }
    torch::optim::AdamW optimizer(others, torch::optim::AdamWOptions(0.01).weight_decay(0));
    optimizer.add_param_group({decayed, std::make_unique<torch::optim::AdamWOptions>(
                                            torch::optim::AdamWOptions(0.01).weight_decay(0.5))});
    run.train(model, optimizer, 3, model.losses());
  });
}

struct Containers : nn::Module {
  Containers() {
    for (int i = 0; i < 3; ++i) {
      list->append(torch::randn({6, 6}));
    }
    dict->insert("gain", torch::randn({6}).requires_grad_());
    for (const Tensor& parameter : list->parameters()) {
      parameter.set_requires_grad(true);
    }
    register_module("any", any.ptr());
    register_parameter("nameless", torch::randn({6}));
  }

  Tensor loss(int r, int step) {
    Tensor x = sequence->forward(batch(r, step, {3, 6}));
    x = x.mm(list[r % 2]).tanh() * dict["gain"] / list[0].size(0);  // No rank uses list[2].
    x = modules["inner"]->as<nn::Linear>()->forward(x + parameters_["nameless"]);
    return any.forward(x).square().mean();
  }

  nn::ParameterList list = register_module("list", nn::ParameterList());
  nn::ParameterDict dict = register_module("dict", nn::ParameterDict());
  nn::Sequential sequence =
      register_module("sequence", nn::Sequential(nn::Linear(6, 6), nn::Tanh()));
  nn::ModuleDict modules = register_module(
      "modules", nn::ModuleDict(std::vector<std::pair<std::string, std::shared_ptr<nn::Module>>>{
                     {"inner", nn::Linear(6, 6).ptr()}}));
  nn::AnyModule any{nn::Linear(6, 2)};
};

TEST_CASE("containers, and parameters that are read from the table", "[parameters]") {
  const bool one_unit = GENERATE(true, false);
  check_parity([&](Run& run) {
    Containers model;
    one_unit ? void(run.shard(model)) : run.shard_children(model);
    run.train(model, 3, [&](int r, int step) { return model.loss(r, step); });
    run.mean([&](int r) { return model.loss(r, 3); }).backward();  // It adds to the last gradients.
    run.clip(model, 0.1);
    run.observe(model);
    const torch::NoGradGuard no_grad;
    run.each([&](int r) { return model.loss(r, 4); });
  });
}

TEST_CASE("ranks that built the model from different seeds start from rank 0's", "[parameters]") {
  check_parity([](Run& run) {
    torch::manual_seed(run.sharded() ? rank() : 0);
    Containers model;
    const Tensor noise = model.register_buffer("noise", torch::randn({4, 3}).t());
    run.shard_children(model);
    run.observe("the buffer", noise);
    run.train(model, 2, [&](int r, int step) { return model.loss(r, step); });
  });
}

}  // namespace
}  // namespace fsdp::test

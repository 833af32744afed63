#include <ATen/CPUGeneratorImpl.h>

#include <catch2/generators/catch_generators.hpp>
#include <numeric>

#include "support/saved.h"

namespace fsdp::test {
namespace {

// What constructors do: ties, computed buffers, several passes, seeds, and reads of their own
// values.
struct Elaborate : nn::Module {
  Elaborate() {
    register_module("lstm", nn::LSTM(4, 4));
    register_module("norm", nn::BatchNorm1d(4));
    register_module("list", nn::ParameterList(torch::randn({3}, torch::requires_grad())));
    head->weight = embedding->weight;
    register_parameter("tied", embedding->weight);
    const torch::NoGradGuard no_grad;
    nn::init::orthogonal_(wide->weight.narrow(0, 0, 5));
    mask = torch::ones({600, 600}).tril();
    register_buffer("angles", torch::outer(torch::arange(7.0), torch::tensor({1.0, 0.1})).sin());
    register_buffer("features", torch::randn({4, 2}) * embedding->weight.std());
    scale = register_parameter("scale", torch::full({}, wide->bias.abs().max().item<double>()));
    register_buffer("like", torch::empty_like(wide->weight).uniform_() +
                                torch::ones_like(wide->bias).unsqueeze(1) +
                                wide->bias.new_ones({1}));
    const auto own = at::detail::createCPUGenerator(5);
    order =
        register_parameter("order", torch::randperm(6, own, torch::kFloat) + torch::rand({6}, own));
    for (Tensor* const each : {&first, &second}) {
      torch::manual_seed(7);
      *each = register_parameter(each == &first ? "first" : "second", torch::rand({5}));
    }
    std::vector<float> counted(300'000);
    std::iota(counted.begin(), counted.end(), 0.0F);
    table = register_parameter("table", torch::tensor(counted).view({-1, 3}) * first[0]);
    apply([](Module& module) {
      if (auto* const linear = module.as<nn::Linear>()) {
        linear->bias.normal_().clamp_(-1, 1);
        linear->weight.mul_(0.5);
      }
    });
    to(torch::kDouble);
  }

  nn::Embedding embedding =
      register_module("embedding", nn::Embedding(nn::EmbeddingOptions(9, 4).padding_idx(2)));
  nn::Linear wide = register_module("wide", nn::Linear(600, 500));
  nn::Linear head{4, 9};
  Tensor mask, scale, order, first, second, table;
};

TEST_CASE("a deferred model gets the plain constructor's weights, ties, buffers and generator",
          "[deferred_init]") {
  torch::manual_seed(1);
  Elaborate plain;
  const Tensor next_draw = torch::rand({3});
  const StateDict expected = [&] {
    StateDict state;
    for (const auto& table : {plain.named_parameters(), plain.named_buffers()}) {
      for (const auto& entry : table) {
        state.insert(entry.key(), entry.value());
      }
    }
    return state;
  }();
  const int variant = GENERATE(0, 1, 2);
  torch::manual_seed(1 + (variant == 1 ? rank() : 0));
  Elaborate model = deferred_init([] { return Elaborate(); });
  REQUIRE_THROWS_WITH(model.wide->weight.data_ptr(), ContainsSubstring("DeferredInit"));
  if (variant < 2) {
    shard_children(model, variant == 0
                              ? ShardOptions()
                              : ShardOptions{.mp_policy = {.param_dtype = torch::kBFloat16},
                                             .offload_policy = CPUOffloadPolicy()});
  }
  materialize(model);
  REQUIRE(torch::rand({3}).equal(next_draw));
  if (variant == 2) {
    shard(model);
  }
  for (const auto& entry : full_state_dict(model, {.cpu_offload = true})) {
    CAPTURE(entry.key());
    REQUIRE(entry->equal(expected[entry.key()]));
  }
  REQUIRE(model.named_parameters()["tied"].is_same(model.embedding->parameters()[0]));
  REQUIRE(model.mask.equal(plain.mask));
}

TEST_CASE("two deferred models train as plain ones, whichever is materialized first",
          "[deferred_init]") {
  check_parity([](Run& run) {
    const auto build = [&] {
      const auto guard = run.sharded() ? std::make_unique<DeferredInit>() : nullptr;
      return Stack(2);
    };
    Stack first = build();
    run.shard_children(first);
    Stack second = build();
    run.shard_children(second);
    for (Stack* const model : {&second, &first}) {
      if (run.sharded()) {
        materialize(*model);
      }
      run.train(*model, 2, model->losses());
    }
  });
}

TEST_CASE("a generator's state may be saved, reseeded and used around deferred draws",
          "[deferred_init]") {
  const auto draw = [] {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    torch::manual_seed(3);
    const Tensor first = torch::rand({5000});
    const Tensor saved = generator.get_state();
    torch::manual_seed(generator.current_seed());
    const Tensor aside = torch::rand({7});
    generator.set_state(saved);
    const Tensor last = torch::empty({4});
    const Tensor early_view = last[1];
    last.data().normal_();
    return std::vector{first, aside, early_view, last};
  };
  const std::vector<Tensor> expected = draw();
  const std::vector<Tensor> found = deferred_init(draw);
  REQUIRE(torch::isin(torch::rand({100}), expected[0]).sum().item<int>() < 3);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    REQUIRE(found[i].equal(expected[i]));
    REQUIRE_FALSE(annotations::is_managed(found[i]));
  }
}

TEST_CASE("a model far larger than the machine can be built", "[deferred_init]") {
  const Stack model = deferred_init([] { return Stack(8, 300'000); });
  REQUIRE(model.layers[7]->weight.numel() == 90'000'000'000);
}

TEST_CASE("a load takes the place of initialization, and nothing reads a weight that has neither",
          "[deferred_init]") {
  torch::manual_seed(0);
  Stack plain(2);
  torch::manual_seed(0);
  Stack model = deferred_init([] { return Stack(2); });
  shard_children(model);
  const auto require_no_values = [&] {
    require_refusal([&] { model.loss(rank(), 0); }, {"has no values yet", "fsdp::materialize"});
    require_refusal([&] { call(*model.layers[1], model.input(0, 0)); }, {"'layer1.", "no values"});
    require_refusal([&] { full_state_dict(model); }, {"no values"});
    require_refusal([&] { model.parameters()[3].data().mul_(2); }, {"'layer1.bias' has no values"});
  };
  require_no_values();
  StateDict some;
  some.insert("layer0.weight", torch::ones({6, 6}));
  load_state_dict(model, some, {.strict = false});
  model.parameters()[1].data().fill_(2);
  require_no_values();
  materialize(model);
  const StateDict state = full_state_dict(model, {.cpu_offload = true});
  REQUIRE(state["layer0.weight"].equal(torch::ones({6, 6})));
  REQUIRE(state["layer0.bias"].equal(torch::full({6}, 2.0)));
  REQUIRE(state["layer1.weight"].equal(plain.layers[1]->weight));

  const DeferredInit guard;
  require_refusal([&] { model.layers[0]->weight.sum(); },
                  {"while an fsdp::DeferredInit guard lives"});
}

TEST_CASE("a model on the meta device can be loaded, but not materialized", "[deferred_init]") {
  nn::Linear model(3, 3);
  model->weight = torch::empty({3, 3}, torch::kMeta);
  nn::Module holder("Holder");
  holder.register_parameter("weight", model->weight);
  shard(holder);
  require_refusal([&] { materialize(holder); }, {"'weight'", "meta device"});
  StateDict state;
  state.insert("weight", torch::eye(3));
  load_state_dict(holder, state);
  REQUIRE(model->weight.cpu().equal(torch::eye(3)));
}

TEST_CASE("independent draws give the same weights on any number of ranks", "[deferred_init]") {
  const auto build = [](int seed) {
    torch::manual_seed(seed);
    return deferred_init([] { return std::make_shared<Elaborate>(); }, {.independent_draws = true});
  };
  const auto alone = build(1);
  materialize(alone);
  REQUIRE(std::abs((alone->wide->weight.std().item<double>() * std::sqrt(3 * 600)) - 0.5) < 0.01);
  const bool seeded_alike = GENERATE(true, false);
  for (const Mesh& mesh : all_meshes()) {
    const auto model = build(seeded_alike ? 1 : 1 + rank());
    shard_children(model, {.mesh = mesh});
    materialize(model);
    require_same(full_state_dict(model), plain_state(*alone));
  }
}

TEST_CASE("independent draws differ from layer to layer, and ranks share them", "[deferred_init]") {
  torch::manual_seed(1);
  Stack model = deferred_init([] { return Stack(2 * ranks(), 64); }, {.independent_draws = true});
  shard_children(model);
  const Stats cost = cost_of([&] { materialize(model); });
  REQUIRE((cost.all_to_all_bytes > 0) == (ranks() > 1));
  const StateDict state = full_state_dict(model);
  REQUIRE_FALSE(state["layer0.weight"].eq(state["layer1.weight"]).any().item<bool>());
}

}  // namespace
}  // namespace fsdp::test

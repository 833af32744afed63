#include <fmt/format.h>

#include <catch2/generators/catch_generators.hpp>
#include <sstream>

#include "compat/module.h"
#include "support/models.h"

namespace fsdp::test {
namespace {

// Two stacks that share a layer, and a head that is tied to the embedding.
struct Towers : nn::Module {
  Towers() {
    second->layers[1] = second->replace_module("layer1", first->layers[0]);
    head->weight = compat::parameter_table(*head)["weight"] = table->weight;
  }

  Tensor loss(int r, int step) {
    const Tensor x = second->forward(first->forward(table(token_batch(r, step, {4}, 9))));
    return head(norm(x)).sin().mean();
  }

  nn::Embedding table = register_module("table", nn::Embedding(9, 6));
  std::shared_ptr<Stack> first = register_module("first", std::make_shared<Stack>(2));
  std::shared_ptr<Stack> second = register_module("second", std::make_shared<Stack>(3));
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({6})));
  nn::Linear head = register_module("head", nn::Linear(6, 9));
};

// The first column of the printed table.
std::string units_of(const ShardedModule& module) {
  std::stringstream table;
  table << module;
  std::string names;
  for (std::string line; std::getline(table, line);) {
    names += line.substr(0, line.find(' ')) + " ";
  }
  return names.substr(5, names.size() - 12);
}

void require_untouched(const nn::Module& model) {
  model.apply([](const nn::Module& module) { REQUIRE_FALSE(annotations::is_managed(module)); });
  for (const Tensor& parameter : model.parameters()) {
    REQUIRE_FALSE(annotations::is_managed(parameter));
  }
}

TEST_CASE("each policy picks its units, and trains as one process", "[wrap]") {
  const auto [policy, units] = GENERATE(table<wrap::Policy, std::string>({
      {wrap::by_type<Stack>(), "first second (root)"},
      {wrap::by_type<nn::LayerNorm, nn::EmbeddingImpl>(), "table norm (root)"},
      {wrap::by_size(54), "table first second (root)"},
      {wrap::by_name("second.*"), "second.layer0 second.layer2 (root)"},
      {wrap::by_name("**r?"), "first.layer0 first.layer1 second.layer0 second.layer2 norm (root)"},
      {wrap::custom([](const wrap::Candidate& c) { return c.path == "head"; }), "head (root)"},
  }));
  INFO(policy.description);
  check_parity([&](Run& run) {
    Towers model;
    const ShardedModule root = run.shard(model, {.auto_wrap = policy});
    REQUIRE((!run.sharded() || units_of(root) == units));
    run.train(model, 3, [&](int r, int step) { return model.loss(r, step); });
  });
}

TEST_CASE("a custom policy sets options for each unit", "[wrap]") {
  check_parity([](Run& run) {
    Stack model;
    run.shard(model,
              {.auto_wrap = wrap::custom([](const wrap::Candidate& c, ShardOptions& options) {
                 options.reshard_after_forward = c.path != "layer0";
                 options.mesh.shard = c.path == "layer1" ? 1 : ranks();
                 return true;
               })});
    run.train(model, 2, model.losses());
    if (run.sharded()) {
      REQUIRE(model.layers[1]->parameters()[0].size(0) == 6);
      model.loss(rank(), 0);
      REQUIRE(sharded_module(model.layers[0]).is_unsharded());
      REQUIRE_FALSE(sharded_module(model.layers[1]).is_unsharded());
    }
  });
}

TEST_CASE("a list of modules is one unit", "[wrap]") {
  check_parity([](Run& run) {
    Stack model;
    if (run.sharded()) {
      const ShardedModule pair =
          fully_shard({model.layers[1], model.layers[3]}, {.world = world()});
      pair.unshard();
      REQUIRE(sharded_module(model.layers[3]).is_unsharded());
    }
    const ShardedModule root = run.shard(model);
    const Stats cost = cost_of([&] { run.train(model, 1, model.losses()); });
    REQUIRE(cost.reductions == (run.sharded() ? 2 : 0));
    REQUIRE((!run.sharded() || full_state_dict(model).contains("layer3.bias")));
  });
}

TEST_CASE("ignored modules and parameters stay as they are, also under a parent", "[wrap]") {
  torch::manual_seed(rank());
  nn::ModuleList outer(std::make_shared<Stack>());
  auto& model = outer->at<Stack>(0);
  model.to(world().device());
  const Tensor own_buffer = model.layers[0]->register_buffer("own", torch::full({1}, rank()));
  const Tensor before = model.layers[0]->weight.detach().clone();
  shard(model, {.auto_wrap = wrap::by_type<nn::Linear>(),
                .ignored_modules = {model.layers[0]},
                .ignored_params = {model.layers[1]->bias}});
  shard(outer);
  REQUIRE(own_buffer.item<int>() == rank());
  REQUIRE(torch::equal(model.parameters()[0], before));
  require_untouched(*model.layers[0]);
  REQUIRE_FALSE(annotations::is_managed(model.layers[1]->parameters()[1]));
  REQUIRE(annotations::is_managed(model.layers[1]->parameters()[0]));

  const Tensor own = torch::autograd::grad({model.loss(rank(), 0)}, {model.layers[1]->bias})[0];
  model.loss(rank(), 0).backward();
  REQUIRE(torch::equal(model.layers[1]->bias.grad(), own));
  REQUIRE(clip_grad_norm(outer, 1).item<double>() > 0);
  REQUIRE(full_state_dict(outer).size() == 9);
}

TEST_CASE("wrapping in the wrong order names the module and changes nothing", "[wrap]") {
  Towers model;
  const auto linear = wrap::by_type<nn::Linear>();
  SECTION("twice") {
    shard(model, {.auto_wrap = wrap::by_type<Stack>()});
    require_refusal([&] { shard(model.second); }, {"'second' (", "sharded already"});
    require_refusal([&] { FullyShardedDataParallel(model.first, {.world = world()}); },
                    {"'first' (", "sharded already"});
  }
  SECTION("a parent before its child") {
    shard(model);
    require_refusal([&] { shard(model.second->layers[2]); },
                    {"'second.layer2'", "before their parent"});
  }
  SECTION("a policy over a sharded child") {
    shard(model.second->layers[2]);
    require_refusal([&] { shard(model, {.auto_wrap = linear}); },
                    {"'second.layer2'", "sharded already"});
    require_untouched(*model.first);
  }
  SECTION("a policy that matches nothing") {
    require_refusal([&] { shard(model, {.auto_wrap = wrap::by_size(127)}); },
                    {"by_size(127) matches no module", "Towers"});
    require_untouched(model);
  }
  SECTION("bad options for the last unit") {
    const auto policy = wrap::custom([](const wrap::Candidate& c, ShardOptions& options) {
      options.reshard_after_forward = c.path == "head" ? 5 : 1;
      return true;
    });
    require_refusal([&] { shard(model, {.auto_wrap = policy}); }, {"'head'", "is 5; expected"});
    require_untouched(model);
  }
  SECTION("ranks with different policies") {
    const auto policy = wrap::by_name(rank() == 0 ? "first" : "second");
    require_disagreement([&] { shard(model, {.auto_wrap = policy}); },
                         {"a unit at 'first'", "a unit at 'second'"});
    if (ranks() > 1) {
      require_untouched(model);
    }
  }
}

TEST_CASE("the wrapper form", "[wrap]") {
  check_parity([](Run& run) {
    auto model = std::make_shared<Stack>();
    nn::Linear head(6, 2);
    if (!run.sharded()) {
      nn::ModuleList both(model, head);
      both->to(world().device());
      run.train(both, 3,
                [&](int r, int step) { return head(model->forward(model->input(r, step))).sum(); });
      return;
    }
    FullyShardedDataParallel body(model,
                                  {.auto_wrap = wrap::by_type<nn::Linear>(), .world = world()});
    FullyShardedDataParallel<nn::Linear> last(head, {.world = world()});
    const nn::ModuleList both(body, last);
    REQUIRE(units_of(body) == "layer0 layer1 layer2 layer3");
    REQUIRE(full_state_dict(last).keys() == std::vector<std::string>{"weight", "bias"});
    run.train(both, 3,
              [&](int r, int step) { return last(body.forward(body->input(r, step))).sum(); });
  });
}

TEST_CASE("the table of units", "[wrap]") {
  nn::Sequential model(nn::Linear(3, 5), nn::Linear(4, 4));
  std::ostringstream table;
  table << replicate(model, {.auto_wrap = wrap::by_name("0"), .world = world()});
  const std::string expected = fmt::format(
      "unit    type                       mesh  elements  bytes a rank  padding\n"
      "0       torch::nn::LinearImpl      {0:<4}        20            96       16\n"
      "(root)  torch::nn::SequentialImpl  {0:<4}        20            80        0\n"
      "total                                          40           176       16\n",
      fmt::format("{}x1", ranks()));
  REQUIRE(table.str() == expected);
}

TEST_CASE("annotations", "[wrap]") {
  Towers model;
  const Tensor replicated =
      model.register_module("list", nn::ParameterList())->register_parameter("0", torch::ones({2}));
  shard(model);
  REQUIRE(annotations::is_managed(*model.first->layers[1]));
  REQUIRE(annotations::uses_original_parameters(model));
  for (const Tensor& tensor : {model.norm->weight, model.norm->parameters()[0], replicated}) {
    REQUIRE(annotations::is_managed(tensor));
  }
  REQUIRE(model.buffers().empty());
}

}  // namespace
}  // namespace fsdp::test

// What can't give one process's result stops with a message, and the world stays usable.

#include <catch2/generators/catch_generators.hpp>

#include "compat/dispatch.h"
#include "support/models.h"

namespace fsdp::test {
namespace {

bool is_last() {
  return rank() > 0 && rank() == ranks() - 1;
}

TEST_CASE("ranks that built different models", "[refusals]") {
  const std::string last = "rank " + std::to_string(ranks() - 1) + " has ";
  SECTION("a shape") {
    const nn::Sequential model(nn::Linear(3, 3), nn::Linear(3, is_last() ? 5 : 4));
    require_disagreement([&] { shard(model); }, {"rank 0 has parameter '1.weight' of Float[4, 3]",
                                                 last + "parameter '1.weight' of Float[5, 3]"});
  }
  SECTION("a layer more") {
    Stack model(is_last() ? 3 : 2);
    require_disagreement([&] { shard(model); }, {last + "parameter 'layer2.weight'"});
    REQUIRE((ranks() == 1 || model.parameters()[0].is_same(model.layers[0]->weight)));
  }
  SECTION("a buffer") {
    Stack model;
    model.register_buffer("table", torch::zeros({is_last() ? 2 : 3}));
    require_disagreement([&] { shard(model); }, {last + "buffer 'table' of Float[2]"});
  }
  SECTION("an option") {
    Stack model;
    require_disagreement([&] { shard(model, {.reshard_after_forward = !is_last()}); },
                         {last + "a mesh of 1 x " + std::to_string(ranks()) +
                          " with reshard_after_forward = false"});
  }
}

TEST_CASE("ranks that make different collective calls", "[refusals]") {
  Stack model;
  shard_children(model);
  require_disagreement(
      [&] { is_last() ? void(full_state_dict(model)) : model.loss(rank(), 0).backward(); },
      {"rank 0 is finishing backward", "is calling full_state_dict"});
}

TEST_CASE("only one rank writes while the others compute", "[refusals]") {
  Stack model;
  shard_children(model);
  const Tensor loss = model.loss(rank(), 0);
  require_disagreement(
      [&] { is_last() ? void(model.parameters()[0].data().zero_()) : loss.backward(); },
      {"is writing to its shards"});
}

TEST_CASE("an optimizer that was built before fully_shard", "[refusals]") {
  Stack model;
  torch::optim::SGD optimizer = make_sgd(model);
  shard_children(model);
  require_refusal([&] { take_step(model, optimizer); },
                  {"'layer0.weight'", "build the optimizer after", "rebind_optimizer"});
}

TEST_CASE("a parameter that is given other memory", "[refusals]") {
  Stack model(1);
  shard_children(model);
  const Tensor other = torch::zeros({6, 6}, world().device());
  require_refusal([&] { model.layers[0]->weight.set_data(other); },
                  {"'layer0.weight'", "set_data"});
  require_refusal([&] { model.layers[0]->bias.set_(other); }, {"set_", "'layer0.bias'"});
  require_refusal([&] { model.to(at::kMeta); }, {"'layer0.weight'", "can't leave its device"});
  REQUIRE_NOTHROW(model.loss(rank(), 0).backward());

  {
    const compat::PlainScope unseen;
    model.layers[0]->weight.set_data(other);
  }
  require_refusal([&] { model.loss(rank(), 0); }, {"'layer0.weight'", "set_data"});
}

TEST_CASE("a second tensor over a parameter's memory", "[refusals]") {
  Stack model(2);
  model.to(world().device());
  SECTION("as another parameter") {
    model.layers[1]->weight.set_data(model.layers[0]->weight.detach());
    require_refusal([&] { shard(model); }, {"'layer0.weight'", "'layer1.weight'", "same memory"});
  }
  SECTION("as a view from before") {
    const Tensor view = model.layers[0]->weight.detach().t();
    shard(model);
    REQUIRE_THROWS_WITH(view.sum(),
                        ContainsSubstring("shared its memory with parameter 'layer0.weight'"));
  }
}

TEST_CASE("parameters and modules that can't be sharded", "[refusals]") {
  Stack model(1);
  model.to(world().device());
  model.loss(rank(), 0).backward();
  require_refusal([&] { shard(model); }, {"'layer0.weight'", "zero_grad"});
  require_refusal([&] { shard(nn::Linear(nullptr)); }, {"empty holder"});
  require_refusal([&] { full_state_dict(model); }, {"'layer0.weight' is in no unit"});
}

TEST_CASE("backward with create_graph", "[refusals]") {
  Stack model(1);
  shard_children(model);
  require_refusal([&] { model.loss(rank(), 0).backward({}, true, true); },
                  {"create_graph", "autograd::grad"});
}

}  // namespace
}  // namespace fsdp::test

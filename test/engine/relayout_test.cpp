// Models that change after `fully_shard`, and ranks that are done with theirs.

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "param/rows.h"
#include "support/models.h"

namespace fsdp::test {
namespace {

std::vector<ShardOptions> kinds_of_unit() {
  std::vector<ShardOptions> kinds{{.offload_policy = CPUOffloadPolicy()},
                                  {.reshard_after_forward = ranks() == 4 ? 2 : 1}};
  for (const Mesh& mesh : all_meshes()) {
    kinds.push_back({.mesh = mesh});
  }
  return kinds;
}

TEST_CASE("a table grows, and the other parameters keep their optimizer state", "[relayout]") {
  const ShardOptions options = GENERATE(from_range(kinds_of_unit()));
  const bool fused = GENERATE(false, true);
  check_parity([&](Run& run) {
    Stack model(3);
    nn::Embedding table = model.register_module("table", nn::Embedding(5, 6));
    run.shard(model, options);
    const std::vector<Tensor> p = model.parameters();
    torch::optim::AdamW stock(p, 0.05);
    fsdp::optim::AdamW ours(p, 0.05);
    torch::optim::AdamW& optimizer = fused && run.sharded() ? ours : stock;
    const auto loss = [&](int r, int step) {
      return model.forward(table(token_batch(r, step, {4}, table->weight.size(0)))).square().sum();
    };
    run.train(model, optimizer, 2, loss);

    const Tensor old = p.back().detach();
    const Tensor own = rank() == 0 ? p[2].grad() * 2 : Tensor();  // Only one rank has it.
    p.back().set_data(torch::cat({old.to(device()), batch(0, 9, {18, 6})}));
    p.back().mutable_grad().reset();
    optimizer.state().erase(p.back().unsafeGetTensorImpl());
    run.observe("the old table", old.flip(0));
    run.observe(model);
    const auto& state = dynamic_cast<torch::optim::AdamWParamState&>(
        *optimizer.state().at(p[2].unsafeGetTensorImpl()));
    REQUIRE((!run.sharded() || detail::lie_alike(state.exp_avg(), p[2])));
    run.train(model, optimizer, 2, loss);
  });
}

TEST_CASE("the model goes to another dtype", "[relayout]") {
  const ShardOptions options = GENERATE(from_range(kinds_of_unit()));
  check_parity([&](Run& run) {
    Stack model(3);
    model.to(at::kFloat);
    run.shard(model.layers[0], options);
    run.shard(model, options);
    model.to(at::kDouble);
    run.train(model, 2, model.losses());
  });
}

TEST_CASE("under a param_dtype, the exact values go to another dtype", "[relayout]") {
  Stack model(2);
  shard(model, {.mp_policy = {.param_dtype = at::kBFloat16}});
  const Tensor before = full_tensor(model.parameters()[2]);
  model.to(at::kDouble);
  REQUIRE(full_state_dict(model)["layer1.weight"].cpu().equal(before.cpu().to(at::kDouble)));
  REQUIRE(model.layers[1]->weight.dtype() == at::kBFloat16);
  model.loss(rank(), 0).backward();
  REQUIRE(model.parameters()[2].grad().dtype() == at::kDouble);

  Stack uncast(1);
  shard(uncast, {.mp_policy = {.param_dtype = at::kFloat}});
  require_refusal([&] { uncast.to(at::kDouble); }, {"'layer0.weight'", "param_dtype"});
}

TEST_CASE("a head is replaced, and fully_shard takes it in a second call", "[relayout]") {
  check_parity([](Run& run) {
    Stack model(3);
    run.shard(model.layers[0]);
    run.shard(model);
    std::vector<Tensor> body = model.parameters();
    body.resize(4);
    torch::optim::AdamW optimizer(body, 0.05);
    run.train(model, optimizer, 2, model.losses());

    model.layers[2] = model.replace_module("layer2", nn::Linear(6, 3));
    const std::string table = c10::str(run.shard(model));
    if (run.sharded()) {  // The first call's unit has lost the old head's 42 elements.
      REQUIRE_THAT(table, Catch::Matchers::Matches(R"([^]*\ntotal +105 [^]*)"));
      require_refusal([&] { shard(model); }, {"sharded already"});
    }
    optimizer.add_param_group(model.layers[2]->parameters());
    run.train(model, optimizer, 2, model.losses());
  });
}

TEST_CASE("a head that is replaced and not sharded is an error at the step", "[relayout]") {
  Stack model(2);
  shard(model);
  model.layers[1] = model.replace_module("layer1", nn::Linear(6, 3));
  model.layers[1]->to(device());
  torch::optim::SGD optimizer = make_sgd(model);
  require_disagreement([&] { take_step(model, optimizer); }, {"is in no unit", "again whenever"});
}

TEST_CASE("one rank goes on with a model that the others have destroyed", "[relayout]") {
  const ShardOptions options = GENERATE(from_range(kinds_of_unit()));
  check_parity([&](Run& run) {
    auto model = std::make_shared<Stack>();
    run.shard_children(model, options);
    run.train(model, 2, model->losses());
    const torch::NoGradGuard no_grad;
    model->loss(rank(), 0);
    for (int token = 0; token < 4 && rank() == 0; ++token) {
      run.observe("a sample", model->forward(model->input(0, token)));
    }
    model.reset();
    collectives::barrier(world());
  });
}

}  // namespace
}  // namespace fsdp::test

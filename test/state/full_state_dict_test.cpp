#include "support/models.h"

namespace fsdp::test {
namespace {

TEST_CASE("full_state_dict has the plain model's names and values", "[state]") {
  check_parity([](Run& run) {
    Stack model;
    const Tensor scale = model.register_parameter("scale", torch::tensor(2.0));
    model.register_parameter("tied", model.layers[1]->weight);
    model.register_parameter("replicated", torch::randn({3}));
    run.shard_children(model);
    run.train(model, 2, [&](int r, int step) { return model.loss(r, step) * scale; });
    const StateDict state = run.sharded() ? full_state_dict(model) : model.named_parameters();
    for (const auto& item : state) {
      run.observe(item.key(), item.value());
    }
    REQUIRE(state["tied"].is_same(state["layer1.weight"]));
  });
}

TEST_CASE("full_state_dict holds copies, and rank 0's buffers", "[state]") {
  nn::Sequential model(nn::Linear(3, 4), nn::BatchNorm1d(4));
  shard_children(model);
  model->forward(batch(rank(), 0, {5, 3}));
  const Tensor own_mean = model->named_buffers()["1.running_mean"].clone();

  const StateDict state = full_state_dict(model);
  REQUIRE(state.keys() == std::vector<std::string>{"0.weight", "0.bias", "1.weight", "1.bias",
                                                   "1.running_mean", "1.running_var",
                                                   "1.num_batches_tracked"});
  REQUIRE(torch::equal(state["1.running_mean"], own_mean) == (rank() == 0));
  REQUIRE(torch::equal(model->named_buffers()["1.running_mean"], own_mean));

  nn::init::zeros_(model->named_parameters()["1.weight"]);
  REQUIRE(state["1.weight"].sum().item<double>() == 4);
  REQUIRE(full_state_dict(model[1])["weight"].sum().item<double>() == 0);
}

}  // namespace
}  // namespace fsdp::test

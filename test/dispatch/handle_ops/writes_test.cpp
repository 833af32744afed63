// Writes to the weights between two forwards, and what programs do with `parameters()`.

#include <catch2/generators/catch_generators.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

// Two layers stay resident after a forward, so the second one would use the stale copies.
void check_write(const std::function<void(Run&, Stack&)>& write) {
  const bool held = GENERATE(true, false);
  check_parity([&](Run& run) {
    Stack model(2);
    const ShardedModule first = run.shard(model.layers[0]);
    run.shard_children(model);
    for (int round = 0; round < 3; ++round) {
      if (held) {
        first.unshard();
      }
      run.each([&](int r) { return model.loss(r, round); });
      write(run, model);
      run.each([&](int r) { return model.loss(r, round); });
      run.observe(model);
    }
    run.train(model, 2, model.losses());
  });
}

TEST_CASE("a write through data()", "[writes]") {
  check_write([](Run&, Stack& model) {
    for (const Tensor& parameter : model.parameters()) {
      parameter.data().mul_(0.5);
    }
    model.layers[1]->bias.data().add_(1);
  });
}

TEST_CASE("a write through a local tensor, by an operator or through its pointer", "[writes]") {
  check_write([](Run&, Stack& model) {
    for (const Tensor& parameter : model.parameters()) {
      local_tensor(parameter.detach()).mul_(0.5);
    }
  });
  check_write([](Run&, Stack& model) {
    const Tensor rows = local_tensor(model.parameters()[0].detach());
    at::from_blob(rows.data_ptr(), rows.sizes(), nullptr, rows.options(), rows.device()).add_(1);
  });
}

TEST_CASE("weights are swapped with set_data, and the old ones stay as they were", "[writes]") {
  check_write([](Run& run, Stack& model) {
    const Tensor weight = model.parameters()[0];
    const Tensor backup = weight.data();
    weight.set_data(backup * 0.5);
    run.each([&](int r) { return model.loss(r, 7); });
    weight.set_data(backup);
    model.parameters()[1].set_data(batch(0, 0, {6}));
  });
}

TEST_CASE("vector_to_parameters", "[writes]") {
  check_write([](Run&, Stack& model) {
    const torch::NoGradGuard no_grad;
    const Tensor vector = nn::utils::parameters_to_vector(model.parameters());
    nn::utils::vector_to_parameters(vector.flip(0), model.parameters());
  });
}

TEST_CASE("an average with another sharded model", "[writes]") {
  check_write([](Run& run, Stack& model) {
    Stack other(2);
    run.shard_children(other);
    const torch::NoGradGuard no_grad;
    torch::_foreach_lerp_(model.parameters(), other.parameters(), 0.25);
    model.parameters()[0].copy_(other.parameters()[0]);
  });
}

TEST_CASE("nn::init and a load, through member tensors", "[writes]") {
  check_write([](Run&, Stack& model) {
    nn::init::xavier_uniform_(model.layers[0]->weight);
    nn::init::orthogonal_(model.layers[1]->weight);
    nn::init::constant_(model.parameters()[1], 0.25);
    const torch::NoGradGuard no_grad;
    model.layers[1]->bias.copy_(torch::randn({6}));
    model.layers[0]->weight.t()[2].fill_(-0.0);
  });
}

TEST_CASE("a random fill with each rank's own seed takes rank 0's values", "[writes]") {
  check_write([](Run& run, Stack& model) {
    torch::manual_seed(run.sharded() ? rank() + 7 : 7);
    model.layers[0]->reset_parameters();
    nn::init::zeros_(model.layers[0]->weight);
    model.layers[0]->reset_parameters();
  });
}

TEST_CASE("so does one of an entry of a ParameterList", "[writes]") {
  check_parity([](Run& run) {
    nn::ParameterList list(torch::ones({3, 2}));
    run.shard(list);
    torch::manual_seed(run.sharded() ? rank() + 7 : 7);
    nn::init::normal_(list[0]);
    list[0].data()[1].uniform_();
    run.observe(list);
  });
}

TEST_CASE("max_norm renormalizes rows that another rank owns", "[writes]") {
  check_parity([](Run& run) {
    nn::Embedding table(nn::EmbeddingOptions(24, 6).max_norm(1.0));
    Stack rest(3);
    run.shard(table);
    run.shard_children(rest);
    run.train(table, 3, [&](int r, int step) {
      // No row is in two batches: one process would renormalize it twice, with a tiny effect.
      const Tensor tokens = (token_batch(r, step, {2}, 24 / ranks()) * ranks()) + r;
      return rest.forward(table(tokens)).sum();
    });
  });
}

TEST_CASE("a penalty over parameters() is one on the whole parameters", "[writes]") {
  check_parity([](Run& run) {
    Stack model;
    run.shard_children(model);
    run.train(model, 3, [&](int r, int step) {
      Tensor loss =
          model.loss(r, step) + torch::stack(model.layers[0]->parameters()[1].unbind()).norm();
      for (const Tensor& parameter : model.parameters()) {
        loss = loss + (0.1 * parameter.square().sum());
      }
      return loss;
    });
  });
}

TEST_CASE("to() the device that the model is on changes nothing", "[writes]") {
  check_write([](Run&, Stack& model) { model.to(world().device()); });
}

struct Lstm : nn::LSTMImpl {
  static std::vector<Tensor> weights_of(const nn::LSTMImpl& lstm) {
    return lstm.*&Lstm::flat_weights_;
  }
};

TEST_CASE("an LSTM after to(), which rereads its parameters, and after cuDNN's repacking",
          "[writes]") {
  check_parity([](Run& run) {
    nn::LSTM lstm(3, 4);
    run.shard(lstm);
    lstm->flatten_parameters();
    for (const Tensor& weight : Lstm::weights_of(*lstm)) {  // On CUDA, that ends it at once.
      REQUIRE((!run.sharded() || !torch::cudnn_is_acceptable(weight)));
    }
    lstm->to(world().device());
    const auto loss = [&](int r, int step) {
      return std::get<0>(lstm(batch(r, step, {2, 2, 3}))).sum();
    };
    run.train(lstm, 2, loss);
    const torch::NoGradGuard no_grad;
    run.each([&](int r) { return loss(r, 0); });
  });
}

}  // namespace
}  // namespace fsdp::test

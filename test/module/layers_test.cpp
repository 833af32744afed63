// Stock LibTorch layers under stock optimizers.

#include <catch2/generators/catch_generators.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

// `build` registers layers in the root and returns the output for a rank and a step.
using Forward = std::function<Tensor(int rank, int step)>;

void check_layers(const std::function<Forward(nn::Module&)>& build) {
  const auto* const variant = GENERATE("SGD", "AdamW", "SGD in single precision", "one kept unit");
  const std::string name = variant;
  INFO(name);
  check_parity(
      [&](Run& run) {
        nn::Module root;
        const Forward forward = build(root);
        if (name == "one kept unit") {
          run.shard(root, {.reshard_after_forward = false});
        } else {
          run.shard_children(root);
        }
        const auto loss = [&](int r, int step) { return (forward(r, step) - 0.5).sin().mean(); };
        if (name == "AdamW") {
          torch::optim::AdamW optimizer(root.parameters(), 1e-2);
          run.train(root, optimizer, 4, loss);
        } else {
          run.train(root, 4, loss);
        }
      },
      name.ends_with("precision") ? kSinglePrecision : Precision());
}

TEST_CASE("a transformer", "[layers]") {
  check_layers([](nn::Module& root) {
    const auto encoder = root.register_module(
        "encoder",
        nn::TransformerEncoder(nn::TransformerEncoderOptions(
            nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(12).dropout(0), 2)));
    const auto decoder = root.register_module(
        "decoder", nn::TransformerDecoderLayer(
                       nn::TransformerDecoderLayerOptions(8, 2).dim_feedforward(10).dropout(0)));
    return [=](int r, int step) {
      return decoder->forward(batch(r, step, {4, 2, 8}),
                              encoder->forward(batch(r, step, {5, 2, 8})));
    };
  });
}

TEST_CASE("attention with its own key and value projections", "[layers]") {
  check_layers([](nn::Module& root) {
    const auto attention = root.register_module(
        "attention", nn::MultiheadAttention(
                         nn::MultiheadAttentionOptions(6, 3).kdim(5).vdim(5).add_bias_kv(true)));
    return [=](int r, int step) {
      return std::get<0>(attention->forward(batch(r, step, {4, 2, 6}), batch(r, step, {3, 2, 5}),
                                            batch(r, step, {3, 2, 5})));
    };
  });
}

TEST_CASE("recurrent layers", "[layers]") {
  check_layers([](nn::Module& root) {
    const auto lstm = root.register_module(
        "lstm", nn::LSTM(nn::LSTMOptions(5, 7).num_layers(2).bidirectional(true)));
    const auto gru = root.register_module("gru", nn::GRU(14, 3));
    const auto cell = root.register_module("cell", nn::RNNCell(3, 4));
    return [=](int r, int step) {
      const Tensor x =
          std::get<0>(gru->forward(std::get<0>(lstm->forward(batch(r, step, {4, 2, 5})))));
      return cell->forward(x[1], cell->forward(x[3]));
    };
  });
}

TEST_CASE("convolutions", "[layers]") {
  check_layers([](nn::Module& root) {
    const auto conv =
        root.register_module("conv", nn::Conv2d(nn::Conv2dOptions(3, 6, 3).padding(1)));
    const auto grouped = root.register_module(
        "grouped", nn::Conv2d(nn::Conv2dOptions(6, 6, 3).groups(3).bias(false)));
    const auto up = root.register_module("up", nn::ConvTranspose2d(6, 2, 2));
    const auto slope = root.register_module("slope", nn::PReLU());
    return [=](int r, int step) {
      return up->forward(
          grouped->forward(slope->forward(conv->forward(batch(r, step, {2, 3, 6, 6})))));
    };
  });
}

TEST_CASE("norms", "[layers]") {
  check_layers([](nn::Module& root) {
    const auto layer = root.register_module("layer", nn::LayerNorm(nn::LayerNormOptions({6, 5})));
    const auto group = root.register_module("group", nn::GroupNorm(2, 6));
    const auto across = root.register_module("batch", nn::BatchNorm1d(6));
    const auto instance = root.register_module(
        "instance", nn::InstanceNorm1d(nn::InstanceNorm1dOptions(6).affine(true)));
    return [=](int r, int step) {
      const Tensor x = group->forward(layer->forward(batch(r, step, {4, 6, 5})).tanh()).tanh();
      return instance->forward(across->forward(x).tanh());
    };
  });
}

TEST_CASE("embeddings", "[layers]") {
  check_layers([](nn::Module& root) {
    const auto table =
        root.register_module("table", nn::Embedding(nn::EmbeddingOptions(11, 5).padding_idx(2)));
    const auto bag = root.register_module("bag", nn::EmbeddingBag(11, 5));
    const auto both = root.register_module("both", nn::Bilinear(5, 5, 3));
    return [=](int r, int step) {
      const Tensor tokens = token_batch(r, step, {3, 4}, 11);
      return both->forward(table->forward(tokens).sum(1), bag->forward(tokens));
    };
  });
}

TEST_CASE("a sparse gradient trains like a dense one", "[layers]") {
  check_parity([](Run& run) {
    nn::Embedding table(nn::EmbeddingOptions(9, 4).sparse(true));
    run.shard(table);
    torch::optim::SGD optimizer(table->parameters(), 0.1);
    run.train(table, optimizer, 3,
              [&](int r, int step) { return table(token_batch(r, step, {5}, 9)).square().sum(); });
  });
}

TEST_CASE("the other element-wise optimizers", "[layers]") {
  namespace optim = torch::optim;
  check_parity([](Run& run) {
    Stack model;
    run.shard_children(model);
    optim::Adam adam(model.layers[0]->parameters(), optim::AdamOptions(0.01).amsgrad(true));
    optim::Adagrad adagrad(model.layers[1]->parameters(),
                           optim::AdagradOptions(0.01).weight_decay(0.1));
    optim::RMSprop rmsprop(model.layers[2]->parameters(),
                           optim::RMSpropOptions(0.01).centered(true).momentum(0.5));
    optim::SGD nesterov(model.layers[3]->parameters(),
                        optim::SGDOptions(0.01).momentum(0.5).nesterov(true));
    for (optim::Optimizer* const optimizer :
         std::vector<optim::Optimizer*>{&adam, &adagrad, &rmsprop, &nesterov}) {
      run.train(model, *optimizer, 2, model.losses());
    }
  });
}

}  // namespace
}  // namespace fsdp::test

#include <catch2/generators/catch_generators.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

MixedPrecisionPolicy bf16() {
  return {.param_dtype = torch::kBFloat16, .reduce_dtype = torch::kFloat};
}

bool is_near(const Tensor& found, const Tensor& expected, double tolerance) {
  return found.dtype() == expected.dtype() && (found - expected).abs().max().item<double>() <=
                                                  tolerance * expected.abs().max().item<double>();
}

// What one process gets from a bf16 copy of the weights, with every sum in fp32.
std::vector<Tensor> gradients_in_bf16(const StateDict& weights,
                                      const std::vector<std::vector<int>>& paths) {
  Stack copy(3, 16);
  load_state_dict(copy, weights);
  copy.to(world().device(), torch::kBFloat16);
  std::vector<Tensor> sums;
  for (const Tensor& parameter : copy.parameters()) {
    sums.push_back(torch::zeros_like(parameter, torch::kFloat));
  }
  for (int part = 0; part < std::ssize(paths); ++part) {
    for (int other = 0; other < ranks(); ++other) {
      copy.zero_grad();
      copy.through(paths[part], copy.input(other, part).to(torch::kBFloat16))
          .to(torch::kFloat)
          .sum()
          .backward();
      for (std::size_t i = 0; i < sums.size(); ++i) {
        if (const Tensor gradient = copy.parameters()[i].grad(); gradient.defined()) {
          sums[i] += gradient.to(torch::kFloat) / ranks();
        }
      }
    }
  }
  return sums;
}

TEST_CASE("bf16 compute sums microbatches in fp32, also for a weight that only the last uses",
          "[precision]") {
  const bool puts_off = GENERATE(false, true);
  const std::vector<std::vector<int>> paths{{0, 1}, {0, 1}, {0, 1, 2}};
  for (const Mesh& mesh : all_meshes()) {
    Stack model(3, 16);
    const ShardedModule root =
        shard(model, {.auto_wrap = wrap::by_type<nn::Linear>(), .mesh = mesh, .mp_policy = bf16()});
    torch::optim::SGD optimizer = make_sgd(model);
    for (int step = 0; step < 2; ++step) {
      optimizer.zero_grad();
      for (int part = 0; part < 3; ++part) {
        root.set_requires_gradient_sync(!puts_off || part > 0);
        root.set_requires_all_reduce(!puts_off || part > 1);
        model.through(paths[part], model.input(rank(), part).to(torch::kBFloat16))
            .to(torch::kFloat)
            .sum()
            .backward();
      }
      const std::vector<Tensor> expected = gradients_in_bf16(full_state_dict(model), paths);
      for (std::size_t i = 0; i < expected.size(); ++i) {
        REQUIRE(is_near(full_tensor(model.parameters()[i].grad()), expected[i], 1e-6));
      }
      optimizer.step();
    }
  }
}

TEST_CASE("a policy halves what is sent, and needs no further buffers", "[precision]") {
  std::vector<Stats> costs;

  for (const auto& policy : {MixedPrecisionPolicy{.reduce_dtype = torch::kBFloat16},
                             bf16(),
                             {.param_dtype = torch::kBFloat16}}) {
    Stack model(4, 10);
    shard_children(model, {.mp_policy = policy});
    torch::optim::SGD optimizer = make_sgd(model);
    for (int step = 0; step < 3; ++step) {
      take_step(model, optimizer);
    }
    costs.push_back(cost_of([&] { take_step(model, optimizer); }));

    REQUIRE(model.parameters()[0].grad().dtype() == torch::kFloat);
    require_steady_buffers(costs.back(), model);
    REQUIRE(costs.back().gathers == costs.front().gathers);
  }
  REQUIRE(costs[1].all_gather_bytes * 2 == costs[0].all_gather_bytes);
  REQUIRE(costs[2].reduce_scatter_bytes == costs[0].reduce_scatter_bytes);
  REQUIRE(costs[2].reduce_scatter_bytes * 2 == costs[1].reduce_scatter_bytes);
}

// Whatever meets a weight here is fp32, as are the mask and the target.
struct Unaware : nn::Module {
  Tensor forward(const Tensor& images, const Tensor& tokens) {
    const Tensor seen = norm(convolution(images)).relu().flatten(2).transpose(1, 2);
    const Tensor read = torch::matmul(embedding(tokens), mixing.tanh()) * extras[0];
    const Tensor both = std::get<0>(lstm(torch::cat({seen, read}, 1))).transpose(0, 1);
    return head(encoder(both, torch::zeros({both.size(0), both.size(0)}, images.device())))
        .sigmoid();
  }

  Tensor loss(int rank, int step) {
    const Tensor odds =
        forward(batch(rank, step, {4, 2, 4, 4}), token_batch(rank, step, {4, 3}, 9));
    return torch::binary_cross_entropy(odds, torch::ones(odds.sizes(), odds.device()));
  }

  nn::Conv2d convolution = register_module("convolution", nn::Conv2d(2, 8, 3));
  nn::BatchNorm2d norm = register_module("norm", nn::BatchNorm2d(8));
  nn::Embedding embedding = register_module("embedding", nn::Embedding(9, 8));
  Tensor mixing = register_parameter("mixing", torch::eye(8));
  nn::ParameterList extras =
      register_module("extras", nn::ParameterList(torch::ones({8}, torch::requires_grad())));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(8, 8).batch_first(true)));
  nn::TransformerEncoderLayer encoder = register_module(
      "encoder", nn::TransformerEncoderLayer(
                     nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(8).dropout(0)));
  nn::Linear head = register_module("head", nn::Linear(8, 1));
};

TEST_CASE("an unmodified model with float inputs trains in bf16, and its statistics stay fp32",
          "[precision]") {
  const bool synchronized = GENERATE(false, true);
  std::vector<Tensor> losses;
  for (const auto& policy : {MixedPrecisionPolicy(), bf16()}) {
    torch::manual_seed(0);
    Unaware model;
    shard_children(model, {.mp_policy = policy, .sync_batch_norm = synchronized});
    torch::optim::SGD optimizer = make_sgd(model);
    std::vector<Tensor> own;
    for (int step = 0; step < 4; ++step) {
      optimizer.zero_grad();
      own.emplace_back(model.loss(rank(), step)).backward();
      optimizer.step();
    }
    losses.push_back(torch::stack(own).detach());
    REQUIRE(model.head->weight.dtype() == policy.param_dtype.value_or(torch::kFloat));
    REQUIRE(model.norm->running_var.dtype() == torch::kFloat);
    REQUIRE(model.norm->num_batches_tracked.item<std::int64_t>() == 4);
  }
  REQUIRE(losses[1][3].item<double>() < 0.8 * losses[1][0].item<double>());
  REQUIRE(is_near(losses[1], losses[0], 0.02));
  REQUIRE_FALSE(losses[1].equal(losses[0]));
}

struct Rotating : nn::Module {
  std::tuple<Tensor, Tensor> forward(const std::vector<Tensor>& x, const Tensor& table,
                                     const Tensor& steps) {
    seen = {x[0], table, steps};
    seen.push_back(norm(linear(x[0])));
    return {seen.back() + offsets, steps};
  }

  std::vector<Tensor> seen;
  nn::Linear linear = register_module("linear", nn::Linear(6, 6));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(6));
  Tensor offsets = register_parameter("offsets", torch::arange(6), /*requires_grad=*/false);
};

TEST_CASE("call casts at the boundary, but not integers or what is exempt", "[precision]") {
  MixedPrecisionPolicy policy = bf16();
  policy.output_dtype = torch::kDouble;
  policy.exempt_inputs = {1};
  policy.cast_forward_inputs = GENERATE(true, false);
  Rotating model;
  shard(model, {.mp_policy = policy});
  const Tensor table = batch(rank(), 1, {5});
  const auto [result, steps] =
      call(model, std::vector{batch(rank(), 0, {4, 6})}, table, torch::arange(3));
  result.square().sum().backward();
  const at::ScalarType inside = policy.cast_forward_inputs ? torch::kBFloat16 : torch::kFloat;
  REQUIRE(model.seen[0].dtype() == inside);
  REQUIRE(model.seen[1].is_same(table));
  REQUIRE(model.seen[3].dtype() == inside);
  REQUIRE(result.dtype() == torch::kDouble);
  REQUIRE(steps.dtype() == torch::kLong);
  REQUIRE((model.offsets * model.norm->weight).dtype() == torch::kFloat);
  model.offsets.add_(1);
  REQUIRE(model.offsets.cpu().equal(torch::arange(1, 7)));
  REQUIRE(model.norm->running_mean.dtype() == torch::kFloat);
  REQUIRE(model.norm->running_mean.abs().sum().item<double>() > 0);
}

TEST_CASE("whatever reads or writes whole parameters gets the exact values, not the rounded",
          "[precision]") {
  const bool offloads = GENERATE(false, true);
  check_parity(
      [&](Run& run) {
        Stack model(2);
        run.shard_children(
            model, {.mp_policy = bf16(),
                    .offload_policy = offloads ? std::optional(CPUOffloadPolicy()) : std::nullopt});
        const Tensor weight = model.parameters()[0];
        const Tensor input = batch(0, 0, {6, 6});
        run.observe("a copy", weight.clone());
        model.layers[0]->bias.data().add_(input[1].clone().requires_grad_(), 1e-4);
        const torch::NoGradGuard no_grad;
        run.observe("a norm", weight.norm());
        nn::init::orthogonal_(weight);
        nn::init::normal_(model.layers[1]->weight);
        model.layers[1]->weight.t()[2].add_(1e-4);
        model.layers[1]->bias.data().copy_(input[0]);
        const Tensor member = model.layers[1]->weight;
        member.copy_((0.999 * member).clamp(-1, 1) +
                     1e-4 * model.layers[0]->weight.to(torch::kFloat));
        member.copy_(member - 1e-5 * input);
        run.observe(model);
        {
          const auto scope = run.sharded() ? std::make_unique<FullParameters>(model) : nullptr;
          model.layers[0]->weight.add_(input, 1e-4);
          run.observe("in the scope", model.layers[0](input));
        }
        run.observe(model);
        run.observe("what the model sees next",
                    torch::cat({model.layers[0]->weight}).to(torch::kBFloat16).to(torch::kFloat));
      },
      {.dtype = torch::kFloat, .tolerance = 1e-6});
}

TEST_CASE("what a model computes from its weights alone has the dtype of its inputs",
          "[precision]") {
  Stack model(1);
  model.layers[0]->weight.data().add_(torch::eye(6));
  shard(model, {.mp_policy = bf16()});
  const Tensor& w = model.layers[0]->weight;
  for (const Tensor& made :
       {w.t().contiguous(), w.t().reshape({-1}).view({6, 6}), w + 0.1 * w * torch::randn_like(w),
        w * torch::ones_like(w).tril(), w + torch::eye(6, w.options()), w.inverse(),
        w.exp() + w.new_ones({6})}) {
    model.input(rank(), 0).matmul(made).sum().backward();
  }
  REQUIRE(full_tensor(model.parameters()[0].grad()).isfinite().all().item<bool>());
}

TEST_CASE("a penalty over parameters() is exact, and its gradient reaches the shards",
          "[precision]") {
  Stack model(2);
  shard_children(model, {.mp_policy = bf16()});
  const Tensor shard = model.parameters()[0];
  const Tensor whole = full_tensor(shard);
  const Tensor penalty = shard.square().sum();
  REQUIRE(is_near(penalty, whole.square().sum(), 1e-6));
  penalty.backward();
  REQUIRE(
      is_near(full_tensor(shard.grad()), (2 * whole).to(torch::kBFloat16).to(torch::kFloat), 1e-6));
  REQUIRE(full_tensor(model.layers[0]->weight).equal(whole));
}

TEST_CASE("a model under a policy frees all that it held", "[precision]") {
  const auto settled_bytes = [] {
    collectives::barrier(world());
    return world().stats().live_bytes;
  };
  const std::int64_t before = settled_bytes();
  {
    Stack model;
    shard_children(model, {.mp_policy = bf16(), .offload_policy = CPUOffloadPolicy()});
    (model.loss(rank(), 0) + model.parameters()[0].norm()).backward();
  }
  REQUIRE(settled_bytes() <= before);
}

TEST_CASE("unsound policies are refused, and so are those that differ between ranks",
          "[precision]") {
  Stack model;
  require_refusal([&] { shard(model, {.mp_policy = {.param_dtype = torch::kInt}}); },
                  {"param_dtype", "is Int"});
  require_refusal([&] { shard(model, {.mp_policy = {.exempt_inputs = {-1}}}); }, {"exempt_inputs"});
  require_disagreement(
      [&] { shard(model, {.mp_policy = rank() == 0 ? bf16() : MixedPrecisionPolicy()}); },
      {"param_dtype BFloat16", "param_dtype none"});
}

}  // namespace
}  // namespace fsdp::test

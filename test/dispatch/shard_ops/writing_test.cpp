// Programs that write to `parameters()` and to their gradients as to whole tensors.

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

// No parameter has equally many rows on all of 2, 3 or 4 ranks, and some ranks have none of one.
nn::Sequential uneven_model() {
  nn::Sequential model(nn::Conv2d(2, 5, 3), nn::Linear(4, 7), nn::Linear(7, 1));
  return model;
}

void seed_apart(const Run& run) {
  torch::manual_seed(run.sharded() ? rank() + 7 : 7);
}

TEST_CASE("apply(init) through named_parameters(), with ranks seeded apart", "[writing]") {
  const Mesh mesh = GENERATE(from_range(all_meshes()));
  const std::vector<std::function<void(const Tensor&)>> fills{
      [](const Tensor& p) { nn::init::normal_(p, 0, 0.02); },
      [](const Tensor& p) { p.data().uniform_(-0.3, 0.3); },
      [](const Tensor& p) { p.data().zero_().bernoulli_(0.5); },
      [](const Tensor& p) { nn::init::xavier_normal_(p); },
      [](const Tensor& p) { nn::init::xavier_uniform_(p.data(), 2); },
      [](const Tensor& p) { nn::init::kaiming_normal_(p, 0, torch::kFanOut); },
      [](const Tensor& p) { nn::init::kaiming_uniform_(p); },
      [](const Tensor& p) { nn::init::orthogonal_(p); },
      [](const Tensor& p) { p.dim() == 2 ? nn::init::eye_(p) : nn::init::dirac_(p); },
      [](const Tensor& p) { p.data().add_(torch::randn_like(p), 0.1); },
      [](const Tensor& p) { p.data()[0].fill_(3); }};
  check_parity([&](Run& run) {
    nn::Sequential model = uneven_model();
    run.shard(model, {.mesh = mesh});
    for (const auto& fill : fills) {
      seed_apart(run);
      model->apply([&](const nn::Module& module) {
        if (const auto table = module.named_parameters(false); table.contains("weight")) {
          fill(table["weight"]);
        }
      });
      run.observe(model);
    }
  });
}

TEST_CASE("a fill with a constant where the rows are cut evenly, or not at all", "[writing]") {
  check_parity([](Run& run) {
    nn::Linear layer(nn::LinearOptions(4, 12).bias(false));
    nn::ParameterList list(torch::ones({3, 3}));
    run.shard(layer);
    run.shard(list);
    seed_apart(run);
    nn::init::normal_(layer->parameters()[0], 1, 0.02);
    nn::init::orthogonal_(list[0]);
    run.observe(layer);
    run.observe(list);
  });
}

TEST_CASE("a whole tensor that is assigned to .grad", "[writing]") {
  check_parity([](Run& run) {
    Stack model(1);
    run.shard(model);
    run.mean([&](int r) { return model.loss(r, 0); }).backward();
    for (const Tensor& p : model.parameters()) {
      p.mutable_grad() = p.grad() + torch::randn_like(p.grad());
    }
    run.clip(model, 0.1);
    run.observe(model);
    model.parameters()[0].mutable_grad() = batch(0, 1, {6, 6});
    run.mean([&](int r) { return model.loss(r, 1); }).backward();
    run.observe(model);
  });
}

TEST_CASE("arguments that are computed from a shard's shape", "[writing]") {
  const std::int64_t rows = GENERATE(12, 13);  // 2, 3 and 4 ranks get equal parts of the first.
  check_parity([&](Run& run) {
    nn::Linear layer(nn::LinearOptions(4, rows).bias(false));
    run.shard(layer);
    const Tensor p = layer->parameters()[0].data();
    for (const std::function<void()>& write : std::vector<std::function<void()>>{
             [&] { p.normal_(0, 1 / std::sqrt(p.size(0) + p.size(1))); },
             [&] { p.copy_(torch::randn(p.sizes())); },
             [&] { p.copy_(torch::ones(p.sizes(), p.options()).add_(p)); },
             [&] { p.div_(std::get<0>(p.abs().view(-1).kthvalue(p.numel() / 2))); },
             [&] { p.slice(0, 0, p.size(0) - 1).zero_(); }}) {
      write();
      run.observe(layer);
    }
  });
}

TEST_CASE("a copy of a gradient is written by rows in inference mode", "[writing]") {
  check_parity([](Run& run) {
    Stack model(1);
    run.shard(model);
    run.mean([&](int r) { return model.loss(r, 0); }).backward();
    const torch::InferenceMode inference;
    const Tensor copy = model.parameters()[0].grad() * 2;
    copy.narrow(0, 1, 4).zero_();
    run.observe("the copy", copy);
  });
}

TEST_CASE("whole plain tensors go into shards and gradients, and come out of them", "[writing]") {
  check_parity([](Run& run) {
    Stack model(2);
    Stack target(2);
    target.to(world().device());
    run.shard_children(model);
    run.mean([&](int r) { return model.loss(r, 0); }).backward();
    seed_apart(run);
    const torch::NoGradGuard no_grad;
    const std::vector<Tensor> p = model.parameters();
    const Tensor mask = batch(0, 1, {6, 6}).gt(0);
    p[0].mul_(mask);
    p[1].copy_(batch(0, 2, {6}));
    p[2].grad().masked_fill_(mask, 0).mul_(batch(0, 3, {6})).add_(batch(0, 4, {1, 6}));
    p[2].grad().add_(torch::randn_like(p[2].grad()));
    p[3].grad().normal_();
    p[0].grad().triu_();
    p[2].renorm_(2, 0, 0.3);
    for (std::size_t i = 0; i < p.size(); ++i) {
      target.parameters()[i].lerp_(p[i], 0.5).add_(p[i].grad());
      run.observe("the target", target.parameters()[i]);
    }
    run.observe(model);
  });
}

TEST_CASE("a write from a tensor that differs between ranks is refused", "[writing]") {
  Stack model(1);
  shard(model, {.mesh = GENERATE(from_range(all_meshes()))});
  const Tensor own = torch::autograd::grad({model.loss(rank(), 0)}, {model.layers[0]->weight})[0];
  require_disagreement([&] { model.parameters()[0].data().sub_(own, 0.1); },
                       {"'layer0.weight'", "digest", "fsdp::grad"});
}

TEST_CASE("an optimizer of the program's own that takes norms of its state", "[writing]") {
  check_parity([](Run& run) {
    Stack model(2);
    run.shard_children(model);
    std::vector<Tensor> moments;
    for (const Tensor& p : model.parameters()) {
      moments.push_back(torch::zeros_like(p));
    }
    for (int step = 0; step < 2; ++step) {
      model.zero_grad();
      run.mean([&](int r) { return model.loss(r, step); }).backward();
      const torch::NoGradGuard no_grad;
      for (std::size_t i = 0; i < moments.size(); ++i) {
        const Tensor p = model.parameters()[i];
        const Tensor update = moments[i].mul_(0.9).add_(p.grad()).div(p.grad().abs().add(0.1));
        p.sub_(update * (0.1 * p.norm() / update.norm()));
        run.observe("the moment", moments[i]);
      }
      run.observe(model);
    }
  });
}

TEST_CASE("stock optimizers, with all their options, step without a word to other ranks",
          "[writing]") {
  Stack model(2);
  const Tensor scale = model.register_parameter("scale", torch::ones({}));
  shard_children(model, {.mesh = GENERATE(from_range(all_meshes()))});
  const std::vector<Tensor> p = model.parameters();
  torch::optim::SGD sgd(
      p, torch::optim::SGDOptions(0.1).momentum(0.9).nesterov(true).weight_decay(0.1));
  torch::optim::Adam adam(p, torch::optim::AdamOptions().amsgrad(true).weight_decay(0.1));
  torch::optim::AdamW adamw(p, torch::optim::AdamWOptions().amsgrad(true));
  torch::optim::RMSprop rmsprop(
      p, torch::optim::RMSpropOptions().centered(true).momentum(0.5).weight_decay(0.1));
  torch::optim::Adagrad adagrad(p, torch::optim::AdagradOptions().weight_decay(0.1));
  (model.loss(rank(), 0) * scale).backward();
  const Stats cost = cost_of([&] {
    for (torch::optim::Optimizer* const optimizer :
         std::vector<torch::optim::Optimizer*>{&sgd, &adam, &adamw, &rmsprop, &adagrad}) {
      optimizer->step();
      optimizer->step();
    }
    torch::_foreach_add_(torch::_foreach_sqrt({p[0].grad().abs(), p[1].grad().abs()}),
                         {p[0].grad(), p[1].grad()});
    adam.zero_grad(/*set_to_none=*/false);
  });
  REQUIRE(cost.votes + cost.gathers + cost.all_reduces == 0);
}

TEST_CASE("an optimizer from before fully_shard, with state, once it is rebound", "[writing]") {
  check_parity([](Run& run) {
    Stack model(2);
    const Tensor scale = model.register_parameter("scale", torch::ones({}));
    model.to(world().device());
    torch::optim::Adam optimizer(model.parameters(), 0.01);
    (model.loss(0, 9) * scale).backward();
    optimizer.step();
    optimizer.zero_grad();
    run.shard_children(model);
    if (run.sharded()) {
      rebind_optimizer(optimizer);
      REQUIRE(full_optimizer_state_dict(model, optimizer).state["layer0.weight.exp_avg"].size(0) ==
              6);
    }
    run.train(model, optimizer, 2, [&](int r, int step) { return model.loss(r, step) * scale; });
  });
  const Stack plain;
  torch::optim::SGD optimizer = make_sgd(plain);
  require_refusal([&] { rebind_optimizer(optimizer); }, {"Call fully_shard first"});
}

}  // namespace
}  // namespace fsdp::test

// Programs that take `parameters()`, their gradients and copies of either for whole tensors.

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include <limits>

#include "support/saved.h"

namespace fsdp::test {
namespace {

void backward_once(Run& run, Awkward& model) {
  run.mean([&](int r) { return model.loss(r, 0); }).backward();
}

TEST_CASE("the stock clip_grad_norm_ and clip_grad_value_, on every mesh", "[reading]") {
  const Mesh mesh = GENERATE(from_range(all_meshes()));
  check_parity([&](Run& run) {
    Stack model(2);
    const Tensor scale = model.register_parameter("scale", torch::full({}, 1.5));
    run.shard_children(model, {.mesh = mesh});
    for (const double order : {2.0, 1.0, std::numeric_limits<double>::infinity()}) {
      model.zero_grad();
      run.mean([&](int r) { return model.loss(r, 0) * scale; }).backward();
      run.observe("the norm",
                  torch::tensor(nn::utils::clip_grad_norm_(model.parameters(), 0.01, order)));
      nn::utils::clip_grad_value_(model.parameters(), 0.001);
      run.observe(model);
    }
  });
}

TEST_CASE("norms of a list, a check for overflow and a fill by a mask, on every mesh",
          "[reading]") {
  const Mesh mesh = GENERATE(from_range(all_meshes()));
  check_parity([&](Run& run) {
    Stack model(1);
    const Tensor scale = model.register_parameter("scale", torch::full({}, 1.5));
    run.shard_children(model, {.mesh = mesh});
    run.mean([&](int r) { return model.loss(r, 0) * scale; }).backward();
    std::vector<Tensor> gradients{batch(0, 0, {3})};
    for (const Tensor& p : model.parameters()) {
      gradients.push_back(p.grad());
      gradients.back().index_put_({p.grad().lt(0)}, 0.25);
    }
    for (const double order : {2.0, std::numeric_limits<double>::infinity()}) {
      run.observe("the norms", torch::stack(at::_foreach_norm(gradients, order)));
    }
    Tensor found = torch::zeros({}, scale.options().dtype(at::kFloat).requires_grad(false));
    at::_amp_foreach_non_finite_check_and_unscale_(gradients, found, found + 0.5);
    run.observe(model);
    REQUIRE(found.item<float>() == 0);
    gradients[1].div_(0);  // Only one rank has it.
    at::_amp_foreach_non_finite_check_and_unscale_(gradients, found, found + 0.5);
    REQUIRE(found.item<float>() == 1);
  });
}

TEST_CASE("statistics of gradients, of shards and of what is computed from them", "[reading]") {
  check_parity([](Run& run) {
    Awkward model;
    model.to(at::kDouble);
    run.shard(model);
    backward_once(run, model);
    const torch::NoGradGuard no_grad;
    for (const Tensor& p :
         {model.parameters()[0], model.parameters()[1], model.hidden->parameters()[0]}) {
      for (const Tensor& x : {p, p.grad(), p.grad().pow(2).add(p.detach()).view(-1)}) {
        for (const Tensor& value :
             {x.sum(), x.mean(), x.abs().max(), x.min(), x.norm(0), x.norm(3), x.gt(0).sum(),
              x.isfinite().all(), x.count_nonzero(), x.std(/*unbiased=*/false), x.argmax(),
              x.flatten().dot(x.flatten()), x.sum(0), x.cumsum(0), x.t().abs().sum()}) {
          run.observe("a statistic", value.to(at::kDouble));
        }
        REQUIRE(torch::equal(x, x.detach().clone()));
        REQUIRE_FALSE(torch::allclose(x, x + 1));
      }
    }
  });
}

TEST_CASE("all gradients as one vector, and a zero-dim parameter as a number", "[reading]") {
  check_parity([](Run& run) {
    Stack model(2);
    const Tensor scale = model.register_parameter("scale", torch::full({}, 1.5));
    run.shard_children(model);
    run.mean([&](int r) { return model.loss(r, 0) * scale; }).backward();
    std::vector<Tensor> flat;
    for (const Tensor& p : model.parameters()) {
      flat.push_back(p.grad().view(-1));
    }
    run.observe("the gradients", torch::cat(flat));
    const torch::NoGradGuard no_grad;
    run.observe("the weights", nn::utils::parameters_to_vector(model.parameters()));
    run.observe("the scale", torch::tensor(model.parameters()[0].item<double>()));
    run.observe("its gradient", torch::tensor(model.parameters()[0].grad().item<double>()));
  });
}

TEST_CASE("reductions that can't be applied twice, or that reduce nothing", "[reading]") {
  check_parity([](Run& run) {
    Stack model(1);
    run.shard(model);
    run.mean([&](int r) { return model.loss(r, 0); }).backward();
    const Tensor grad = model.parameters()[0].grad();
    const at::IntArrayRef no_dims;
    run.observe("any", at::any(grad > 0, at::OptionalIntArrayRef(no_dims)).to(at::kDouble));
    run.observe("all", at::all(grad > 0, at::OptionalIntArrayRef(no_dims)).to(at::kDouble));
    REQUIRE((grad > 0).nansum(std::nullopt, false, at::kInt).dtype() == at::kInt);
    grad[0][0].fill_(std::numeric_limits<double>::quiet_NaN());
    run.observe("without the NaN", grad.nansum());
    grad[0][1].fill_(std::numeric_limits<double>::infinity());
    grad[0][2].fill_(-std::numeric_limits<double>::infinity());
    REQUIRE(grad.nansum().isnan().item<bool>());
  });
}

TEST_CASE("a norm sends one number a rank, and one rank may take it alone", "[reading]") {
  Stack model(2, 64);
  shard_children(model);
  model.loss(rank(), 0).backward();
  const Tensor weight = model.parameters()[0];
  const Stats cost = cost_of([&] { weight.grad().square().sum(); });
  REQUIRE(cost.all_gather_bytes + cost.all_reduce_bytes <= 4L * ranks());

  const auto expected = full_tensor(weight).norm().item<float>();
  const auto largest = full_tensor(weight.grad()).max().item<float>();
  if (rank() == 0) {
    REQUIRE(weight.detach().norm().item<float>() == expected);
    REQUIRE(weight.detach().abs().neg_().norm().item<float>() == expected);
    REQUIRE(weight.grad().max().item<float>() == largest);
    REQUIRE(weight.grad().neg().cpu().min().item<float>() == -largest);
  }
  collectives::barrier(world());
  // The others have no such tensor to serve, and the gradient that it came from has changed.
  const Tensor own = rank() == 0 ? weight.grad().abs() : Tensor();
  weight.grad().mul_(2);
  require_disagreement(
      [&] { rank() == 0 ? void(own.max()) : collectives::barrier(world()); },
      {"rank 0 is calling aten::max on a tensor computed from parameter 'layer0.weight'",
       "unit 'layer0'"});
}

TEST_CASE("one rank evaluates a model that computes with the entries of its table", "[reading]") {
  check_parity([](Run& run) {
    nn::ParameterList list(torch::randn({5, 6}), torch::randn({6}));
    run.shard(list);
    const torch::NoGradGuard no_grad;
    for (int round = 0; round < 2; ++round) {
      const Tensor before = list[1].detach() * 2;
      if (rank() == round % ranks()) {
        run.observe("its result", batch(0, 0, {3, 5}).mm(list[0].exp().neg()) * (1 + list[1]));
      }
      collectives::barrier(world());
      list[1].add_(1);
      run.observe("an older copy", before.flip(0));
    }
    run.observe(list);
  });
}

TEST_CASE("counts, a penalty divided by numel, and printing", "[reading]") {
  std::vector<std::string> printed;
  check_parity([&](Run& run) {
    Stack model(2);
    run.shard_children(model);
    run.train(model, 2, [&](int r, int step) {
      Tensor loss = model.loss(r, step);
      for (const Tensor& p : model.parameters()) {
        loss = loss + (p.square().sum() / p.numel() / p.size(0));
      }
      return loss;
    });
    const Tensor p = model.parameters()[0];
    printed.push_back(c10::str(p, p.detach()[2], p.grad(), p.grad().t() * 2, p.grad()[1]));
  });
  REQUIRE(printed[1] == printed[0]);
}

TEST_CASE("penalties that mix parameters with copies of them", "[reading]") {
  check_parity([](Run& run) {
    Stack model(2);
    run.shard_children(model);
    run.mean([&](int r) { return model.loss(r, 0); }).backward();
    std::vector<Tensor> anchors;
    std::vector<Tensor> importance;
    for (const Tensor& p : model.parameters()) {
      anchors.push_back(p.detach().clone());
      importance.push_back(p.grad().square() + 0.5);
    }
    run.train(model, 3, [&](int r, int step) {
      Tensor loss = model.loss(r, step);
      for (std::size_t i = 0; i < anchors.size(); ++i) {
        loss = loss + (importance[i] * (model.parameters()[i] - anchors[i]).square()).sum();
      }
      return loss;
    });
  });
}

TEST_CASE("a forward on the shards themselves, with each rank's own data", "[reading]") {
  check_parity([](Run& run) {
    Stack model(1);
    run.shard(model);
    const std::vector<Tensor> p = model.parameters();
    const auto forward = [&](int r, int step) {
      const Tensor x = batch(r, step, {6, 6});
      return (((x * p[0]).matmul(p[0].t()) + p[1]).sum(0) * p[1]).tanh().sum();
    };
    run.train(model, 2, forward);
    const torch::InferenceMode inference;
    run.each([&](int r) { return forward(r, 5); });
  });
}

TEST_CASE("two parameters of one shape whose rows lie on different ranks", "[reading]") {
  check_parity([](Run& run) {
    Stack model(3);
    run.shard(model);
    const std::vector<Tensor> p = model.parameters();
    const torch::NoGradGuard no_grad;
    run.observe("the distance", (p[0] - p[4]).norm());
    p[2].lerp_(p[4].abs(), 0.25);
    run.observe(model);
  });
}

TEST_CASE("index, squeeze and expand_as see the whole shape", "[reading]") {
  using torch::indexing::Slice;
  check_parity([](Run& run) {
    nn::Linear layer(4, 7);
    run.shard(layer);
    const Tensor p = layer->parameters()[0];
    run.observe("some rows", p.index({Slice(0, 6), Slice()}));
    run.observe("normalized", nn::functional::normalize(p));
    const torch::NoGradGuard no_grad;
    run.observe("squeezed", p.squeeze().norm(2, -1));
    run.observe("normalized", nn::functional::normalize(p));
    Tensor(p).index_put_({"...", Slice(0, 6), Slice(0, 3)}, 2);
    p.add_(batch(0, 0, {28}).view_as(p));
    run.observe(layer);
    const Tensor copy = torch::zeros({7, 4}, world().device());
    run.observe("a copy on one rank", rank() == 0 ? copy.copy_(p) : copy);
    collectives::barrier(world());
  });
}

TEST_CASE("clone() of a sharded model is a plain one", "[reading]") {
  check_parity([](Run& run) {
    nn::Sequential model(nn::Linear(6, 5), nn::BatchNorm1d(nn::BatchNormOptions(5).affine(false)),
                         nn::Linear(5, 1));
    run.shard_children(model, {.sync_batch_norm = true});
    const auto copy = std::dynamic_pointer_cast<nn::SequentialImpl>(model->clone());
    REQUIRE_FALSE(annotations::is_managed(*copy));
    REQUIRE_FALSE(annotations::is_managed(*copy->ptr(0)));
    copy->forward(batch(rank(), 0, {4, 6})).square().sum().backward();
    for (const Tensor& p : copy->parameters()) {
      REQUIRE_FALSE(annotations::is_managed(p));
      run.observe("the copy's gradient", p.grad());
    }
  });
}

TEST_CASE("rows travel and get gradients only where the program says so", "[reading]") {
  Stack model(1);
  shard(model);
  model.loss(rank(), 0).backward();
  const Tensor weight = model.parameters()[0];
  const Tensor& grad = weight.grad();
  require_disagreement([&] { collectives::all_reduce(grad, collectives::ReduceOp::Mean, world()); },
                       {"'layer0.weight'", "remove a manual all-reduce"});
  require_refusal([&] { local_tensor(grad.narrow(0, 1, 2)); }, {"'layer0.weight'", "picks some"});
  REQUIRE(local_tensor(grad.t().narrow(0, 1, 2)).equal(local_tensor(grad).t().narrow(0, 1, 2)));

  const Tensor whole = full_tensor(grad);
  const LocalScope local;
  REQUIRE_FALSE(annotations::is_managed(grad * 2));
  REQUIRE(torch::allclose(grad.sum(), shard_tensor(whole, weight).sum()));
  weight.square().sum().backward();
  REQUIRE(torch::allclose(weight.grad(), shard_tensor(whole, weight) + (2 * weight)));
}

TEST_CASE("LBFGS", "[reading]") {
  const auto options = torch::optim::LBFGSOptions(0.5).max_iter(3).line_search_fn("strong_wolfe");
  check_parity([&](Run& run) {
    Stack model(2);
    run.shard_children(model);
    torch::optim::LBFGS optimizer(model.parameters(), options);
    for (int step = 0; step < 2; ++step) {
      optimizer.step([&] {
        optimizer.zero_grad();
        const Tensor loss = run.mean([&](int r) { return model.loss(r, step); });
        loss.backward();
        return run.sharded() ? mean_over_ranks(loss.detach(), 1, world()) : loss;
      });
      run.observe(model);
    }
  });
}

}  // namespace
}  // namespace fsdp::test

// Programs whose ranks would drift apart, or whose writes would be lost. Each must stop.

#include <torch/csrc/autograd/profiler_kineto.h>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "support/saved.h"

namespace fsdp::test {
namespace {

Tensor raw_alias(const Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), nullptr,
                       tensor.options().requires_grad(false), tensor.device());
}

TEST_CASE("ranks that update a parameter differently", "[drift]") {
  const Mesh mesh = GENERATE(from_range(all_meshes()));
  const double own = 1.0 + rank();
  using Update = std::function<void(const Tensor&)>;
  for (const Update& update : std::vector<Update>{
           [&](const Tensor& p) { p.data().mul_(own); },
           [&](const Tensor& p) { p.data().sub_(p.grad().div_(own)); },
           [&](const Tensor& p) { p.data().sub_(p.grad() * torch::full({}, own, device())); },
           [&](const Tensor& p) { torch::optim::SGD({p}, 0.1 * own).step(); },
           [&](const Tensor& p) { fsdp::optim::AdamW({p}, 0.1 * own).step(); },
           [&](const Tensor& p) {
             p.grad().mul_(own);
             fsdp::optim::AdamW({p}, 0.1).step();
           },
           [&](const Tensor& p) { rank() == 0 ? void(torch::optim::Adam({p}).step()) : void(); }}) {
    Stack model(2);
    shard_children(model, {.mesh = mesh});
    model.loss(rank(), 0).backward();
    require_disagreement(
        [&] {
          update(model.parameters()[2]);
          model.loss(rank(), 1).backward();
        },
        {"have not updated parameter 'layer1.weight' alike"});
  }
}

TEST_CASE("ranks start afresh after a step with a factor that one of them took alone", "[drift]") {
  Stack model(2);
  shard_children(model);
  const StateDict before = full_state_dict(model);
  model.loss(rank(), 0).backward();
  require_disagreement(
      [&] {
        if (const Tensor p = model.parameters()[2]; rank() == 0) {
          p.data().sub_(p.grad() * torch::full({}, 0.5, device()));
        }
        model.loss(rank(), 1);
      },
      {"have not updated parameter 'layer1.weight' alike"});
  load_state_dict(model, before);
  require_same(full_state_dict(model), before);
}

TEST_CASE("a rank's own factor may scale what never reaches the weights", "[drift]") {
  check_parity([](Run& run) {
    Stack model(2);
    run.shard_children(model);
    run.train(model, 1, model.losses());
    const Tensor scaled = model.parameters()[0].grad() * (1.0 + rank());
    model.zero_grad(/*set_to_none=*/false);  // So that no rank can work it out again by itself.
    if (run.sharded()) {
      require_disagreement([&] { scaled.norm(); }, {"'layer0.weight'", "other numbers"});
    }
    run.train(model, 2, model.losses());
  });
}

TEST_CASE("a trainable parameter that is in no unit", "[drift]") {
  const bool comes_first = GENERATE(false, true);
  Stack model(2);
  model.to(device());
  shard(model.layers[comes_first ? 1 : 0]);
  torch::optim::SGD optimizer = make_sgd(model);
  require_disagreement([&] { take_step(model, optimizer); }, {"is in no unit", "the root module"});
}

TEST_CASE("an input that is optimized, and a gradient that is averaged by hand", "[drift]") {
  seed(0);
  Stack model(2);
  model.to(device());
  shard(model.layers[0]);
  torch::optim::SGD optimizer = make_sgd(model);
  for (int step = 0; step < 2; ++step) {
    const Tensor x = model.input(rank(), step).requires_grad_();
    model.forward(x).sum().backward();
    x.data().add_(x.grad().sign(), 0.1);
    optimizer.zero_grad();
    model.forward(x).sum().backward();
    for (const Tensor& p : model.layers[1]->parameters()) {
      p.grad().copy_(collectives::all_reduce(p.grad(), collectives::ReduceOp::Mean, world()));
    }
    optimizer.step();
  }
  const Tensor weight = model.layers[1]->weight.detach();
  REQUIRE(collectives::all_reduce(weight, collectives::ReduceOp::Max, world()).equal(weight));
}

TEST_CASE("ranks that each skip one backward, at different steps", "[drift]") {
  Stack model(GENERATE(1, 3));
  const bool has_idle_unit = GENERATE(false, true);
  const bool zeroes_first = GENERATE(false, true);
  const nn::Linear idle(nn::LinearOptions(2, 2));
  shard_children(model);
  if (has_idle_unit) {
    shard(idle);
  }
  torch::optim::SGD optimizer = make_sgd(model);
  require_disagreement(
      [&] {
        for (int step = 0; step <= ranks(); ++step) {
          if (zeroes_first) {
            optimizer.zero_grad();
          }
          const Tensor loss = model.loss(rank(), step);
          if (step != rank()) {
            loss.backward();
            optimizer.step();
            optimizer.zero_grad();
          }
        }
      },
      {"rank 0 has run a forward with gradients and skipped its backward"});
}

TEST_CASE("under join, a rate in a tensor and an average out of place", "[drift]") {
  Stack model(1);
  shard(model);
  const Tensor p = model.parameters()[0];
  const Tensor rate = torch::full({}, 0.1, device());
  Tensor average = p.detach() * 1;
  const auto loop = [&](const std::function<void()>& outside_the_callback) {
    const auto step = [&] { p.data().sub_(p.grad() * rate); };
    const Join scope(step, {.world = world()});
    for (int batch = 0; batch < (rank() == 0 ? 3 : 1); ++batch) {
      model.zero_grad();
      model.loss(rank(), batch).backward();
      step();
      outside_the_callback();
    }
  };
  loop([&] { average = (average + p.detach()) / 2; });
  require_disagreement([&] { full_tensor(average); }, {"'layer0.weight'", "other numbers"});
  StateDict averages;
  averages.insert("layer0.weight", average);
  require_disagreement([&] { load_state_dict(model, averages, {.strict = false}); },
                       {"'layer0.weight'", "digest"});
  require_disagreement([&] { loop([&] { rate.mul_(0.5); }); }, {"'layer0.weight'", "fsdp::join"});
}

TEST_CASE("a write through a member's raw pointer", "[drift]") {
  Stack model(1);
  const ShardedModule unit = shard(model);
  const Tensor& weight = model.layers[0]->weight;
  model.loss(rank(), 0);  // That leaves it gathered.
  REQUIRE_THROWS_WITH(weight.data_ptr(), ContainsSubstring("'layer0.weight'"));

  const bool reshards = GENERATE(false, true);
  unit.unshard();
  raw_alias(weight).fill_(7);
  if (reshards) {
    unit.reshard();
  }
  if (ranks() == 1) {  // Its members point at the shards.
    REQUIRE(full_tensor(weight).eq(7).all().item<bool>());
  } else {
    require_refusal([&] { full_state_dict(model); }, {"raw pointer", "FullParameters"});
  }
}

TEST_CASE("while the profiler records shapes, a raw pointer still throws", "[drift]") {
  namespace profiler = torch::autograd::profiler;
  Stack model(2);
  shard_children(model);
  torch::optim::SGD optimizer = make_sgd(model);
  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO,
                                        /*report_input_shapes=*/true);
  profiler::prepareProfiler(config, {profiler::ActivityType::CPU});
  profiler::enableProfiler(config, {profiler::ActivityType::CPU});
  take_step(model, optimizer);
  CHECK_THROWS_WITH(model.layers[0]->weight.const_data_ptr(), ContainsSubstring("'layer0.weight'"));
  CHECK_THROWS_WITH(model.parameters()[0].const_data_ptr(), ContainsSubstring("local_tensor"));
  const auto profile = profiler::disableProfiler();
  REQUIRE(std::ranges::any_of(profile->events(), [](const auto& event) {
    return event.name() == "aten::add_" && event.shapes()[0] == std::vector<std::int64_t>{6, 6};
  }));
}

TEST_CASE("under a param_dtype, a write computed from a member is exact or refused", "[drift]") {
  check_parity([](Run& run) {
    nn::Linear layer(4, 7);
    run.shard(layer, {.mp_policy = {.param_dtype = torch::kBFloat16}});
    const Tensor& weight = layer->weight;
    {
      const torch::NoGradGuard no_grad;
      weight.copy_(weight / weight.norm(2, 1, /*keepdim=*/true));
      weight.copy_(weight.mm(batch(0, 0, {4, 4})) * batch(0, 1, {7, 1}));
      weight.sub_(weight.mm(weight.t().mm(weight)).flip(0));
    }
    if (run.sharded()) {
      require_refusal([&] { weight.data().copy_((weight * 0.9).detach()); },
                      {"'weight'", "rounded"});
    }
    run.observe(layer);
  });
}

}  // namespace
}  // namespace fsdp::test

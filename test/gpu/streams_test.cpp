// The engine on the test device, with programs that use streams and threads. Each program
// has only the waits that it would need in one process.

#include <catch2/generators/catch_generators.hpp>

#include "gpu/on_streams.h"

namespace fsdp::test {
namespace {

void infer(Stack& model, const std::vector<int>& path) {
  const torch::NoGradGuard no_grad;
  model.through(path, model.input(rank(), 0));
}

TEST_CASE("steady steps on any stream, with no wait by the host", "[.ordering]") {
  const int number = GENERATE(0, 1);
  Stack model(5);
  const Tensor& gain = model.register_parameter("loose", torch::ones({6}));
  shard_children(model);
  torch::optim::AdamW optimizer(model.parameters());
  fork_and_join([&] {
    const c10::StreamGuard on(stream(number));
    for (int step = 0; step < 5; ++step) {
      sim::forbid_host_waits(step >= 2);
      optimizer.zero_grad();
      for (int part = 0; part < 2; ++part) {
        const Tensor loss =
            (model.through({0, 1, 2, 3, 4, 1}, model.input(rank(), part)) * gain).sum();
        loss.backward();
      }
      clip_grad_norm(model, 0.1);
      optimizer.step();
    }
    sim::forbid_host_waits(false);
    const auto state = full_state_dict(model);  // It is complete, on any stream.
    on_another_thread(2, [&] { state["layer0.weight"].neg(); });
    order(number, 2);
  });
  require_no_faults();
}

TEST_CASE("meshes, hooks, no_sync and collectives, with no wait by the host", "[.ordering]") {
  const CommHook hook = GENERATE(CommHook(), CommHook(default_comm_hooks::fp16_compress_hook));
  for (const Mesh& mesh : all_meshes()) {
    Stack model;
    const ShardedModule root =
        shard(model, {.auto_wrap = wrap::by_type<nn::Linear>(), .mesh = mesh});
    root.register_comm_hook(hook);
    torch::optim::SGD optimizer = make_sgd(model);
    for (int step = 0; step < 3; ++step) {
      sim::forbid_host_waits(step == 2);
      optimizer.zero_grad();
      Tensor mean;
      for (int part = 0; part < 3; ++part) {
        root.set_requires_gradient_sync(part > 0);
        root.set_requires_all_reduce(part > 1);
        const Tensor loss = call(model, model.input(rank(), part)).sum();
        loss.backward();
        mean = collectives::all_reduce(loss.detach(), collectives::ReduceOp::Mean, world());
      }
      optimizer.step();
      on_another_thread(1, [&] { mean.neg(); });
    }
    sim::forbid_host_waits(false);
  }
  require_no_faults();
}

TEST_CASE("mixed precision and recomputation, with and without offload", "[.ordering]") {
  const auto offload =
      GENERATE(std::optional<CPUOffloadPolicy>(), std::optional(CPUOffloadPolicy()));
  for (const Mesh& mesh : all_meshes()) {
    Stack model = deferred_init([] { return Stack(); });
    shard_children(
        model,
        {.mesh = mesh, .mp_policy = {.param_dtype = torch::kBFloat16}, .offload_policy = offload});
    materialize(model);
    torch::optim::SGD optimizer = make_sgd(model);
    fork_and_join([&] {
      const c10::StreamGuard on(stream(1));
      for (int step = 0; step < 3; ++step) {
        sim::forbid_host_waits(!offload && step == 2);
        optimizer.zero_grad();
        for (int part = 0; part < 2; ++part) {
          Tensor x = model.input(rank(), part);
          for (const nn::Linear& layer : model.layers) {
            x = activation_checkpoint(layer, x);
          }
          x.sum().backward();
        }
        optimizer.step();
      }
      sim::forbid_host_waits(false);
      infer(model, {0, 1});
      model.parameters()[0].data().mul_(0.5);
      const FullParameters whole(model);
      infer(model, {0});
    });
  }
  require_no_faults();
}

TEST_CASE("two models on two streams share the engine", "[.ordering]") {
  Stack left;
  Stack right;
  shard_children(left);
  shard_children(right);
  torch::optim::SGD left_optimizer = make_sgd(left);
  torch::optim::SGD right_optimizer = make_sgd(right);
  fork_and_join([&] {
    for (int step = 0; step < 3; ++step) {
      on_another_thread(1, [&] { take_step(left, left_optimizer); });
      on_another_thread(2, [&] { take_step(right, right_optimizer); });
    }
  });
  require_no_faults();
}

TEST_CASE("a shard is written while a prefetch that nobody read is under way", "[.ordering]") {
  Stack model;
  shard_children(model);
  for (int round = 0; round < 3; ++round) {
    infer(model, round < 2 ? std::vector{0, 1, 2, 3} : std::vector{0});
    for (const Tensor& parameter : model.parameters()) {
      parameter.data().mul_(0.5);
    }
  }
  require_no_faults();
}

TEST_CASE("the host writes to an offloaded shard just after its upload", "[.ordering]") {
  Stack model(1);
  shard(model, {.offload_policy = CPUOffloadPolicy()});
  const Tensor rows = model.parameters()[0].data();
  infer(model, {0});
  rows.mul_(0.5);
  static_cast<void>(FullParameters(model, {.writeback = false}));
  rows.mul_(0.5);
  require_no_faults();
}

TEST_CASE("the host writes through a local tensor just after the upload", "[.ordering]") {
  Stack model(1);
  shard(model, {.offload_policy = CPUOffloadPolicy()});
  infer(model, {0});
  local_tensor(model.parameters()[0].data()).mul_(0.5);
  require_no_faults();
}

// A branch's backward reads its first weight only if the input needs a gradient. So in the last
// step layer 4 is prefetched in vain, and no later upload is waited for before it is stepped.
TEST_CASE("backward steps an offloaded shard whose upload nobody has read", "[.ordering]") {
  Stack model(7);
  shard_children(model, {.mesh = {.shard = 1}, .offload_policy = CPUOffloadPolicy()});
  sharded_module(model.layers[4]).set_reshard_after_backward(false);
  torch::optim::SGD optimizer = make_sgd(model);
  const StepInBackward stepping(model, optimizer);
  for (int step = 0; step < 4; ++step) {
    Tensor loss = torch::zeros({}, device());
    for (const std::vector<int>& path : {std::vector{0}, {1}, {2}, {3}, {4}, {5, 6}}) {
      const bool needs_gradient = path.front() == 4 && step < 3;
      loss = loss +
             model.through(path, model.input(rank(), step).requires_grad_(needs_gradient)).sum();
    }
    loss.backward();
  }
  require_no_faults();
}

TEST_CASE("differentiable collectives and Muon's exchanges", "[.ordering]") {
  const DeviceMesh mesh({{"all"}}, world());
  Stack model(1, 12);
  shard(model);
  Muon optimizer({model.parameters()[0]}, MuonOptions(0.02));
  Tensor x = differentiable::all_gather(model.forward(model.input(rank(), 0)), mesh).tanh();
  x = differentiable::all_to_all(x, std::vector<std::int64_t>(ranks(), 3), mesh).tensor.tanh();
  differentiable::reduce_scatter(x, mesh).sum().backward();
  optimizer.step();
  require_no_faults();
}

TEST_CASE("ranks send each other the parameters that they have drawn", "[.ordering]") {
  Stack model = deferred_init([] { return Stack(2); }, {.independent_draws = true});
  shard(model);
  materialize(model);
  require_no_faults();
}

TEST_CASE("a gradient is gathered, and scaled by a number on the device", "[.ordering]") {
  Stack model(1);
  shard(model);
  model.loss(rank(), 0).backward();
  const Tensor gradient = model.parameters()[0].grad();
  const Tensor factor = gradient.cumsum(0).sum();
  sim::forbid_host_waits(true);
  gradient.mul_(factor);
  infer(model, {0});
  sim::forbid_host_waits(false);
  collectives::barrier(world());
  require_no_faults();
}

TEST_CASE("a world ends only when its collectives have", "[.ordering]") {
  Tensor sum;
  {
    const World own(own_groups());
    sum = collectives::all_reduce(batch(rank(), 0, {3}), collectives::ReduceOp::Sum, own).neg();
  }
  on_another_thread(1, [&] { sum.neg(); });
  order(0, 1);
  collectives::barrier(world());
  require_no_faults();
}

TEST_CASE("a model is freed while another stream still uses its buffers", "[.ordering]") {
  Stack model;
  shard_children(model);
  auto doomed = std::make_shared<Stack>(1);
  shard(doomed);
  fork_and_join([&] {
    on_another_thread(1, [&] {
      model.loss(rank(), 0).backward();
      doomed.reset();
    });
  });
  require_no_faults();
}

TEST_CASE("another thread enters the engine just before an operator is queued", "[.ordering]") {
  const bool on_shard = GENERATE(false, true);
  Stack model(5);
  shard_children(model);
  const auto touch_a_shard = [&] { model.layers[4]->parameters()[0].detach().clone(); };
  fork_and_join([&] {
    if (!on_shard) {  // So the copy that stream 1 reads is freed to stream 2.
      on_another_thread(2, [&] { infer(model, {0}); });
    }
    on_another_thread(1, [&] {
      sim::before_next_kernel([&] { on_another_thread(2, touch_a_shard); });
      on_shard ? void(model.parameters()[0].data().add_(1)) : infer(model, {0});
    });
    on_another_thread(2, [&] { infer(model, on_shard ? std::vector{0} : std::vector{1, 2, 3}); });
  });
  require_no_faults();
}

}  // namespace
}  // namespace fsdp::test

// The engine under the ordering checker, with programs that use streams and threads. Each program
// has only the waits that it would need in one process.

#include <catch2/generators/catch_generators.hpp>
#include <thread>

#include "runtime/thread_rule.h"
#include "support/checker.h"
#include "support/models.h"

namespace fsdp::test {
namespace {

Checker& checker() {
  return *Checker::instance();
}

void require_no_faults() {
  const std::vector<std::string> faults = checker().take_faults();
  CAPTURE(faults);
  REQUIRE(faults.empty());
}

// Runs the work on the stream in another thread, as autograd runs a device's backward.
void on_another_thread(int stream, const std::function<void()>& work) {
  std::exception_ptr error;
  std::thread([&] {
    const Checker::On on(stream);
    const detail::ThreadRule::Guest like_autograd;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
  }).join();
  if (error) {
    std::rethrow_exception(error);
  }
}

// Streams 1 and 2 start after stream 0, and stream 0 goes on after them.
void fork_and_join(const std::function<void()>& work) {
  checker().wait(1, 0);
  checker().wait(2, 0);
  work();
  checker().wait(0, 1);
  checker().wait(0, 2);
}

void infer(Stack& model, const std::vector<int>& path) {
  const torch::NoGradGuard no_grad;
  model.through(path, model.input(rank(), 0));
}

TEST_CASE("the checker finds races and host waits, and nothing in ordered work", "[.checker]") {
  const Tensor tensor = torch::zeros({8});
  const auto faults_of = [&](const std::function<void()>& first, bool wait,
                             const std::function<void()>& second) {
    fork_and_join([&] {
      on_another_thread(1, first);
      if (wait) {
        checker().wait(2, 1);
      }
      on_another_thread(2, second);
    });
    return checker().take_faults().size();
  };
  const auto read = [&] { tensor.sum(); };
  const auto write = [&] { tensor.add_(1); };
  REQUIRE(faults_of(write, false, read) > 0);
  REQUIRE(faults_of(read, false, write) > 0);
  REQUIRE(faults_of([&] { tensor.copy_(torch::ones({8})); }, false, [&] { tensor.clone(); }) > 0);
  REQUIRE(faults_of(write, true, read) == 0);
  REQUIRE(faults_of(read, false, read) == 0);
  REQUIRE(faults_of([&] { tensor[0].add_(1); }, false, [&] { tensor[1].add_(1); }) == 0);

  checker().forbid_host_waits(true);
  tensor.sum().item<float>();
  checker().forbid_host_waits(false);
  REQUIRE_FALSE(checker().take_faults().empty());
}

TEST_CASE("steady steps on any stream and thread, with no wait by the host", "[.ordering]") {
  const int stream = GENERATE(0, 1);
  const bool threaded = GENERATE(false, true);
  Stack model(5);
  const Tensor& gain = model.register_parameter("replicated", torch::ones({6}));
  shard_children(model);
  torch::optim::AdamW optimizer(model.parameters());
  fork_and_join([&] {
    const Checker::On on(stream);
    for (int step = 0; step < 5; ++step) {
      checker().forbid_host_waits(step >= 2);
      optimizer.zero_grad();
      for (int part = 0; part < 2; ++part) {
        const Tensor loss =
            (model.through({0, 1, 2, 3, 4, 1}, model.input(rank(), part)) * gain).sum();
        threaded ? on_another_thread(stream, [&] { loss.backward(); }) : loss.backward();
      }
      clip_grad_norm(model, 0.1);
      optimizer.step();
    }
    checker().forbid_host_waits(false);
    full_state_dict(model);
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
      checker().forbid_host_waits(step == 2);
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
    checker().forbid_host_waits(false);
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
      const Checker::On on(1);
      for (int step = 0; step < 3; ++step) {
        checker().forbid_host_waits(!offload && step == 2);
        optimizer.zero_grad();
        for (int part = 0; part < 2; ++part) {
          Tensor x = model.input(rank(), part);
          for (const nn::Linear& layer : model.layers) {
            x = activation_checkpoint(layer, x);
          }
          on_another_thread(1, [&] { x.sum().backward(); });
        }
        optimizer.step();
      }
      checker().forbid_host_waits(false);
      infer(model, {0, 1});
      model.parameters()[0].data().mul_(0.5);
      const FullParameters whole(model);
      infer(model, {0});
    });
  }
  require_no_faults();
}

TEST_CASE("two models on two streams share the pool", "[.ordering]") {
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

TEST_CASE("the pool is freed while another stream still uses its buffers", "[.ordering]") {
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
    on_another_thread(1, [&] {
      checker().before_next_operator = [&] { on_another_thread(2, touch_a_shard); };
      on_shard ? void(model.parameters()[0].data().add_(1)) : infer(model, {0});
    });
    on_another_thread(2, [&] { infer(model, on_shard ? std::vector{0} : std::vector{1, 2, 3}); });
  });
  require_no_faults();
}

}  // namespace
}  // namespace fsdp::test

// What a step asks of a GPU: its memory, its kernels, and waits that nothing overlaps.

#include <ATen/DeviceAccelerator.h>

#include <catch2/generators/catch_generators.hpp>

#include "gpu/on_streams.h"

namespace fsdp::test {
namespace {

sim::Counters asked_in(const std::function<void()>& work) {
  const sim::Counters before = sim::counters();
  work();
  const sim::Counters after = sim::counters();
  return {.kernels = after.kernels - before.kernels,
          .kernel_bytes = after.kernel_bytes - before.kernel_bytes,
          .exposed_collectives = after.exposed_collectives - before.exposed_collectives};
}

// Its root has an embedding and a head, each of several times a layer's size.
struct Speaker : nn::Module {
  Speaker(std::int64_t vocabulary, std::int64_t width, std::int64_t hidden, int depth)
      : embedding(register_module("embedding", nn::Embedding(vocabulary, width))), head(nullptr) {
    const auto list = register_module("layers", nn::ModuleList());
    for (int i = 0; i < depth; ++i) {
      list->push_back(
          layers.emplace_back(nn::Linear(width, hidden), nn::Tanh(), nn::Linear(hidden, width)));
    }
    head = register_module("head", nn::Linear(nn::LinearOptions(width, vocabulary).bias(false)));
  }

  Tensor forward(const Tensor& tokens, bool through_call) {
    Tensor x = embedding(tokens);
    for (nn::Sequential& layer : layers) {
      x = through_call ? call(layer, x) : layer->forward(x);
    }
    return head(x).mean();
  }

  nn::Embedding embedding;
  std::vector<nn::Sequential> layers;
  nn::Linear head;
};

auto allocated() {
  return at::accelerator::getDeviceStats(device().index()).allocated_bytes[0];
}

TEST_CASE("the device's allocator has all that the step isn't using", "[.gpu_cost]") {
  constexpr std::int64_t kVocabulary = 2400;
  constexpr std::int64_t kWidth = 120;
  const bool through_call = GENERATE(false, true);
  const bool mixed = GENERATE(false, true);
  CAPTURE(through_call, mixed);
  ShardOptions options{.auto_wrap = wrap::by_name("layers.*")};
  if (mixed) {
    options.mp_policy = {.param_dtype = torch::kBFloat16, .reduce_dtype = torch::kFloat};
  }
  const std::int64_t element = mixed ? 2 : 4;
  const std::int64_t root = 2 * kVocabulary * kWidth * element;
  const std::int64_t layer = 2 * kWidth * 4 * kWidth * element;

  collectives::barrier(world());
  const std::int64_t before = allocated().current;
  Speaker model(kVocabulary, kWidth, 4 * kWidth, 6);
  const MemoryUse estimate = estimate_memory(model, {.ranks = ranks(),
                                                     .shard = options,
                                                     .through_call = through_call,
                                                     .backend = "nccl",
                                                     .resident_budget = 0});
  shard(model, options);
  optim::AdamW optimizer(model.parameters());
  const Tensor tokens = token_batch(rank(), 0, {1}, kVocabulary);
  at::accelerator::resetPeakStats(device().index());
  std::int64_t first_peak = 0;
  for (int step = 0; step < 4; ++step) {
    optimizer.zero_grad();
    const MemoryUse lasting = memory_report(model, optimizer).current;
    const auto beyond_that = [&] {
      return allocated().current - before - lasting.shards - lasting.optimizer;
    };
    REQUIRE(beyond_that() < layer / 10);  // No gradients, and no idle buffers.
    const Tensor loss = through_call ? call(model, tokens, true) : model.forward(tokens, false);
    REQUIRE(beyond_that() < root + layer + (layer / 2));
    const std::int64_t gathers = cost_of([&] { loss.backward(); }).gathers;
    REQUIRE((step == 0 || gathers == 5));  // The root and the last layer have stayed.
    first_peak = step == 0 ? allocated().peak : first_peak;
    optimizer.step();
  }
  // The estimate is also for a resumed job, whose first step has the optimizer's state already.
  first_peak += memory_report(model, optimizer).current.optimizer;
  const auto peak =
      collectives::all_reduce(torch::tensor(std::max(first_peak, allocated().peak) - before),
                              collectives::ReduceOp::Max)
          .item<std::int64_t>();
  CAPTURE(estimate.total, peak);
  REQUIRE(std::abs(estimate.total - peak) * 20 <= peak);
}

TEST_CASE("a model of Llama 3 8B's shape gathers at most 3.1 GB on 8 ranks", "[.gpu_cost]") {
  const bool through_call = GENERATE(false, true);
  // Two matrices of this hidden width have the size of one of its layers.
  const Speaker model = deferred_init([] { return Speaker(128'256, 4096, 26'624, 32); });
  const MemoryUse estimate =
      estimate_memory(model, {.ranks = 8,
                              .shard = {.auto_wrap = wrap::by_name("layers.*"),
                                        .mp_policy = {.param_dtype = torch::kBFloat16}},
                              .through_call = through_call,
                              .backend = "nccl"});
  REQUIRE(estimate.gathered > 2'900'000'000);
  REQUIRE(estimate.gathered <= 3'100'000'000);
}

TEST_CASE("a comm hook exposes no more of a mesh's collectives than the engine does",
          "[.gpu_cost]") {
  for (const Mesh& mesh : all_meshes()) {
    const auto exposed = [&](int depth) {
      Stack model(depth);
      const ShardedModule root =
          shard(model, {.auto_wrap = wrap::by_type<nn::Linear>(), .mesh = mesh});
      root.register_comm_hook(default_comm_hooks::bf16_compress_hook);
      const auto step = [&] { model.loss(rank(), 0).backward(); };
      step();
      return asked_in(step).exposed_collectives;
    };
    REQUIRE(exposed(10) == exposed(5));
  }
}

TEST_CASE("the entries of a ParameterList share one reduction", "[.gpu_cost]") {
  nn::ParameterList model;
  for (int i = 0; i < 5; ++i) {
    model->append(torch::ones({3}, torch::requires_grad()));
  }
  shard(model);
  const Tensor loss = torch::stack(model->parameters()).sum() * rank();
  const Stats cost = cost_of([&] { loss.backward(); });
  REQUIRE(cost.reductions + cost.all_reduces == 1);
  REQUIRE(model[4].grad()[0].item<double>() == (ranks() - 1) / 2.0);
}

TEST_CASE("a bf16 gradient is widened and divided in one pass", "[.gpu_cost]") {
  constexpr std::int64_t kWidth = 240;
  nn::Linear model(nn::LinearOptions(kWidth, kWidth).bias(false));
  const ShardedModule unit =
      shard(model, {.mp_policy = {.param_dtype = torch::kBFloat16, .reduce_dtype = torch::kFloat}});
  unit.set_gradient_divide_factor(3);
  const Tensor gradient = torch::ones({kWidth, kWidth}, device()).to(torch::kBFloat16);
  const std::int64_t bytes = asked_in([&] { model->weight.backward(gradient); }).kernel_bytes;
  // Autograd's own copy of a gradient that we still hold moves 4 bytes a parameter.
  REQUIRE(bytes / (kWidth * kWidth) == 4 + 6);
  const LocalScope rows;
  REQUIRE(torch::allclose(model->parameters()[0].grad().cpu(), torch::tensor(ranks() / 3.F)));
}

TEST_CASE("capture into a graph is refused by name, and training goes on", "[.gpu_cost]") {
  check_parity([](Run& run) {
    Stack model(2);
    run.shard_children(model);
    torch::optim::SGD optimizer = make_sgd(model);
    run.train(model, optimizer, 1, model.losses());
    if (run.sharded()) {
      sim::set_capturing(true);
      require_refusal([&] { model.loss(rank(), 0); }, {"capture of a CUDA graph"});
      require_refusal([&] { optimizer.step(); }, {"capture of a CUDA graph"});
      sim::set_capturing(false);
    }
    run.train(model, optimizer, 2, model.losses());
  });
}

}  // namespace
}  // namespace fsdp::test

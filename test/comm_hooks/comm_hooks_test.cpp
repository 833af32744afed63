#include <catch2/generators/catch_generators.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

namespace hooks = default_comm_hooks;

TEST_CASE("the plain hooks train as one process, on every mesh", "[comm-hooks]") {
  const CommHook hook =
      GENERATE(CommHook(hooks::reduce_scatter_hook), CommHook(hooks::all_reduce_hook));
  for (const Mesh& mesh : all_meshes()) {
    check_parity([&](Run& run) {
      Stack model;
      run.shard(model, {.auto_wrap = wrap::by_type<nn::Linear>(), .mesh = mesh})
          .register_comm_hook(hook);
      run.train(model, 3, [&](int r, int step) {
        return model.through({r % 2, 2, 3}, model.input(r, step)).sum();
      });
    });
  }
}

TEST_CASE("a hook that is registered after all-reduces were put off", "[comm-hooks]") {
  for (const Mesh& mesh : all_meshes()) {
    check_parity([&](Run& run) {
      Stack model;
      const ShardedModule root =
          run.shard(model, {.auto_wrap = wrap::by_type<nn::Linear>(), .mesh = mesh});
      for (int part = 0; part < 8; ++part) {
        if (part == 6) {
          root.register_comm_hook(hooks::reduce_scatter_hook);
        }
        const Tensor loss = run.mean([&](int r) { return model.loss(r, part); });
        root.set_requires_all_reduce(part % 2 == 1);
        loss.backward();
        root.set_requires_all_reduce(true);
      }
      run.observe(model);
    });
  }
}

TEST_CASE("the compressing hooks halve the bytes", "[comm-hooks]") {
  // A few roundings, each of half a unit in the format's last place.
  const auto [hook, tolerance] = GENERATE(table<CommHook, double>(
      {{hooks::fp16_compress_hook, 4.0 / 2048}, {hooks::bf16_compress_hook, 4.0 / 256}}));
  for (const Mesh& mesh : all_meshes()) {
    check_parity(
        [&](Run& run) {
          Stack model(3, 32);
          const ShardedModule root =
              run.shard(model, {.auto_wrap = wrap::by_type<nn::Linear>(), .mesh = mesh});
          const auto backward = [&] {
            model.zero_grad();
            run.mean([&](int r) { return model.loss(r, 0) * 30; }).backward();
          };
          const Stats plain = cost_of(backward);
          root.register_comm_hook(hook);
          const Stats compressed = cost_of(backward);
          run.observe(model);
          REQUIRE(compressed.reduce_scatter_bytes * 2 == plain.reduce_scatter_bytes);
          // fp16 also agrees on one number for each unit.
          REQUIRE(compressed.all_reduce_bytes <= (plain.all_reduce_bytes / 2) + (3L * 4));
          REQUIRE((plain.reduce_scatter_bytes + plain.all_reduce_bytes > 0 || ranks() == 1 ||
                   !run.sharded()));
        },
        {.dtype = at::kFloat, .tolerance = tolerance});
  }
}

TEST_CASE("fp16 compression neither overflows nor underflows", "[comm-hooks]") {
  const double size = GENERATE(6e4, 1e20, 1e-20, 0.0);
  nn::Linear layer(nn::LinearOptions(8, 8).bias(false));
  const ShardedModule unit = shard(layer);
  unit.register_comm_hook(hooks::fp16_compress_hook);
  unit.set_gradient_divide_factor(1);
  (layer->weight * size).sum().backward();
  const Tensor gradient = layer->parameters()[0].grad();
  REQUIRE(torch::allclose(gradient, torch::full_like(gradient, size * ranks()), 2e-3, 0));
}

// Stands in for one of many ranks that all have the same gradient.
class CrowdedBucket final : public GradBucket {
 public:
  [[nodiscard]] const Tensor& gradient() const override { return gradient_; }
  [[nodiscard]] std::string unit() const override { return ""; }
  [[nodiscard]] std::int64_t index() const override { return 0; }
  [[nodiscard]] int world_size() const override { return 4096; }
  [[nodiscard]] Tensor own_piece(const Tensor& flat) const override { return flat; }
  GradFuture reduce_scatter(const Tensor& flat) override { return all_reduce(flat); }
  GradFuture all_reduce(const Tensor& tensor) override { return tensor * world_size(); }
  GradFuture all_reduce_max(const Tensor& tensor) override { return tensor; }

 private:
  Tensor gradient_ = torch::tensor({-60000.0F, 1.0F});
};

TEST_CASE("fp16 compression on 4,096 ranks", "[comm-hooks]") {
  CrowdedBucket bucket;
  const Tensor expected = bucket.gradient() * 4096;
  REQUIRE(torch::allclose(hooks::fp16_compress_hook(bucket).wait(), expected, 1e-3));
}

TEST_CASE("a user's hook keeps state and finishes later", "[comm-hooks]") {
  check_parity([](Run& run) {
    Stack model(3);
    std::string order;
    const ShardedModule root = run.shard(model, {.auto_wrap = wrap::by_type<nn::Linear>()});
    root.register_comm_hook([&order, calls = 0](GradBucket& bucket) mutable {
      const std::string name = std::to_string(calls++) + bucket.unit().substr(11, 1);
      order += "+" + name;
      bucket.all_reduce(bucket.gradient().clone());  // Never waited for.
      return bucket.reduce_scatter(bucket.gradient() * 2).then([&order, name](const Tensor& sum) {
        order += "-" + name;
        return sum / 2;
      });
    });
    run.train(model, 1, [&](int r, int step) {
      const Tensor x = model.through({0, 1}, model.input(r, step));
      x.register_hook([&](const Tensor&) { order += '|'; });
      return model.through({2}, x).sum();
    });
    root.register_comm_hook({});
    run.train(model, 1, model.losses());
    REQUIRE((!run.sharded() || order == "+02|-02+11-11+20-20"));
  });
}

TEST_CASE("a hook that fails is reported with its unit", "[comm-hooks]") {
  const World own(own_groups());
  const auto [hook, message] = GENERATE(table<CommHook, std::string>({
      {[](GradBucket&) -> GradFuture { throw std::runtime_error("on purpose"); },
       "threw: on purpose"},
      {[](GradBucket&) { return GradFuture([]() -> Tensor { throw std::runtime_error("late"); }); },
       "threw: late"},
      {[](GradBucket& bucket) -> GradFuture { return bucket.gradient().narrow(0, 0, 1); },
       "returned shape [1]; expected"},
      {[](GradBucket&) -> GradFuture { return Tensor(); }, "returned no tensor"},
  }));
  Stack model(1);
  shard(model, {.auto_wrap = wrap::by_type<nn::Linear>(), .world = own}).register_comm_hook(hook);
  REQUIRE_THROWS_WITH(model.loss(rank(), 0).backward(),
                      ContainsSubstring("unit 'layer0'") && ContainsSubstring(message));
  REQUIRE_THROWS_AS(model.loss(rank(), 0), CommError);
  collectives::barrier(world());
}

TEST_CASE("a hook that comes back into the engine is refused", "[comm-hooks]") {
  const World own(own_groups());
  Stack model(1);
  shard(model, {.world = own}).register_comm_hook([&](GradBucket& bucket) -> GradFuture {
    return collectives::reduce_scatter(bucket.gradient(), collectives::ReduceOp::Sum, own);
  });
  REQUIRE_THROWS_WITH(model.loss(rank(), 0).backward(),
                      ContainsSubstring("only through its bucket"));
  collectives::barrier(world());
}

}  // namespace
}  // namespace fsdp::test

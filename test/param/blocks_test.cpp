// Parameters that are cut into blocks: along a `shard_dim`, or as a stack with too few rows.

#include "support/models.h"
#include "support/saved.h"

namespace fsdp::test {
namespace {

struct StackedExperts : nn::Module {
  StackedExperts(std::int64_t experts, std::int64_t rows, std::int64_t columns = 128)
      : weight(register_parameter("weight", torch::randn({experts, rows, columns}) / 10)),
        bias(register_parameter("bias", torch::randn({rows}))) {}

  [[nodiscard]] Tensor loss(int rank, int step) const {
    return (weight.view({-1, weight.size(2)})
                .mv(batch(rank, step, {weight.size(2)}))
                .view({-1, bias.size(0)}) +
            bias)
        .tanh()
        .square()
        .mean();
  }

  Tensor weight;
  Tensor bias;
};

ShardOptions along_dim(std::int64_t dim) {
  return {.shard_dim = [dim](const Tensor& p) { return p.dim() > dim ? dim : 0; }};
}

}  // namespace

TEST_CASE("a parameter trains when it is sharded along any dimension", "[blocks]") {
  for (const std::int64_t dim : {0, 1, 2}) {
    for (const Mesh& mesh : all_meshes()) {
      INFO("dim " << dim);
      check_parity([&](Run& run) {
        StackedExperts model(2, 24, 144);
        ShardOptions options = along_dim(dim);
        options.mesh = mesh;
        run.shard(model, options);
        const auto losses = [&](int r, int step) { return model.loss(r, step); };
        run.train(model, 2, losses);
        run.clip(model, 0.01);
        run.observe("a sum", model.parameters()[0].grad().sum(1));
        Muon muon({model.parameters()[0]}, MuonOptions(0.02).bfloat16(false));
        run.train(model, muon, 1, losses);
        optim::Adafactor adafactor(model.parameters());
        run.train(model, adafactor, 1, losses);
        {
          const torch::NoGradGuard no_grad;
          model.weight.select(1, 5).add_(1);
        }
        model.to(at::kFloat);
        model.to(at::kDouble);
        run.observe("rounded", model.parameters()[0].detach().mul(1000).round());
      });
    }
  }
}

TEST_CASE("a stack with fewer experts than ranks is shared evenly", "[blocks]") {
  StackedExperts model(1, 24);
  shard(model);
  REQUIRE(local_tensor(model.parameters()[0]).sizes() == at::IntArrayRef{1, 24 / ranks(), 128});

  const DeferredInit deferred;
  StackedExperts eight(8, 14336, 4096);
  const auto bytes = static_cast<double>(eight.weight.numel() + eight.bias.numel()) * 4;
  for (const int job : {28, 64, 1024}) {
    REQUIRE(static_cast<double>(estimate_memory(eight, {.ranks = job}).shards) * job <
            1.01 * bytes);
  }
}

TEST_CASE("blocks load from a checkpoint of rows, with 8-bit state", "[blocks]") {
  const SharedFolder folder;
  const auto train = [&](const ShardOptions& options, int first, int end) {
    seed(first);
    StackedExperts model(2, 24);
    shard(model, options);
    optim::AdamW8bit optimizer(model.parameters());
    if (first > 0) {
      load_checkpoint(folder / "run", model, optimizer);
    }
    for (int step = first; step < end; ++step) {
      optimizer.zero_grad();
      model.loss(0, step).backward();
      optimizer.step();
    }
    save_checkpoint(folder / "run", model, optimizer);
    return full_state_dict(model);
  };
  const StateDict unbroken = train({.mesh = {.shard = 1}}, 0, 3);
  train({.mesh = {.shard = 1}}, 0, 1);
  train(along_dim(1), 1, 2);
  require_same(train({}, 2, 3), unbroken, 1e-4);
}

TEST_CASE("a dimension that can't be cut is refused by name", "[blocks]") {
  StackedExperts model(2, 25, 144);
  require_disagreement([&] { shard(model, along_dim(1)); },
                       {"'weight' of shape [2, 25, 144] along dim 1"});

  StackedExperts other(2, 25, 144);
  shard(other, along_dim(2));
  optim::AdamW8bit optimizer(other.parameters());
  other.loss(rank(), 0).backward();
  require_disagreement([&] { optimizer.step(); }, {"AdamW8bit encodes whole rows", "'weight'"});
}

}  // namespace fsdp::test

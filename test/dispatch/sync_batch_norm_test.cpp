#include <catch2/generators/catch_generators.hpp>

#include "support/models.h"

namespace fsdp::test {
namespace {

// Plain, all ranks' inputs go through the model as one batch. Returns the mean of their losses.
Tensor joint_loss(Run& run, const PerRank& input, const std::function<Tensor(Tensor)>& forward) {
  std::vector<Tensor> inputs;
  std::vector<std::int64_t> counts(ranks());
  for (int r = 0; r < ranks(); ++r) {
    counts[r] = inputs.emplace_back(input(r)).size(0);
  }
  const Tensor output = forward(run.sharded() ? inputs[rank()] : torch::cat(inputs));
  return run.mean([&](int r) {
    return (run.sharded() ? output : output.split_with_sizes(counts)[r]).sin().sum();
  });
}

void observe_buffers(Run& run, const nn::Module& model) {
  for (const auto& buffer : model.named_buffers()) {
    run.observe(buffer.key(), buffer.value());
  }
}

TEST_CASE("synchronized BatchNorm, with batches of different sizes", "[sync_batch_norm]") {
  const auto options = GENERATE(nn::BatchNormOptions(3), nn::BatchNormOptions(3).affine(false),
                                nn::BatchNormOptions(3).momentum(std::nullopt),
                                nn::BatchNormOptions(3).track_running_stats(false));
  check_parity([&](Run& run) {
    nn::Sequential model(nn::Conv2d(2, 3, 2), nn::BatchNorm2d(options), nn::Tanh(), nn::Flatten(),
                         nn::Linear(12, 3), nn::BatchNorm1d(options));
    run.shard(model[0]);
    run.shard(model[1]);
    run.shard(model, {.sync_batch_norm = true});
    torch::optim::SGD optimizer = make_sgd(model);
    const auto forward = [&](const Tensor& x) { return model->forward(x); };
    for (int step = 0; step < 4; ++step) {
      // In one step, rank 1 has no samples.
      const auto input = [&](int r) {
        return batch(r, step, {r == 1 && step == 2 ? 0 : r + 2, 2, 3, 3}) + (3 * r);
      };
      optimizer.zero_grad();
      joint_loss(run, input, forward).backward();
      optimizer.step();
      run.observe(model);
      observe_buffers(run, *model);
    }
    model->eval();
    if (options.track_running_stats() && rank() == 0) {
      run.observe("an evaluation on one rank", forward(batch(0, 9, {2, 2, 3, 3})));
    }
    collectives::barrier(world());
  });
}

TEST_CASE("rank 0 samples alone in training mode", "[sync_batch_norm]") {
  const auto options = GENERATE(nn::BatchNormOptions(3),
                                nn::BatchNormOptions(3).affine(false).momentum(std::nullopt));
  check_parity([&](Run& run) {
    nn::Sequential model(nn::Linear(4, 3), nn::BatchNorm1d(options), nn::BatchNorm1d(options));
    run.shard_children(model, {.sync_batch_norm = true});
    const auto forward = [&](const Tensor& x) { return model->forward(x); };
    for (int step = 0; step < 3; ++step) {
      const auto input = [&](int r) { return batch(r, step, {3, 4}); };
      {
        const torch::NoGradGuard no_grad;
        joint_loss(run, input, forward);
      }
      joint_loss(run, input, forward).backward();
      run.observe("the running mean", model->named_buffers()["2.running_mean"]);
      run.observe("the running variance", model->named_buffers()["1.running_var"]);
      if (const torch::NoGradGuard no_grad; rank() == 0 || !run.sharded()) {
        const Tensor sample = forward(batch(0, 9, {5, 4}));
        run.observe("a sample", rank() == 0 ? sample : Tensor());
      } else {
        run.observe("a sample", {});
      }
      collectives::barrier(world());
    }
  });
}

TEST_CASE("a sample that could pass for a part of all ranks' batch is refused",
          "[sync_batch_norm]") {
  nn::BatchNorm1d norm(4);
  shard(norm, {.sync_batch_norm = true});
  const torch::NoGradGuard no_grad;
  norm(batch(rank(), 0, {3, 4}));
  require_disagreement(
      [&] { rank() == 0 ? void(norm(batch(0, 1, {3, 4}))) : collectives::barrier(world()); },
      {"rank 0 is synchronizing BatchNorm", "with gradients off"});
}

TEST_CASE("a gradient penalty through a synchronized, functional batch_norm", "[sync_batch_norm]") {
  check_parity([](Run& run) {
    Stack model(2);
    const Tensor gain = model.register_parameter("gain", torch::rand({6}));
    run.shard_children(model, {.sync_batch_norm = true});
    const auto critic = [&](const Tensor& x) {
      x.requires_grad_();
      const Tensor normed =
          torch::batch_norm(model.layers[0](x), gain, {}, {}, {}, true, 0, 1e-5, false);
      return torch::autograd::grad({model.layers[1](normed).tanh().sum()}, {x}, {}, true, true)[0];
    };
    for (int step = 0; step < 2; ++step) {
      joint_loss(run, [&](int r) { return model.input(r, step); }, critic).backward();
      run.observe(model);
    }
  });
}

TEST_CASE("synchronized statistics in single precision survive a large mean", "[sync_batch_norm]") {
  check_parity(
      [](Run& run) {
        nn::BatchNorm1d norm(nn::BatchNormOptions(4).momentum(1));
        run.shard(norm, {.sync_batch_norm = true});
        std::vector<Tensor> inputs;
        for (int r = 0; r < ranks(); ++r) {
          if (!run.sharded() || r == rank()) {
            inputs.push_back(batch(r, 0, {64, 4}) + 100);
          }
        }
        norm(torch::cat(inputs));
        observe_buffers(run, *norm);
      },
      kSinglePrecision);
}

TEST_CASE("without the option, statistics are each rank's own, and rank 0's are saved",
          "[sync_batch_norm]") {
  nn::BatchNorm1d norm(nn::BatchNormOptions(4).momentum(1));
  shard(norm);
  norm(batch(rank(), 0, {5, 4}));
  REQUIRE(torch::allclose(norm->running_mean, batch(rank(), 0, {5, 4}).mean(0), 1e-5, 1e-6));
  REQUIRE(torch::allclose(full_state_dict(norm)["running_mean"], batch(0, 0, {5, 4}).mean(0), 1e-5,
                          1e-6));
}

TEST_CASE("a BatchNorm that can't be synchronized is named", "[sync_batch_norm]") {
  const auto bare = nn::BatchNormOptions(4).affine(false);
  nn::Sequential model(nn::Linear(4, 4), nn::BatchNorm1d(bare),
                       nn::BatchNorm1d(nn::BatchNormOptions(bare).track_running_stats(false)));
  require_refusal([&] { shard(model, {.sync_batch_norm = true}); }, {"'2'", "track_running_stats"});
  shard(model, {.sync_batch_norm = true, .ignored_modules = {model[2]}});
  require_refusal([&] { model[1]->to(at::kDouble); }, {"synchronization of BatchNorm '1'"});
  model->to(world().device());
  require_disagreement(
      [&] {
        rank() == 0 ? void(model->forward(batch(0, 0, {3, 4}))) : collectives::barrier(world());
      },
      {"rank 0 is synchronizing BatchNorm '1' in forward"});
}

}  // namespace
}  // namespace fsdp::test

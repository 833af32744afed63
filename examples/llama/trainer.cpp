#include "llama/trainer.h"

#include <fmt/format.h>
#include <torch/utils.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <numbers>

#include "llama/adapters.h"
#include "llama/config.h"
#include "llama/optimizers.h"
#include "llama/tokens.h"

namespace llama {
namespace {

// Steps count from 1.
double rate_at(const Options& options, std::int64_t step) {
  if (step <= options.warmup) {
    return options.learning_rate * static_cast<double>(step) / static_cast<double>(options.warmup);
  }
  const double progress = static_cast<double>(step - options.warmup) /
                          static_cast<double>(options.steps - options.warmup);
  return options.learning_rate * (0.55 + (0.45 * std::cos(std::numbers::pi * progress)));
}

class Trainer {
 public:
  Trainer(Trainee trainee, TokenFile& tokens, const Options& options)
      : model_(trainee.model),
        logits_of_(std::move(trainee.logits_of)),
        initialize_(std::move(trainee.initialize)),
        tokens_(&tokens),
        options_(options),
        optimizers_(make_optimizers(*model_, options)),
        scaler_({.enabled = options.dtype == "fp16"}),
        state_{.models = {{"", *model_}}} {
    for (const auto& [name, optimizer] : optimizers_) {
      state_.optimizers.emplace(name, *optimizer);
      all_.emplace_back(*optimizer);
    }
  }

  // Returns the status to exit with.
  int run() {
    const std::int64_t done = load();
    const fsdp::StopSignal sigterm;
    for (std::int64_t step = done + 1; step <= options_.steps; ++step) {
      take_step(step);
      const bool stops = sigterm.requested();
      if (!options_.checkpoint_dir.empty() &&
          (stops || step % options_.checkpoint_every == 0 || step == options_.steps)) {
        fsdp::Values values = scaler_.state_dict();
        values.insert({{"windows", windows_taken_}, {"dtype", options_.dtype}});
        fsdp::save_checkpoint(options_.checkpoint_dir / fmt::format("step-{}", step), state_,
                              {.step = step, .values = values, .keep_last = 2});
      }
      if (stops) {
        say(fmt::format("stopped by SIGTERM after step {}", step));
        return 128 + SIGTERM;
      }
    }
    say(c10::str(fsdp::memory_report(*model_, all_)));
    if (!options_.export_dir.empty()) {
      export_model();
      say("exported to " + options_.export_dir.string());
    }
    return 0;
  }

 private:
  void say(const std::string& line) const {
    if (world_.rank() == 0) {
      std::cout << line << '\n' << std::flush;
    }
  }

  void export_model() const {
    if (options_.lora > 0) {
      export_adapters(*model_, options_.lora, options_.model, options_.export_dir);
      return;
    }
    fsdp::save_pretrained(options_.export_dir, *model_);
    if (world_.rank() == 0) {
      copy_companions(options_.model, options_.export_dir);
    }
  }

  // Gives the shards their first values. Returns the number of steps that are done.
  std::int64_t load() {
    const auto latest = options_.checkpoint_dir.empty()
                            ? std::nullopt
                            : fsdp::latest_checkpoint(options_.checkpoint_dir);
    if (!latest) {
      initialize_();
      fsdp::seed_ranks(options_.seed);
      return 0;
    }
    const fsdp::LoadedCheckpoint loaded = fsdp::load_checkpoint(*latest, state_);
    if (!loaded.values.contains("windows") || !loaded.values.contains("dtype")) {
      throw std::runtime_error(latest->string() + " is another program's checkpoint");
    }
    windows_taken_ = loaded.values.at("windows").toInt();
    if (loaded.values.at("dtype").toStringRef() == options_.dtype) {
      scaler_.load_state_dict(loaded.values);
    }
    say(fmt::format("resuming from {}, which {} rank(s) saved", latest->string(),
                    loaded.saved_ranks));
    return loaded.step.value_or(0);
  }

  // Every rank makes equally many backwards, so one that has no window left takes a weightless one.
  // Returns a value whose mean over the ranks is the batch's loss.
  torch::Tensor accumulate(const torch::Tensor& batch) {
    const std::int64_t at_once = options_.micro_batch * world_.size();
    const std::int64_t rounds = (options_.batch + at_once - 1) / at_once;
    const std::vector<torch::Tensor> parts = batch.tensor_split(rounds * world_.size());
    torch::Tensor total = torch::zeros({}, world_.device());
    for (std::int64_t round = 0; round < rounds; ++round) {
      const torch::Tensor& own = parts[(round * world_.size()) + world_.rank()];
      const double weight =
          static_cast<double>(own.size(0) * world_.size()) / static_cast<double>(options_.batch);
      const torch::Tensor windows = (weight > 0 ? own : batch.narrow(0, 0, 1)).to(world_.device());
      std::optional<fsdp::StepInBackward> stepping;
      if (options_.step_in_backward && round == rounds - 1) {
        stepping.emplace(*model_, all_);
      }
      const torch::Tensor logits = logits_of_(windows.slice(1, 0, -1));
      const torch::Tensor loss =
          torch::cross_entropy_loss(logits.flatten(0, 1), windows.slice(1, 1).flatten()) * weight;
      scaler_.scale(loss).backward();
      total += loss.detach();
    }
    return total;
  }

  // Returns what to say about it.
  std::string clip_and_update(std::int64_t step) {
    for (torch::optim::Optimizer& optimizer : all_) {
      scaler_.unscale(optimizer);
    }
    const auto norm = fsdp::clip_grad_norm(*model_, options_.max_grad_norm).item<double>();
    if (!std::isfinite(norm) && options_.dtype != "fp16") {
      throw std::runtime_error(fmt::format("the gradient's norm is {} in step {}", norm, step));
    }
    bool stepped = true;
    for (torch::optim::Optimizer& optimizer : all_) {
      stepped &= scaler_.step(optimizer);
    }
    scaler_.update();
    return fmt::format("  norm {:.3f}{}", norm, stepped ? "" : "  skipped: fp16 overflowed");
  }

  void take_step(std::int64_t step) {
    const auto start = std::chrono::steady_clock::now();
    for (torch::optim::Optimizer& optimizer : all_) {
      for (auto& group : optimizer.param_groups()) {
        group.options().set_lr(rate_at(options_, step));
      }
      optimizer.zero_grad();
    }
    const torch::Tensor own_loss = accumulate(tokens_->take(windows_taken_, options_.batch));
    windows_taken_ += options_.batch;
    const std::string update = options_.step_in_backward ? "" : clip_and_update(step);

    const auto loss = fsdp::mean_over_ranks(own_loss).item<double>();
    if (!std::isfinite(loss) && options_.dtype != "fp16") {
      throw std::runtime_error(fmt::format("the loss is {} in step {}", loss, step));
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    say(fmt::format("step {:>5}/{}  loss {:.6f}{}  {:.0f} tokens/s", step, options_.steps, loss,
                    update,
                    static_cast<double>(options_.batch * options_.context) / elapsed.count()));
  }

  fsdp::World world_ = fsdp::init();
  torch::nn::Module* model_;
  decltype(Trainee::logits_of) logits_of_;
  decltype(Trainee::initialize) initialize_;
  TokenFile* tokens_;
  Options options_;
  Optimizers optimizers_;
  fsdp::GradScaler scaler_;
  fsdp::TrainingState state_;
  std::vector<std::reference_wrapper<torch::optim::Optimizer>> all_;
  std::int64_t windows_taken_ = 0;
};

fsdp::ShardOptions sharding(const Trainee& trainee, const Options& options) {
  fsdp::ShardOptions shard{.auto_wrap = trainee.layers};
  if (options.dtype != "fp32") {
    shard.mp_policy = {.param_dtype = options.dtype == "bf16" ? torch::kBFloat16 : torch::kHalf,
                       .reduce_dtype = torch::kFloat,
                       .exempt_inputs = trainee.exempt_inputs};
  }
  if (options.quantize_communication) {
    shard.mp_policy.param_dtype = shard.mp_policy.param_dtype.value_or(torch::kFloat);
    shard.mp_policy.param_codec = shard.mp_policy.reduce_codec = fsdp::codecs::int8();
  }
  if (options.quantize_base) {  // Not the embedding and the head, which would lose too much.
    shard.auto_wrap = fsdp::wrap::custom(
        [layers = trainee.layers](const fsdp::wrap::Candidate& module, fsdp::ShardOptions& unit) {
          unit.mp_policy.frozen_codec = fsdp::codecs::nf4();
          return layers.selects(module, unit);
        });
  }
  if (options.offload) {
    shard.offload_policy = fsdp::CPUOffloadPolicy();
  }
  return shard;
}

}  // namespace

int fine_tune(const Trainee& trainee, const Options& options) {
  const fsdp::ShardOptions shard = sharding(trainee, options);
  if (options.estimate > 0) {
    std::cout << fsdp::estimate_memory(
        *trainee.model,
        {.ranks = options.estimate,
         .shard = shard,
         .optimizer_states =
             std::map<std::string, int>{{"adamw", 2}, {"muon", 1}}[options.optimizer],
         .through_call = trainee.through_call,
         .eight_bit_state = options.optimizer == "adamw8bit",
         .step_in_backward = options.step_in_backward});
    return 0;
  }
  TokenFile tokens(options.tokens, trainee.vocabulary, options.context,
                   options.in_order ? std::nullopt : std::optional(options.seed));
  if (!options.export_dir.empty()) {  // Before the work that a failure would lose.
    std::filesystem::create_directories(options.export_dir);
    (options.lora > 0 ? check_adapter_folder : check_export_folder)(options.export_dir);
  }
  fsdp::fully_shard(*trainee.model, shard);
  return Trainer(trainee, tokens, options).run();
}

}  // namespace llama

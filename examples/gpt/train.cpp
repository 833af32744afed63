// Trains a byte-level GPT on a text file or folder.   Run it with: fsdp-run -n 2 train-gpt [TEXT]

#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fsdp/fsdp.h>
#include <sys/resource.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <numbers>

#include "gpt/model.h"
#include "gpt/options.h"
#include "gpt/text.h"

namespace {

using Clock = std::chrono::steady_clock;
using fsdp::collectives::all_reduce;
using fsdp::collectives::ReduceOp;

constexpr double kMebibyte = 1024.0 * 1024.0;
constexpr int kStoppedBySigterm = 128 + SIGTERM;

void say(const fsdp::World& world, const std::string& line) {
  if (world.rank() == 0) {
    std::cout << line << '\n' << std::flush;
  }
}

torch::Tensor bytes_of(std::string text) {
  return torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte).clone();
}

// A shard keeps its parameter's number of dimensions, so the usual rule still picks the matrices.
fsdp::optim::AdamW make_optimizer(const gpt::Gpt& model) {
  std::vector<torch::Tensor> matrices;
  std::vector<torch::Tensor> others;
  for (const torch::Tensor& parameter : model.parameters()) {
    (parameter.dim() >= 2 ? matrices : others).push_back(parameter);
  }
  const auto decaying = [](double decay) {
    return std::make_unique<torch::optim::AdamWOptions>(
        torch::optim::AdamWOptions().betas({0.9, 0.95}).weight_decay(decay));
  };
  return fsdp::optim::AdamW(std::vector<torch::optim::OptimizerParamGroup>{
      {matrices, decaying(0.1)}, {others, decaying(0)}});
}

// A linear warm-up over a twentieth of the steps, under a cosine that falls to a tenth.
double learning_rate(const gpt::Options& options, std::int64_t step) {
  const double progress = static_cast<double>(step) / static_cast<double>(options.steps);
  return options.learning_rate * std::min(1.0, 20 * progress) *
         (0.55 + (0.45 * std::cos(std::numbers::pi * progress)));
}

// The largest of any rank: what libfsdp holds, and the whole process.
std::string memory_report(const fsdp::World& world) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const torch::Tensor peaks =
      all_reduce(torch::tensor({static_cast<double>(world.stats().peak_live_bytes) / kMebibyte,
                                static_cast<double>(usage.ru_maxrss) / 1024}),  // NOLINT(*-union-*)
                 ReduceOp::Max);
  return fmt::format("{:.1f} MiB a rank for weights and gradients, {:.0f} MiB in all",
                     peaks[0].item<double>(), peaks[1].item<double>());
}

// Returns the number of steps that are done.
std::int64_t resume(const fsdp::TrainingState& state, const gpt::Options& options,
                    const fsdp::World& world) {
  const auto loaded = options.checkpoint_dir.empty()
                          ? std::nullopt
                          : fsdp::load_latest_checkpoint(options.checkpoint_dir, state);
  if (!loaded) {
    return 0;
  }
  const std::int64_t step = loaded->step.value_or(0);
  const std::string place = loaded->from_memory
                                ? fmt::format("step {} in memory", step)
                                : (options.checkpoint_dir / fmt::format("step-{}", step)).string();
  say(world, fmt::format("resuming from {}, which {} rank(s) saved", place, loaded->saved_ranks));
  return step;
}

// All ranks draw the step's windows alike, and each takes its own. So a run is the same on any
// number of ranks. The result's mean over the ranks is the mean over the windows.
torch::Tensor own_loss(gpt::Gpt& model, const torch::Tensor& windows, const at::Generator& draws,
                       const gpt::Options& options, const fsdp::World& world) {
  const torch::Tensor picks = torch::randint(windows.size(0), {options.batch}, draws, torch::kLong)
                                  .tensor_split(world.size())[world.rank()];
  const double weight =
      static_cast<double>(picks.size(0) * world.size()) / static_cast<double>(options.batch);
  return model.loss(windows.index({picks}).to(world.device(), torch::kLong)) * weight;
}

// Returns false if a signal has ended it early.
bool train(gpt::Gpt& model, const torch::Tensor& text, const gpt::Options& options,
           const fsdp::World& world) {
  fsdp::optim::AdamW optimizer = make_optimizer(model);
  const torch::Tensor windows = text.unfold(0, options.context + 1, 1);
  const auto draws = at::detail::createCPUGenerator(options.seed);
  const fsdp::TrainingState state{
      .models = {{"", model}}, .optimizers = {{"", optimizer}}, .generators = {{"batches", draws}}};
  const fsdp::StopSignal sigterm;
  const std::int64_t done = resume(state, options, world);
  const std::int64_t report_every = std::clamp<std::int64_t>(options.steps / 14, 1, 100);

  std::vector<torch::Tensor> losses;
  fsdp::PendingSave saving;
  auto since = Clock::now();
  for (std::int64_t step = done + 1; step <= options.steps; ++step) {
    const torch::Tensor loss = own_loss(model, windows, draws, options, world);
    for (auto& group : optimizer.param_groups()) {
      group.options().set_lr(learning_rate(options, step));
    }
    optimizer.zero_grad();
    loss.backward();
    fsdp::clip_grad_norm(model, 1.0);
    optimizer.step();

    const bool stops = sigterm.requested();
    if (!options.checkpoint_dir.empty() &&
        (stops || step % options.checkpoint_every == 0 || step == options.steps)) {
      saving = fsdp::save_checkpoint_async(options.checkpoint_dir / fmt::format("step-{}", step),
                                           state, {.step = step, .keep_last = 3});
    } else if (options.memory_every > 0 && step % options.memory_every == 0) {
      saving = fsdp::save_checkpoint_in_memory(options.checkpoint_dir, state, {.step = step});
    }
    if (stops) {
      saving.wait();
      say(world, fmt::format("stopped by SIGTERM after step {}", step));
      return false;
    }
    losses.push_back(loss.detach());
    if (step % report_every == 0 || step == options.steps) {
      const auto mean = all_reduce(torch::stack(losses).mean(), ReduceOp::Mean).item<double>();
      const std::chrono::duration<double> elapsed = Clock::now() - since;
      const auto tokens = std::ssize(losses) * options.batch * options.context;
      say(world,
          fmt::format("step {:>5}/{}  loss {:.3f}  {:>6.0f} tokens/s  {}", step, options.steps,
                      mean, static_cast<double>(tokens) / elapsed.count(), memory_report(world)));
      losses.clear();
      since = Clock::now();
    }
  }
  return true;
}

// Each rank takes every Nth window, so some may have a batch more than others.
double held_out_loss(gpt::Gpt& model, const torch::Tensor& text, const gpt::Options& options,
                     const fsdp::World& world) {
  constexpr std::int64_t kMaxWindows = 1024;
  const torch::NoGradGuard no_grad;
  const torch::Tensor all = text.unfold(0, options.context + 1, options.context);
  const torch::Tensor windows = all.slice(0, 0, all.size(0), ((all.size(0) - 1) / kMaxWindows) + 1);
  const torch::Tensor own = windows.slice(0, world.rank(), windows.size(0), world.size());
  torch::Tensor total = torch::zeros({}, world.device());
  const std::int64_t at_once = options.batch / world.size();
  for (std::int64_t first = 0; first < own.size(0); first += at_once) {
    const torch::Tensor batch = own.slice(0, first, first + at_once);
    total += model.loss(batch.to(world.device(), torch::kLong)) * batch.size(0);
  }
  return all_reduce(total).item<double>() / static_cast<double>(windows.size(0));
}

std::string sample(gpt::Gpt& model, const gpt::Options& options, const fsdp::World& world) {
  constexpr double kTemperature = 0.7;
  const torch::NoGradGuard no_grad;
  const auto draws = at::detail::createCPUGenerator(options.seed);
  std::string text = options.prompt;
  for (std::int64_t i = 0; i < options.sample_bytes; ++i) {
    const torch::Tensor window = bytes_of(text).slice(0, -options.context).unsqueeze(0);
    const torch::Tensor logits = model.forward(window.to(world.device(), torch::kLong))[0][-1];
    const torch::Tensor odds = (logits / kTemperature).softmax(0).cpu();
    text += static_cast<char>(odds.multinomial(1, false, draws).item<int>());
  }
  // Control bytes would act on the terminal.
  std::ranges::replace_if(
      text, [](unsigned char c) { return std::iscntrl(c) != 0 && std::isspace(c) == 0; }, '?');
  return text;
}

int run(const gpt::Options& options) {
  const gpt::Text text = gpt::read_text(options.text, options.context + 1);
  const fsdp::World world = fsdp::init();
  if (options.batch < world.size()) {
    throw std::runtime_error(
        fmt::format("--batch is {}; expected at least one window for each of the {} ranks",
                    options.batch, world.size()));
  }

  torch::manual_seed(options.seed);
  gpt::Gpt model({.width = options.width, .blocks = options.blocks, .context = options.context});
  std::int64_t count = 0;
  for (const torch::Tensor& parameter : model.parameters()) {
    count += parameter.numel();
  }
  for (const auto& block : model.blocks) {
    fsdp::fully_shard(block);
  }
  fsdp::fully_shard(model);

  say(world, fmt::format("text: {} bytes to train on and {} held out, from {} file(s)",
                         text.training.size(), text.held_out.size(), text.files));
  say(world,
      fmt::format("model: {} parameters over {} rank(s) on {}, backend {}", count, world.size(),
                  c10::DeviceTypeName(world.device().type()), world.backend()));
  if (!train(model, bytes_of(text.training), options, world)) {
    return kStoppedBySigterm;
  }

  const double loss = held_out_loss(model, bytes_of(text.held_out), options, world);
  say(world,
      fmt::format("held-out loss {:.3f} ({:.2f} bits a byte)", loss, loss / std::numbers::ln2));
  say(world, "sample:\n" + sample(model, options, world));
  return 0;
}

}  // namespace

int main(int argc, char** argv) try {
  gpt::Options options;
  if (const auto status = gpt::parse_options(argc, argv, options)) {
    return *status;
  }
  return run(options);
} catch (const std::exception& error) {
  std::cerr << std::string("train-gpt: ") + error.what() + "\n";
  return 1;
}

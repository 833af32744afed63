// Programs drawn from a seed: the model, its units and their options, the loop, and each rank's
// path at each step.

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <random>

#include "support/models.h"
#include "support/scale.h"

namespace fsdp::test {
namespace {

class Dice {
 public:
  Dice(std::initializer_list<int> seeds) : seeds_(seeds), engine_(seeds_) {}

  int below(std::size_t count) { return static_cast<int>(engine_() % count); }
  bool one_in(int count) { return below(count) == 0; }

 private:
  std::seed_seq seeds_;
  std::mt19937 engine_;
};

constexpr std::int64_t kRandomWidth = 5;

struct Experts : nn::Module {
  explicit Experts(Dice& dice) : gain(register_parameter("gain", torch::ones({}))) {
    for (int i = dice.below(3); i >= 0; --i) {
      const auto options = nn::LinearOptions(kRandomWidth, kRandomWidth).bias(!dice.one_in(3));
      experts.emplace_back(register_module(std::to_string(i), nn::Linear(options)));
      experts.back()->weight.set_requires_grad(!dice.one_in(6));
    }
  }

  Tensor forward(const Tensor& x, int pick) {
    const Tensor y = experts[pick % experts.size()](x).tanh();
    return pick % 2 == 0 ? y : y * gain;
  }

  Tensor gain;
  std::vector<nn::Linear> experts;
};

class RandomProgram {
 public:
  RandomProgram(int seed, Run& run) : seed_(seed), run_(&run), dice_{seed} {
    for (int i = 2 + dice_.below(4); i > 0; --i) {
      blocks_.push_back(
          model_.register_module(std::to_string(i), std::make_shared<Experts>(dice_)));
    }
    if (dice_.one_in(4)) {
      blocks_.back()->register_module("shared",
                                      blocks_.back()->experts.emplace_back(blocks_[0]->experts[0]));
    }
    model_.register_parameter("loose", torch::ones({kRandomWidth}));  // No member holds it.
    shard();
  }

  void train() {
    torch::optim::SGD optimizer = make_sgd(model_);
    const auto step = [&] {
      if (clips_) {
        run_->sharded() ? void(clip_grad_norm(model_, 0.5))
                        : void(nn::utils::clip_grad_norm_(distinct_parameters(model_), 0.5));
      }
      optimizer.step();
      run_->observe(model_);
    };
    if (run_->sharded() && joins_) {
      const auto scope = join(step, {.divisor = divisor_, .world = world()});
      loop(optimizer, step);
    } else {
      loop(optimizer, step);
    }
  }

 private:
  void loop(torch::optim::SGD& optimizer, const std::function<void()>& step) {
    for (int pass = 0; pass < (run_->sharded() ? passes_of(rank()) : passes_); ++pass) {
      Dice dice{seed_, pass, 0, 0};
      if (pass % microbatches_ == 0) {
        optimizer.zero_grad(!dice.one_in(3));
      }
      const bool last = (pass + 1) % microbatches_ == 0;
      root_.set_requires_gradient_sync(last || dice.one_in(2));
      root_.set_requires_all_reduce(last || dice.one_in(2));
      backward(pass);
      if (last) {
        step();
      }
    }
  }

  ShardOptions draw_options() {
    const std::vector<Mesh> meshes = all_meshes();
    ShardOptions options{.mesh = meshes[dice_.below(meshes.size())],
                         .reshard_after_forward = !dice_.one_in(4)};
    if (dice_.one_in(4) && options.mesh.shard == 4) {
      options.reshard_after_forward = 2;
    }
    if (dice_.one_in(8)) {
      options.offload_policy = CPUOffloadPolicy();
    }
    return options;
  }

  void shard() {
    std::vector<std::pair<ModuleRef, ShardedModule>> units;
    for (const auto& block : blocks_) {
      const bool own_unit = dice_.one_in(3) && block != blocks_.back();
      if (const ShardOptions options = draw_options(); own_unit) {
        run_->shard(block->experts[0], options);
      }
      if (const ShardOptions options = draw_options(); !dice_.one_in(5)) {
        units.emplace_back(block, run_->shard(block, options));
      }
    }
    root_ = run_->shard(model_, draw_options());
    root_.set_reshard_after_backward(!dice_.one_in(5));
    const std::array<CommHook, 5> hooks{default_comm_hooks::reduce_scatter_hook,
                                        default_comm_hooks::all_reduce_hook};
    for (const auto& [block, unit] : units) {
      unit.register_comm_hook(hooks.at(dice_.below(hooks.size())));
      const ModuleRef& other = units[dice_.below(units.size())].first;
      if (const int kind = dice_.below(8); run_->sharded() && kind < 2) {
        kind == 0 ? unit.set_modules_to_forward_prefetch({other})
                  : unit.set_modules_to_backward_prefetch({other});
      }
    }
  }

  // One rank goes all the way.
  [[nodiscard]] int passes_of(int r) const {
    return !joins_ || r == seed_ % ranks() ? passes_ : Dice{seed_, r}.below(passes_ + 1);
  }

  void backward(int pass) {
    std::vector<Tensor> losses;
    for (int r = 0; r < ranks(); ++r) {
      if (run_->sharded() ? r == rank() : pass < passes_of(r)) {
        losses.push_back(loss(r, pass));
      }
    }
    const bool by_all = !run_->sharded() && divisor_ == JoinDivisor::AllRanks;
    (torch::stack(losses).sum() / (by_all ? ranks() : std::ssize(losses))).backward();
  }

  Tensor loss(int r, int pass) {
    Dice dice{seed_, r % distinct_paths_, pass / passes_a_path_};
    Tensor x = batch(r, pass, {3, kRandomWidth}).requires_grad_();
    for (int left = dice.below(7); left >= 0; --left) {
      const std::shared_ptr<Experts> block = blocks_[dice.below(blocks_.size())];
      const int pick = dice.below(12);
      const auto apply = [=](const Tensor& input) { return block->forward(input, pick); };
      switch (dice.below(left == 0 ? 6 : 8)) {
        case 0:
          x = call(*block, x, pick);
          break;
        case 1:
          x = activation_checkpoint(apply, x);
          break;
        case 2:
          x = checkpoint(apply, x);
          break;
        case 6:
          x = x + apply(x).detach();
          break;
        case 7: {
          const torch::NoGradGuard no_grad;
          apply(x);
          break;
        }
        default:
          x = apply(x);
      }
    }
    return (dice.one_in(2) ? x : x * model_.named_parameters(false)["loose"]).square().sum();
  }

  int seed_;
  Run* run_;
  Dice dice_;
  int microbatches_ = 1 + dice_.below(3);
  int passes_ = microbatches_ * (2 + dice_.below(microbatches_ == 1 ? 6 : 2));
  int passes_a_path_ = 1 + dice_.below(3);
  int distinct_paths_ = dice_.one_in(4) ? 2 : ranks();
  bool clips_ = dice_.one_in(3);
  bool joins_ = dice_.one_in(3);
  JoinDivisor divisor_ = dice_.one_in(3) ? JoinDivisor::AllRanks : JoinDivisor::ActiveRanks;
  nn::Module model_;
  std::vector<std::shared_ptr<Experts>> blocks_;
  ShardedModule root_;
};

TEST_CASE("a random program trains as in one process", "[generated]") {
  const int seed = GENERATE(range(0, seeds_or(16)));
  CAPTURE(seed);
  constexpr std::array<std::int64_t, 4> kBudgets{0, 0, 4096, kDefaultResidentBudget};
  world().set_resident_budget(kBudgets.at(seed % kBudgets.size()));
  check_parity([&](Run& run) { RandomProgram(seed, run).train(); });
  world().set_resident_budget(0);
}

}  // namespace
}  // namespace fsdp::test

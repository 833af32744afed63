#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <cmath>
#include <map>
#include <memory>
#include <ranges>

#include "optim/muon_plan.h"
#include "optim/own_rows.h"
#include "optim/shuffle.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

using optim::MuonOptions;

// Newton-Schulz iterations of a quintic that pushes every singular value towards 1.
at::Tensor orthogonalized(const at::Tensor& update, const MuonOptions& options) {
  constexpr std::array kQuintic{3.4445, -4.7750, 2.0315};
  const auto add_product = [&](const auto&... operands) {
    return update.dim() == 2 ? at::addmm(operands...) : at::baddbmm(operands...);
  };
  const bool is_tall = update.size(-2) > update.size(-1);
  at::Tensor x = is_tall ? update.mT() : update;
  x = x.div(at::linalg_vector_norm(x, 2, {-2, -1}, /*keepdim=*/true).clamp_min_(options.eps()));
  for (std::int64_t i = 0; i < options.ns_steps(); ++i) {
    const at::Tensor gram = x.matmul(x.mT());
    x = add_product(x, add_product(gram, gram, gram, kQuintic[1], kQuintic[2]), x, kQuintic[0], 1);
  }
  return is_tall ? x.mT() : x;
}

at::ScalarType update_dtype(const OwnRows& own, const MuonOptions& options) {
  return options.bfloat16() ? at::kBFloat16 : own.rows.scalar_type();
}

at::Tensor raw_update(const OwnRows& own, const MuonOptions& options) {
  const at::Tensor momentum = own.state_rows(0);
  return (options.nesterov() ? own.gradient.lerp(momentum, options.momentum()) : momentum)
      .to(update_dtype(own, options));
}

void apply_update(const OwnRows& own, const at::Tensor& update, const MuonOptions& options) {
  const auto rows = static_cast<double>(own.parameter.size(-2));
  const auto columns = static_cast<double>(own.parameter.size(-1));
  const double factor = options.match_rms_adamw() ? 0.2 * std::sqrt(std::max(rows, columns))
                                                  : std::sqrt(std::max(rows / columns, 1.0));
  own.rows.mul_(1 - (options.lr() * options.weight_decay()))
      .add_(update.to(own.rows.device()), -options.lr() * factor);
}

std::vector<MuonJob> jobs_for(std::span<const OwnRows> all) {
  std::vector<MuonJob> jobs;
  for (std::size_t number = 0; number < all.size(); ++number) {
    const at::Tensor& parameter = all[number].parameter;
    const Managed& shard = *all[number].shard;
    const MeshShape& mesh = shard.unit->groups().mesh;
    const auto [narrow, wide] = std::minmax({parameter.size(-2), parameter.size(-1)});
    const double cost = std::pow(narrow, 2) * static_cast<double>((2 * wide) + narrow);
    const bool is_stack = parameter.dim() == 3;
    std::map<std::int64_t, MuonJob> by_first_matrix;
    for (int holder = 0; holder < mesh.holders.size() && parameter.numel() > 0; ++holder) {
      if (Box box = shard.unit->part_of(shard.index, holder); box.cells() > 0) {
        const std::int64_t first = is_stack ? std::exchange(box.origin[0], 0) : 0;
        const double matrices = is_stack ? static_cast<double>(box.sizes[0]) : 1;
        by_first_matrix.try_emplace(first, MuonJob{number, &mesh, {}, cost * matrices})
            .first->second.holders.emplace_back(holder, box);
      }
    }
    std::ranges::move(std::views::values(by_first_matrix), std::back_inserter(jobs));
  }
  return jobs;
}

// One round's updates go to their owners, are orthogonalized, and come back.
class MuonRound {
 public:
  MuonRound(std::vector<MuonJob> jobs, std::span<const OwnRows> all, const MuonOptions& options,
            Meeting& meeting)
      : jobs_(std::move(jobs)), all_(all), options_(&options), meeting_(&meeting) {
    for (const MuonJob& job : jobs_) {
      const int copy = job.mesh->copies.index_of(job.owner);
      const at::Tensor& parameter = all_[job.parameter].parameter;
      const Box matrices{
          {0}, {parameter.dim() == 3 ? job.holders[0].second.sizes[0] : parameter.size(0)}};
      const at::Tensor& whole =
          wholes_.emplace_back(job.owner == rank() ? new_part(job, matrices) : at::Tensor());
      for (const auto& [holder, box] : job.holders) {
        const int sender = job.mesh->rank_of(copy, holder);
        if (sender == rank()) {
          inward_.send(job.owner, raw_update(all_[job.parameter], options));
        }
        if (whole.defined()) {
          inward_.receive(sender, box.in(whole));
        }
      }
    }
    inward_.start();
  }

  void orthogonalize() {
    inward_.finish();
    for (std::size_t i = 0; i < jobs_.size(); ++i) {
      const MuonJob& job = jobs_[i];
      const at::Tensor result =
          wholes_[i].defined() ? orthogonalized(wholes_[i], *options_) : at::Tensor();
      for (const auto& [holder, box] : job.holders) {
        for (int copy = 0; result.defined() && copy < job.mesh->copies.size(); ++copy) {
          outward_.send(job.mesh->rank_of(copy, holder), box.in(result));
        }
        if (job.mesh->holders.index_of(rank()) == holder) {
          updates_.emplace_back(job.parameter, new_part(job, box));
          outward_.receive(job.owner, updates_.back().second);
        }
      }
    }
    wholes_.clear();
    inward_ = Shuffle(*meeting_);
    outward_.start();
  }

  void finish() {
    outward_.finish();
    for (const auto& [parameter, update] : updates_) {
      apply_update(all_[parameter], update, *options_);
    }
  }

 private:
  [[nodiscard]] int rank() const { return meeting_->world().rank(); }

  [[nodiscard]] at::Tensor new_part(const MuonJob& job, const Box& box) const {
    const OwnRows& own = all_[job.parameter];
    return at::empty(box.shape_in(own.parameter.sizes()),
                     at::device(meeting_->memory().device()).dtype(update_dtype(own, *options_)));
  }

  std::vector<MuonJob> jobs_;
  std::span<const OwnRows> all_;
  const MuonOptions* options_;
  Meeting* meeting_;
  Shuffle inward_{*meeting_};
  Shuffle outward_{*meeting_};
  Tensors wholes_;  // For each job, if this rank is its owner.
  std::vector<std::pair<std::size_t, at::Tensor>> updates_;
};

// While the ranks work on one round, the next is on its way in, and the last on its way out.
void step_shards(std::span<const OwnRows> all, const MuonOptions& options, Meeting& meeting) {
  std::vector<std::vector<MuonJob>> plan = plan_muon(jobs_for(all), meeting.world().size());
  std::vector<std::unique_ptr<MuonRound>> rounds(plan.size());
  for (std::size_t i = 0; i < plan.size() + 2; ++i) {
    if (i < plan.size()) {
      rounds[i] = std::make_unique<MuonRound>(std::move(plan[i]), all, options, meeting);
    }
    if (i >= 1 && i <= plan.size()) {
      rounds[i - 1]->orthogonalize();
    }
    if (i >= 2) {
      std::exchange(rounds[i - 2], nullptr)->finish();
    }
  }
}

}  // namespace

void take_step(std::span<const StepEntry> entries, MuonOptions options) {
  if (!(std::min({options.lr(), options.weight_decay(), options.momentum()}) >= 0) ||
      options.ns_steps() < 0) {
    fail("Muon's lr, weight_decay, momentum and ns_steps must not be negative");
  }
  for (const StepEntry& entry : entries) {
    if (const at::Tensor& parameter = entry.parameter;
        parameter.dim() != 2 && parameter.dim() != 3) {
      const Managed* const shard = find_sharded(parameter);
      fail("Muon takes matrices and stacks of them, and {} has the shape {}. Give it to AdamW.",
           shard != nullptr ? shard->describe() : "a parameter", c10::str(parameter.sizes()));
    }
  }
  step_own_rows(entries, {"Muon", options.fields(), /*communicates=*/true},
                [&](std::span<const OwnRows> all, Meeting* meeting) {
                  for (const OwnRows& own : all) {
                    own.state_rows(0).lerp_(own.gradient, 1 - options.momentum());
                    if (meeting == nullptr) {
                      apply_update(own, orthogonalized(raw_update(own, options), options), options);
                    }
                  }
                  if (meeting != nullptr) {
                    step_shards(all, options, *meeting);
                  }
                });
}

}  // namespace fsdp::detail

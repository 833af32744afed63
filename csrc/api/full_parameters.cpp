#include <ATen/ops/stack.h>
#include <fsdp/full_parameters.h>
#include <torch/csrc/autograd/variable.h>

#include <exception>
#include <map>

#include "compat/module.h"
#include "dispatch/handle_ops/handle_write.h"
#include "module/records.h"
#include "module/sharded_parameters.h"
#include "support/fail.h"

namespace fsdp {

class FullParameters::Scope {
 public:
  Scope(torch::nn::Module& module, const FullParametersOptions& options)
      : writeback_(options.writeback) {
    const auto parameters = detail::sharded_parameters(module, "FullParameters");
    engine_ = parameters.engine;
    const auto record = detail::find_record(module);
    for (const auto& [tensor, managed] : parameters.entries) {
      const auto owner = managed != nullptr ? managed->unit->owner.lock() : nullptr;
      const auto is_owner = [&](const auto& unit) { return unit.lock() == owner; };
      if (owner && owner->unit().is_sliced() && !writeback_) {
        detail::fail_on(engine_->rank(),
                        "FullParameters can't discard writes to slice '{}'. Leave writeback on.",
                        managed->name());
      }
      // The handle of a slice is not the whole, so its entry stays the shard, which is.
      if (owner && !owner->unit().is_sliced() &&
          (options.recurse || (record && std::ranges::any_of(record->boundary, is_owner)))) {
        units_[owner->unit().id()].owner = owner;
      }
    }
    purpose_ = fmt::format("a FullParameters scope\nrecurse = {} and writeback = {}{}",
                           options.recurse, options.writeback, parameters.description);
    detail::Meeting meeting(*engine_, "entering " + purpose_);
    meeting.release_copies();
    for (auto& [id, lent] : units_) {
      lent.full = &meeting.lend(lent.owner->unit().exact());
      make_members_exact(lent.owner->unit());
    }
    module.apply([&](torch::nn::Module& child) { show_handles(child); });
  }

  [[nodiscard]] const std::shared_ptr<detail::Engine>& engine() const { return engine_; }

  // NOLINTNEXTLINE(bugprone-exception-escape): only a check on a count or a device can fail.
  ~Scope() {
    for (const auto& [entry, shard] : swapped_) {
      *entry = shard;
    }
    const compat::PlainScope plain;
    for (const auto& [member, rounded] : rounded_) {
      member.set_data(rounded);
    }
    for (const auto& [id, lent] : units_) {
      engine_->pager().take_back(lent.owner->unit().exact());
    }
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  void end() {
    if (std::uncaught_exceptions() > exceptions_ || !writeback_) {
      return;
    }
    detail::Meeting meeting(*engine_, "leaving " + purpose_);
    meeting.release_copies();
    for (const auto& [id, lent] : units_) {
      write_back(meeting, lent.owner->unit().exact(), *lent.full);
    }
  }

 private:
  struct Lent {
    std::shared_ptr<detail::UnitOwner> owner;
    const detail::Buffer* full = nullptr;
  };

  void make_members_exact(const detail::Unit& unit) {
    for (std::size_t index = 0; unit.exact_unit && index < unit.size(); ++index) {
      if (const at::Tensor exact = (*unit.exact_unit)[index].handle.lock();
          exact.defined() && !unit[index].decoded) {
        const at::Tensor member = unit[index].handle.lock();
        rounded_.emplace_back(member, member.variable_data());
        member.set_data(exact);
      }
    }
  }

  void show_handles(torch::nn::Module& module) {
    for (auto& entry : compat::parameter_table(module)) {
      const detail::Managed* const managed = detail::find_by_storage(entry.value());
      if (managed != nullptr && managed->role == detail::Role::Shard &&
          units_.contains(managed->unit->id())) {
        swapped_.emplace_back(&entry.value(),
                              std::exchange(entry.value(), managed->parameter().handle.lock()));
      }
    }
  }

  // The shards still hold the old values, so the scope needs no second copy of the model.
  static void write_back(detail::Meeting& meeting, const detail::Unit& unit,
                         const detail::Buffer& full) {
    const detail::Lease old = meeting.gather(unit);
    detail::Tensors differs;
    for (std::size_t index = 0; index < unit.size(); ++index) {
      differs.push_back(elements_of(unit, index, full).ne(elements_of(unit, index, *old)).any());
    }
    const at::Tensor anywhere = at::stack(differs).to(at::kInt);
    meeting.all_reduce(anywhere, c10d::ReduceOp::MAX);
    const at::Tensor changed = anywhere.cpu();
    for (std::size_t index = 0; index < unit.size(); ++index) {
      const at::Tensor handle = unit[index].handle.lock();
      if (changed[static_cast<std::int64_t>(index)].item<int>() != 0 && handle.defined()) {
        store_own_rows(unit, index,
                       detail::merge_writes(meeting, unit, elements_of(unit, index, *old),
                                            elements_of(unit, index, full)));
        torch::autograd::impl::bump_version(handle);  // A raw pointer didn't.
      }
    }
  }

  bool writeback_;
  int exceptions_ = std::uncaught_exceptions();
  std::shared_ptr<detail::Engine> engine_;
  std::string purpose_;
  std::map<detail::UnitId, Lent> units_;
  std::vector<std::pair<at::Tensor*, at::Tensor>> swapped_;
  std::vector<std::pair<at::Tensor, at::Tensor>> rounded_;  // Members, and what they were.
};

FullParameters::FullParameters(ModuleRef module, const FullParametersOptions& options)
    : scope_(std::make_unique<Scope>(*module, options)) {}

// NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): a failed write-back must not pass unseen.
FullParameters::~FullParameters() noexcept(false) {
  scope_->end();
  const auto engine = scope_->engine();  // NOLINT(performance-*): it must outlive the scope.
  scope_.reset();
  if (std::uncaught_exceptions() == 0) {
    engine->pager().resume_calls();
  }
}

}  // namespace fsdp

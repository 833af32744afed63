#include "runtime/paging.h"

#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "compat/leaves.h"
#include "runtime/deferred.h"
#include "runtime/engine.h"
#include "runtime/handle_write.h"
#include "runtime/shard_ops/rows.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

// Keeps the operands' units resident, and their memory in stream order, while an operator runs.
class Pins {
 public:
  Pins() = default;
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;

  ~Pins() {
    for (const auto& [managed, full] : pinned_) {
      managed->engine->end_use(*managed->unit);
    }
    for (Engine* const engine : local_) {
      engine->end_local();
    }
  }

  const Buffer& pin(const Managed& managed) {
    for (const auto& [other, full] : pinned_) {
      if (other->unit == managed.unit) {
        return *full;
      }
    }
    const Buffer& full = managed.engine->begin_use(*managed.unit);
    pinned_.emplace_back(&managed, &full);
    return full;
  }

  void touch(const Managed& managed, bool written) {
    const bool writes_shard = written && managed.role == Role::Shard;
    const bool known = std::ranges::find(local_, managed.engine.get()) != local_.end();
    if (!known || writes_shard) {
      managed.engine->begin_local(writes_shard);
    }
    if (!known) {
      local_.push_back(managed.engine.get());
    }
  }

  void await(const at::Tensor& tensor) {
    if (const auto engine = await_if_deferred(tensor)) {
      local_.push_back(engine.get());
    }
  }

 private:
  c10::SmallVector<std::pair<const Managed*, const Buffer*>, 2> pinned_;
  c10::SmallVector<Engine*, 1> local_;  // The operands keep them alive.
};

bool zeroes_all(const TrappedCall& call, const Operand& operand) {
  const Managed& managed = *operand.managed;
  return operand.has_role(Role::Gradient) && call.name().ends_with("zero_") &&
         operand.tensor.numel() == c10::multiply_integers(managed.unit->shard_sizes(managed.index));
}

// Under `no_sync` a `.grad` lacks part of its sum. It may be zeroed, and nothing else.
void check_reduced(const TrappedCall& call, const Operand& operand) {
  const Managed& managed = *operand.managed;
  const auto& unreduced = managed.parameter().unreduced_gradient;
  const at::Tensor grad = unreduced ? unreduced->lock() : at::Tensor();
  if (!grad.defined() || !grad.is_alias_of(operand.tensor)) {
    return;
  }
  if (!zeroes_all(call, operand)) {
    call.refuse(managed,
                "would miss what is not reduced yet. The last backward before this must run "
                "outside no_sync, with gradient sync and the all-reduce on.");
  }
  managed.engine->forget_unreduced(*managed.unit, managed.index);
}

// Most of a unit's shards are empty on any one rank, and an optimizer steps them all.
bool writes_nothing(const TrappedCall& call) {
  if (call.traits().kind != OpKind::ElementWise || call.operands().empty()) {
    return false;
  }
  const Operand& self = call.operands().front();
  return self.written && self.position < 0 && self.is_split() && self.tensor.numel() == 0 &&
         call.name().ends_with('_') && !call.is_recorded();
}

// A write to all of a parameter is as good as a load.
void check_values(const TrappedCall& call, const Operand& operand) {
  const Managed& managed = *operand.managed;
  Unit& unit = managed.unit->primary();
  if (!unit[managed.index].lacks_values) {
    return;
  }
  const bool is_all =
      managed.role == Role::Shard
          ? arrangement_of(operand.tensor, managed) != Arrangement::Scrambled
          : operand.tensor.numel() == c10::multiply_integers(unit[managed.index].sizes);
  if (!operand.written || !call.traits().overwrites || !is_all) {
    unit.require_values(managed.index);
  }
}

// Whole numbers are left out, since they may count this rank's rows.
std::uint64_t digest_of_numbers(const TrappedCall& call) {
  std::vector<std::uint64_t> bits;
  for (const c10::IValue& argument : call.arguments()) {
    for (const c10::IValue& value :
         argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      if (value.isDouble()) {
        bits.push_back(std::bit_cast<std::uint64_t>(value.toDouble()));
      }
    }
  }
  return stable_hash(bits);
}

// Under `fsdp::join` the ranks compare these. A derived tensor counts where it follows a shard or a
// gradient, as an average or a moment does, and not where it is a temporary.
void report_writes(const TrappedCall& call) {
  const auto is_source = [](const Operand& operand) {
    return operand.managed && !operand.has_role(Role::Handle) && !operand.has_role(Role::Derived);
  };
  if (!call.traits().writes || std::ranges::none_of(call.operands(), is_source)) {
    return;
  }
  std::optional<std::uint64_t> digest;
  const auto numbers = [&] { return digest ? *digest : digest.emplace(digest_of_numbers(call)); };
  for (const Operand& operand : call.operands()) {
    if (operand.written && operand.managed && !operand.has_role(Role::Handle)) {
      operand.managed->engine->joining().note_write(*operand.managed, zeroes_all(call, operand),
                                                    numbers);
    }
  }
}

void run_on_data(const TrappedCall& call) {
  for (const Operand& operand : call.operands()) {
    if (operand.has_role(Role::Handle) || operand.has_role(Role::Shard)) {
      check_values(call, operand);
    }
  }
  Pins use;
  std::vector<HandleWrite> writes;
  for (const Operand& operand : call.operands()) {
    if (operand.managed == nullptr) {
      use.await(operand.tensor);
    } else if (operand.has_role(Role::Gradient)) {
      check_reduced(call, operand);
    } else if (operand.has_role(Role::Handle)) {
      const Managed& managed = *operand.managed;
      const Buffer& full = use.pin(managed);
      if (operand.written && !managed.engine->is_lent(*managed.unit)) {
        writes.emplace_back(managed, full);
      }
    }
  }
  report_writes(call);
  // After the pins: a gather that began later would race with a write to a shard.
  for (const Operand& operand : call.operands()) {
    if (operand.managed && !operand.has_role(Role::Handle) && !operand.has_role(Role::Derived)) {
      use.touch(*operand.managed, operand.written);
    }
  }
  if (writes_nothing(call)) {
    call.operands().front().tensor.unsafeGetTensorImpl()->bump_version();
    call.finish_with(call.operands().front().tensor);
    return;
  }
  call.redispatch();
  for (HandleWrite& write : writes) {
    write.commit(/*from_rank_0=*/call.traits().random);
  }
}

// Once the operator's own pins are gone.
void follow_up(const TrappedCall& call, const Operand& operand) {
  const Managed& managed = *operand.managed;
  if (managed.role == Role::Handle && c10::GradMode::is_enabled()) {
    compat::share_accumulator(managed.parameter().handle.lock());
  }
  if (!operand.written) {
    return;
  }
  if (managed.role == Role::Handle || managed.role == Role::Shard) {
    managed.unit->primary()[managed.index].note_values();
    managed.engine->resume_calls();
  } else if (managed.role == Role::Replicated && call.traits().random) {
    share_random_fill(managed);
  }
}

}  // namespace

void run_paged(const TrappedCall& call) {
  if (call.traits().kind == OpKind::View || call.traits().kind == OpKind::Like) {
    call.redispatch();
    return;
  }
  run_on_data(call);
  for (const Operand& operand : call.operands()) {
    if (operand.managed != nullptr) {
      follow_up(call, operand);
    }
  }
}

}  // namespace fsdp::detail

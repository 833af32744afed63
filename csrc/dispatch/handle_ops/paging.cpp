#include "dispatch/handle_ops/paging.h"

#include <c10/core/GradMode.h>

#include <utility>
#include <vector>

#include "collectives/async_result.h"
#include "compat/leaves.h"
#include "dispatch/handle_ops/handle_write.h"
#include "engine/engine.h"

namespace fsdp::detail {
namespace {

// Keeps the operands' units resident, and their memory in stream order, while an operator runs.
class Pins {
 public:
  Pins() = default;
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): only a check on a count or a device can fail.
  ~Pins() {
    for (compat::BorrowedStorage* const storage : opened_) {
      storage->add_users(-1);
    }
    for (const auto& [managed, full] : pinned_) {
      managed->engine->pager().end_use(*managed->unit);
    }
    for (Engine* const engine : awaited_) {
      engine->pager().end_local();
    }
  }

  const Buffer& pin(const Operand& operand) {
    const Managed& managed = *operand.managed;
    opened_.emplace_back(&storage_of(operand.tensor))->add_users(1);
    for (const auto& [other, full] : pinned_) {
      if (other->unit == managed.unit) {
        return *full;
      }
    }
    const Buffer& full = managed.engine->pager().begin_use(*managed.unit);
    pinned_.emplace_back(&managed, &full);
    return full;
  }

  void await(const at::Tensor& tensor) {
    if (const auto engine = wait_for_values(tensor)) {
      awaited_.push_back(engine.get());
    }
  }

 private:
  // The operands keep all of these alive.
  c10::SmallVector<compat::BorrowedStorage*, 2> opened_;
  c10::SmallVector<std::pair<const Managed*, const Buffer*>, 2> pinned_;
  c10::SmallVector<Engine*, 1> awaited_;
};

// A write to all of a parameter is as good as a load.
void check_values(const TrappedCall& call, const Operand& operand) {
  if (operand.written && call.traits().random && operand.managed->unit->is_sliced()) {
    call.refuse(
        *operand.managed,
        "would fill only this rank's slice, with the wrong fan-in and perhaps the same draws "
        "as every other slice. Initialize its entry of parameters(), which is the whole.");
  }
  if (!operand.written || !call.traits().overwrites ||
      operand.tensor.nbytes() != operand.tensor.storage().nbytes()) {
    operand.managed->unit->primary().require_values(operand.managed->index);
  }
}

void run_pinned(const TrappedCall& call) {
  for (const Operand& operand : call.operands()) {
    if (operand.managed != nullptr) {
      check_values(call, operand);
      refuse_if_final(operand.managed->unit->primary(), operand.managed->index);
    }
  }
  Pins use;
  std::vector<HandleWrite> writes;
  for (const Operand& operand : call.operands()) {
    if (operand.managed == nullptr) {
      use.await(operand.tensor);
    } else if (const Buffer& full = use.pin(operand);
               operand.written &&
               !operand.managed->engine->pager().is_lent(*operand.managed->unit)) {
      writes.emplace_back(*operand.managed, full);
    }
  }
  call.redispatch();
  for (HandleWrite& write : writes) {
    write.commit(/*from_rank_0=*/call.traits().random);
  }
}

// Once the operator's own pins are gone.
void follow_up(const Operand& operand) {
  const Managed& managed = *operand.managed;
  if (c10::GradMode::is_enabled() && operand.tensor.requires_grad()) {
    compat::share_accumulator(managed.parameter().handle.lock());
    managed.engine->backward().note_recorded_use(managed);
  }
  if (operand.written) {
    managed.unit->primary()[managed.index].note_values();
    managed.engine->pager().resume_calls();
  }
}

}  // namespace

void run_paged(const TrappedCall& call) {
  if (call.traits().kind == OpKind::View || call.traits().kind == OpKind::Like) {
    call.redispatch();
    return;
  }
  run_pinned(call);
  for (const Operand& operand : call.operands()) {
    if (operand.managed != nullptr) {
      follow_up(operand);
    }
  }
}

}  // namespace fsdp::detail

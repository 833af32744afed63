#include "dispatch/shard_ops/row_access.h"

#include <algorithm>

#include "compat/aliasing.h"
#include "engine/engine.h"
#include "support/fail.h"
#include "support/hash.h"

namespace fsdp::detail {

// Loads and writes to handles leave a shard's own history as it is.
std::uint64_t history_of(const Managed& managed) {
  return hash_together(
      managed.contents.history.digest, managed.unit->id(), managed.index,
      managed.role == Role::Shard ? managed.engine->agreement().writes().rewrites() : -1);
}

RowAccess::~RowAccess() {
  for (Engine* const engine : engines_) {
    engine->pager().end_local();
  }
}

void RowAccess::open(const at::Tensor& tensor, const Managed& managed, Touch touch,
                     std::string_view what) {
  if (managed.role == Role::Derived) {
    return;  // It is not the engine's memory.
  }
  Engine& engine = *managed.engine;
  if (managed.contents.is_consumed) {
    touch == Touch::Zero ? restore_as_zeros(tensor) : refuse_if_consumed(tensor, what);
  }
  const auto& unreduced = managed.parameter().unreduced_gradient;
  if (managed.role == Role::Shard && touch < Touch::Overwrite) {
    managed.unit->require_values(managed.index);
  } else if (const at::Tensor grad = unreduced ? unreduced->lock() : at::Tensor();
             grad.defined() && compat::share_storage(grad, tensor)) {
    // Under `no_sync` a `.grad` lacks part of its sum. It may be zeroed, and nothing else.
    if (touch != Touch::Zero) {
      fail_on(engine.rank(),
              "{} on {} would miss what is not reduced yet. The last backward before this must run "
              "outside no_sync, with gradient sync and the all-reduce on.",
              what, managed.describe());
    }
    engine.backward().forget_unreduced(*managed.unit, managed.index);
  }
  const bool writes_shard = touch != Touch::Read && managed.role == Role::Shard;
  if (writes_shard && engine.agreement().is_stepping()) {
    engine.backward().require_own_step(managed);
  }
  const bool known = std::ranges::find(engines_, &engine) != engines_.end();
  if (!known || writes_shard) {
    engine.pager().begin_local(writes_shard);
  }
  if (!known) {
    engines_.push_back(&engine);
  }
}

void finish_write(const at::Tensor& tensor, const Managed& managed,
                  const std::optional<History>& history) {
  tensor.unsafeGetTensorImpl()->bump_version();
  managed.contents.formula.reset();
  if (history) {
    WriteLog& log = managed.engine->agreement().writes().log();
    log.note_factors(managed.place(), history->factors);
    if (managed.role == Role::Shard) {
      log.note(managed.place(), history->digest);
    }
    managed.contents.history = {history->digest};
  }
  if (managed.role == Role::Shard) {
    (*managed.unit)[managed.index].note_values();
    managed.engine->pager().resume_calls();
  }
}

}  // namespace fsdp::detail

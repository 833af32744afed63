#include <fsdp/deferred_init.h>

#include "dispatch/trap.h"
#include "state/model_state.h"
#include "state/session.h"
#include "tape/tape.h"

namespace fsdp {
namespace {

void initialize_shard(detail::Session& session, const detail::Managed& managed) {
  detail::Parameter& parameter = (*managed.unit)[managed.index];
  at::Tensor whole;
  // Every rank makes it, so that its generators go on as if it had built the model.
  session.peers().together([&] {
    if (!parameter.recipe) {
      managed.unit->require_values(managed.index);
    }
    whole = parameter.recipe->make().to(session.device()).contiguous();
  });
  session.meeting().broadcast(*managed.unit->groups().peers, whole);
  managed.unit->store(managed.index, managed.unit->stored().box(managed.index).in(whole));
  parameter.note_values();
}

}  // namespace

DeferredInit::DeferredInit() : trapped_(compat::kTrapKey) {
  detail::install_trap();
}

void materialize(ModuleRef module) {
  // This sees to all tensors that are in no unit.
  const detail::ModelState model =
      detail::any_model_state(*module, "materialize", detail::Intent::Load);
  detail::Session session(model.engine, "calling materialize" + model.description);
  session.finish_by_writing([&] {
    for (const detail::Item& item : model.items) {
      const detail::Managed* const managed = detail::find_by_storage(item.tensor);
      if (managed != nullptr && managed->parameter().lacks_values) {
        initialize_shard(session, *managed);
      }
    }
    detail::Tape::settle_all();
  });
}

}  // namespace fsdp

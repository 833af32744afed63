#pragma once

// The trap while a `DeferredInit` guard lives, when it sees every operator of the thread.

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <fsdp/annotations.h>

#include "dispatch/call/trapped_call.h"

namespace fsdp::detail {

inline bool is_deferring() {
  return c10::impl::tls_is_dispatch_key_included(annotations::kManagedTensor);
}

/// Puts the operator on the tape if it draws random numbers, or makes, writes or reads a large or a
/// withheld tensor. Any other runs at once, as does one whose result's shape needs its values.
void run_deferred(const TrappedCall& call);

}  // namespace fsdp::detail

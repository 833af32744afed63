#pragma once

// What ranks compare, to know that they apply one and the same operator to their rows.

#include <string>

#include "dispatch/call/trapped_call.h"

namespace fsdp::detail {

/// A meeting's purpose for this call. With `values`, it covers those of the plain operands too.
std::string purpose_of(const TrappedCall& call, bool values = false);

/// The same for other work on a sharded tensor. `what` completes "rank 0 is calling".
std::string purpose_of(std::string_view what, const Managed& managed);

/// Of the operator and the numbers that it was given.
std::uint64_t digest_of_call(const TrappedCall& call);

/// The first operand that is.
const Managed& first_sharded(const TrappedCall& call);

}  // namespace fsdp::detail

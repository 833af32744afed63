#pragma once

// A shard's `sizes()` are those of its rows, and reading them passes no dispatcher. What a program
// computes from them shows only in the arguments that it goes on to pass, so the ranks compare
// those.

#include "runtime/trapped_call.h"

namespace fsdp::detail {

/// Whether an argument may have been computed from the number of the shard's rows: the deviation
/// of a random fill, an index, a count.
bool may_depend_on_rows(const TrappedCall& call);

/// For a view that autograd records, as in a forward, where the ranks can't meet to compare.
void refuse_view_by_own_rows(const TrappedCall& call);

/// A meeting. Throws on every rank unless all make this call, with arguments that one process
/// would have too.
void require_agreement(const TrappedCall& call);

/// Throws for a plain tensor that an element-wise operator would have to take for a shard's rows.
void refuse_plain_rows(const TrappedCall& call);

/// The first line of the meeting's purpose.
std::string purpose_of(const TrappedCall& call, const Managed& managed);

}  // namespace fsdp::detail

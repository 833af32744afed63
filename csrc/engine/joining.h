#pragma once

// The engine's side of `fsdp::join`, for ranks that run out of batches at different times.
//
// A rank that has come to the end of the scope waits for the others' next meeting, and takes part
// in it: in a backward with no gradients, in an all-reduce with a value that changes nothing, and
// in any other by running its step callback. Inside the scope the start of a backward and the first
// write to a weight after it are meetings too, so that it misses neither.
//
// An all-reduce may belong to the others' loop or to their step. After a backward this rank starts
// its callback to find out: if the callback makes the same all-reduce, that is the answer.

#include <cstdint>
#include <functional>

#include "engine/engine.h"

namespace fsdp::detail {

void enter_join(Engine& engine, bool divides_by_active);

/// Serves the others until all have joined. `step` may be empty.
void serve_active_ranks(Engine& engine, const std::function<void()>& step);

void leave_join(Engine& engine) noexcept;

/// Before a write to a sharded tensor, with the digest of its new `History`. Outside the scope it
/// does nothing.
void note_write_in_join(const Managed& managed, bool zeroes, std::uint64_t history);

}  // namespace fsdp::detail

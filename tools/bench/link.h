#pragma once

// Groups with no other ranks behind them, for rank 0 of a job that is only imagined.

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace bench {

/// c10d's own fake group.
c10::intrusive_ptr<c10d::Backend> fake_group(int size);

/// A fake group whose gathers and reductions queue for one link. Each takes a latency, and the time
/// that its bytes need, while the CPU is free. No data moves.
c10::intrusive_ptr<c10d::Backend> slow_group(int size);

}  // namespace bench

// Python calls these through ctypes.
extern "C" {

/// Registers a process group named "slow" around a `slow_group`.
void register_slow_group(int size);

void set_link_bandwidth(double bytes_a_second);

/// How long the link has been busy since the last call.
double take_link_seconds();
}

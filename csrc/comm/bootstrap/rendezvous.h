#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <functional>
#include <string>

namespace fsdp::detail {

using Store = c10::intrusive_ptr<c10d::Store>;
using Deadline = std::chrono::steady_clock::time_point;

struct Rendezvous {
  /// A part of the store that no earlier attempt has used. Under torchrun the store outlives the
  /// ranks, and the hosts count their restarts apart.
  Store store;
  bool single_host = true;
};

/// Waits until every rank has called it, or throws with those that haven't.
Rendezvous rendezvous(const Store& store, int rank, int size, Deadline deadline);

/// Runs work on a store, whose calls never return if its server is frozen. A moment after the
/// deadline it throws, and leaves the work behind, which must therefore own all that it uses.
void within(Deadline deadline, const std::string& server, std::function<void()> work);

}  // namespace fsdp::detail

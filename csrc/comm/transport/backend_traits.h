#pragma once

// What each kind of c10d backend can do. c10d's own interface doesn't say, so this table goes by a
// backend's name, and the code that uses a group asks the table. The defaults suit one that we know
// nothing of.

#include <ATen/core/Tensor.h>

#include <functional>
#include <string_view>

#include "compat/backends.h"

namespace fsdp::detail {

struct BackendTraits {
  /// Its collectives are kernels, as NCCL's are. They take no CPU tensors, and wait for a dead peer
  /// until their communicator is aborted.
  bool runs_on_device = false;
  /// The ranks on one host map one another's buffers, if those come from its `allocateTensor`.
  bool shares_memory = false;
  /// So do all its ranks, and its all-gather is the quickest way to exchange a few words.
  bool is_on_one_host = false;
  /// On the CPU, `send` and `recv` between all pairs beat its own all-gather and reduce-scatter.
  bool prefers_pairwise = false;
  /// A wait for one of its sends or receives can't be polled.
  bool has_blocking_waits = false;
  /// `GroupMaker` can make further groups of its kind from a store.
  bool can_be_made = false;
  /// Its options hold a timeout that covers the host's waits.
  bool has_host_timeout = false;
  /// It only pretends to have other ranks.
  bool is_fake = false;

  /// Whether it sums in its own code, and can then read one dtype and write the other.
  bool (*can_sum)(at::ScalarType from, at::ScalarType to) = [](at::ScalarType, at::ScalarType) {
    return false;
  };
  /// For a dtype that it can sum: scales a contiguous tensor into memory that peers read next.
  void (*copy_for_peers)(const at::Tensor& source, double scale, void* target) = nullptr;
  /// If it shares memory: returns a test for a later forked child, to which its buffers are closed.
  std::function<bool()> (*make_fork_test)() = nullptr;
  /// Makes every wait on a CPU group throw. Any thread may call it.
  void (*break_waits)(c10d::Backend& backend) = [](c10d::Backend&) {};
};

const BackendTraits& traits_of_backend(std::string_view name);

/// The backend may be null.
const BackendTraits& traits_of(const compat::Backend& backend);

}  // namespace fsdp::detail

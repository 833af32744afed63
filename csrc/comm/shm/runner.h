#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <cstdint>
#include <memory>
#include <vector>

#include "comm/shm/ring.h"
#include "compat/backends.h"

namespace fsdp::shm {

/// Carries out the collectives of one group, in the order in which they start. Any thread may call.
class Runner {
 public:
  /// The tensors are contiguous and on the CPU. They may be the same, or one a piece of the other.
  struct Call {
    Collective collective;
    at::Tensor input;
    at::Tensor output;
  };

  virtual ~Runner() = default;

  /// The result stands for all of them.
  virtual c10::intrusive_ptr<c10d::Work> start(std::vector<Call> calls) = 0;

  /// Of the group's ranks on this host.
  [[nodiscard]] virtual Ring& ring() = 0;
};

/// For a group whose ranks are all in the ring.
std::shared_ptr<Runner> run_on_one_host(std::unique_ptr<Ring> ring);

/// For one whose hosts talk over Gloo. `hosts` gives each rank's, numbered from 0, and the ring has
/// those of this rank's host in their order.
std::shared_ptr<Runner> run_on_two_levels(std::unique_ptr<Ring> ring, compat::Backend gloo,
                                          std::vector<int> hosts);

inline char* address_of(const at::Tensor& tensor) {
  return static_cast<char*>(tensor.data_ptr());
}

inline std::int64_t length_of(const at::Tensor& tensor) {
  return static_cast<std::int64_t>(tensor.nbytes());
}

}  // namespace fsdp::shm

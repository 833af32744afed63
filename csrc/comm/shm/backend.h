#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <memory>
#include <vector>

#include "comm/shm/ring.h"

namespace fsdp::shm {

inline constexpr const char* kName = "shm";
inline constexpr const char* kTwoLevelName = "shm+gloo";

/// A c10d backend for contiguous CPU tensors: all-gather, reduce-scatter, all-reduce and broadcast.
/// It works straight on tensors from its `allocateTensor`, and on copies of others. A
/// reduce-scatter may write a wider dtype than it reads. `send` and `recv` go to the Gloo group of
/// the same ranks, as does what passes between hosts. `hosts` gives each rank's, numbered from 0.
c10::intrusive_ptr<c10d::Backend> make_backend(std::unique_ptr<Ring> ring,
                                               const c10::intrusive_ptr<c10d::Backend>& gloo,
                                               std::vector<int> hosts);

}  // namespace fsdp::shm

#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <memory>

#include "comm/shm/ring.h"

namespace fsdp::shm {

inline constexpr const char* kName = "shm";

/// A c10d backend for contiguous CPU tensors: all-gather, reduce-scatter, all-reduce and broadcast.
/// It works straight on tensors from its `allocateTensor`, and on copies of others. A
/// reduce-scatter may write a wider dtype than it reads. `send` and `recv` go to the Gloo group of
/// the same ranks.
c10::intrusive_ptr<c10d::Backend> make_backend(std::unique_ptr<Ring> ring,
                                               c10::intrusive_ptr<c10d::Backend> gloo);

}  // namespace fsdp::shm

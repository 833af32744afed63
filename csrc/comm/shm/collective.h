#pragma once

// What a collective does to memory, cut into *tasks* that any rank can do in any order. Each rank
// has a *share* of them: those that write its output, or in an all-reduce its part of everyone's.

#include <c10/core/ScalarType.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include <cstdint>
#include <span>
#include <string>

namespace fsdp::shm {

/// One rank's memory for it, at this process's addresses.
struct Buffers {
  char* input = nullptr;
  char* output = nullptr;
};

/// A collective may have several, if together they make just one task. It then does the same to
/// each, and the ranks meet only once for them all.
struct Segment {
  std::int64_t count = 0;
  Buffers buffers{};
};

inline constexpr std::size_t kMaxSegments = 32;

/// The same on every rank. It lies in shared memory as these bytes.
struct Collective {
  enum class Kind : std::uint8_t { AllGather, ReduceScatter, AllReduce, Broadcast };

  Kind kind = Kind::AllGather;
  std::int64_t count = 0;              ///< Of one piece, or of the tensor if it has no pieces.
  c10::ScalarType dtype = c10::kByte;  ///< What only copies has bytes.
  c10::ScalarType output_dtype = c10::kByte;
  c10d::ReduceOp::RedOpType op = c10d::ReduceOp::SUM;
  int root = 0;

  bool operator==(const Collective&) const = default;

  /// Throws if the operation is not defined for the dtypes.
  void check() const;
  [[nodiscard]] std::string describe() const;

  [[nodiscard]] std::int64_t tasks_in_share(int ranks) const;
  void do_task(std::span<const Buffers> ranks, int owner, std::int64_t task) const;
};

/// Combines that many elements of the terms by the operation, and divides an average by `ranks`.
/// Only the first term may be the total too.
void reduce(const Collective& call, std::span<const char* const> terms, std::int64_t elements,
            char* total, std::int64_t ranks);

}  // namespace fsdp::shm

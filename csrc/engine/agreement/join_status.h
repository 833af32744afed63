#pragma once

// What the ranks inside `fsdp::join` tell those that have joined, so that these can keep up.

#include <array>
#include <cstdint>
#include <string>

#include "engine/agreement/meeting_kind.h"

namespace fsdp::detail {

enum class GradientState : char {
  Absent = 'a',
  Zeroed = 'z',
  Live = 'l',
  Foreign = 'f',  ///< The program has assigned a tensor of its own.
};

struct JoinStatus {
  bool follows = false;  ///< The rank has joined, and the others have needed it since.
  MeetingKind kind = MeetingKind::Other;
  std::uint64_t writes = 0;  ///< A digest of those to shards and gradients since the last backward.

  // Letters, in the order of the units. Left empty for the end of a backward.
  std::string reductions{};  ///< A unit's `sync` and `all_reduce`, as two bits of a digit.
  std::string gradients{};   ///< A GradientState for each parameter.
  std::string trains{};      ///< Its `requires_grad`, as a digit.

  /// For `MeetingKind::AllReduce`: the meeting's purpose and payload, which is the c10d operation,
  /// the dtype and the number of elements.
  std::string purpose{};
  std::array<std::int64_t, 3> reduction{};

  [[nodiscard]] std::string encode() const;
  static JoinStatus decode(const std::string& text);
};

}  // namespace fsdp::detail

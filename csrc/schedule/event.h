#pragma once

#include <compare>
#include <cstdint>
#include <vector>

namespace fsdp::detail {

/// Units are numbered in the order of their `fully_shard` calls, which all ranks share.
using UnitId = std::int32_t;

/// What a rank's program needs of a unit. The first three are *uses*: they need it resident.
/// `Scatter` is a reduction that leaves out the all-reduce between a mesh's copies.
enum class Need : std::uint8_t { Infer, Forward, Backward, Reduce, Scatter, Reshard };

struct Event {
  Need need = Need::Infer;
  UnitId unit = 0;

  [[nodiscard]] bool is_use() const { return need <= Need::Backward; }

  [[nodiscard]] std::int64_t encode() const {
    return (static_cast<std::int64_t>(unit) * kNeeds) + static_cast<std::int64_t>(need);
  }
  static Event decode(std::int64_t word) {
    return {.need = static_cast<Need>(word % kNeeds), .unit = static_cast<UnitId>(word / kNeeds)};
  }

  auto operator<=>(const Event&) const = default;

 private:
  static constexpr std::int64_t kNeeds = 8;
};

/// The events of one rank between two cuts, in its own order.
using EventLog = std::vector<Event>;

/// What the runtime must do. Every rank gets the same actions in the same order.
struct Action {
  enum class Kind : std::uint8_t { Gather, Release, Reduce, Scatter };

  Kind kind = Kind::Gather;
  UnitId unit = 0;

  bool operator==(const Action&) const = default;
};

using Actions = std::vector<Action>;

}  // namespace fsdp::detail

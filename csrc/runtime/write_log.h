#pragma once

// Each rank writes its own rows, so the weights are one process's only if all write alike. A
// sharded tensor therefore has a *history*: a digest of the operators, numbers and plain tensors
// that made it. Those of the shards that were written ride on the next vote.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "comm/control.h"
#include "runtime/digest.h"
#include "schedule/event.h"

namespace fsdp::detail {

struct History {
  using Factors = std::vector<std::shared_ptr<const PendingDigest>>;

  std::uint64_t digest = 0;  ///< 0 for a gradient that has been zeroed.
  Factors factors{};         ///< Numbers on a device that went into it too.

  /// Blocks the host until the factors have arrived.
  [[nodiscard]] std::uint64_t with_factors() const;
};

/// What this rank has written since the ranks last compared. Any thread may call.
class WriteLog {
 public:
  using Place = std::pair<UnitId, std::size_t>;

  void note(Place parameter, std::uint64_t digest);

  /// Only a meeting waits for these, since the host should run ahead of the device between two.
  void note_factors(Place parameter, const History::Factors& factors);

  /// For a vote: a digest of the writes, and for a meeting, one of the factors.
  [[nodiscard]] std::pair<std::uint64_t, std::uint64_t> digests(bool meets);

  /// For ranks whose digests differ: the first parameter that they differ in, and a rank that has
  /// written it otherwise than rank 0.
  std::pair<Place, int> first_difference(ControlChannel& channel, bool all_meet);

  void clear(bool all_meet);

 private:
  using Entries = std::vector<std::pair<Place, std::uint64_t>>;

  std::mutex mutex_;
  Entries writes_;
  Entries factors_;
  std::vector<std::pair<Place, std::shared_ptr<const PendingDigest>>> pending_;
};

}  // namespace fsdp::detail

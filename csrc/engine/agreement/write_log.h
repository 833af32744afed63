#pragma once

// The histories of the shards that this rank has written. They ride on the next vote, so that ranks
// which update their rows differently are stopped.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "comm/transport/control.h"
#include "param/history.h"
#include "param/unit.h"

namespace fsdp::detail {

/// What this rank has written since the ranks last compared. Any thread may call.
class WriteLog {
 public:
  void note(ParameterId parameter, std::uint64_t digest);

  /// Only a meeting waits for these, since the host should run ahead of the device between two.
  void note_factors(ParameterId parameter, const History::Factors& factors);

  /// For a vote: a digest of the writes, and for a meeting, one of the factors.
  [[nodiscard]] std::pair<std::uint64_t, std::uint64_t> digests(bool meets);

  /// For ranks whose digests differ: the first parameter that they differ in, and a rank that has
  /// written it otherwise than rank 0.
  std::pair<ParameterId, int> first_difference(ControlChannel& channel, bool all_meet);

  void clear(bool all_meet);

  /// In place of a comparison. It keeps the log from growing, and waits for nothing.
  void keep_for_later(bool may_ask_device);

  /// Steps in backward come at other moments on each rank, so a vote may fall between two ranks'.
  /// What is noted from `postpone` on is therefore compared only after `resume`.
  void postpone();
  void resume();

 private:
  using Entries = std::vector<std::pair<ParameterId, std::uint64_t>>;

  struct Notes {
    Entries writes;
    std::vector<std::pair<ParameterId, std::shared_ptr<const PendingDigest>>> factors;
  };

  void merge_if_long();
  Notes& current() { return postponed_ ? *postponed_ : notes_; }

  std::mutex mutex_;
  Notes notes_;
  Entries factors_;
  std::size_t merge_at_ = 0;
  std::optional<Notes> postponed_;
};

}  // namespace fsdp::detail

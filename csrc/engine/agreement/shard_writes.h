#pragma once

// What has changed this rank's shards. The ranks compare that at each vote, and it tells when
// gathered copies and formulas are out of date.

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

#include "engine/agreement/write_log.h"
#include "engine/local/unit_registry.h"

namespace fsdp::detail {

/// Used under the engine's lock. Any thread may use the log and read the two counts.
class ShardWrites {
 public:
  [[nodiscard]] WriteLog& log() { return log_; }

  /// How many meetings have preceded a write to shards. All ranks have the same number.
  [[nodiscard]] std::int64_t rewrites() const { return rewrites_; }
  /// It changes whenever this rank's shards may have.
  [[nodiscard]] std::int64_t epoch() const { return epoch_; }
  void note_change() { ++epoch_; }

  /// The program gets a plain tensor over a shard's rows, and may write to that at any time.
  void hand_out(const at::Tensor& rows, bool may_hold_copies);

  enum class LocalWrite : std::uint8_t {
    None,
    Possible,  ///< A kernel may have written through the raw pointer, which leaves no sign.
    Seen,
  };

  /// What has happened to such tensors since units were gathered. It tells of each write once.
  LocalWrite take_local_write();

  /// No unit is gathered, so no gathered copy can lack the writes made so far.
  void note_no_copies() { followed_version_ = local_version_.current_version(); }

  /// All ranks have released their gathered copies.
  void note_release(bool for_a_write);

  /// All ranks call it after a vote at which their logs differed. Returns the error's text.
  std::string describe_difference(const UnitRegistry& units, ControlChannel& channel,
                                  bool all_meet);

 private:
  WriteLog log_;
  std::atomic<std::int64_t> rewrites_ = 0;
  std::atomic<std::int64_t> epoch_ = 0;
  c10::VariableVersion local_version_{0};  // All local tensors of shards count their writes here.
  std::uint32_t followed_version_ = 0;
  bool is_handed_out_ = false;
};

}  // namespace fsdp::detail

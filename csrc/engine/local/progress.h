#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "comm/health/watch.h"
#include "comm/transport/connection.h"

namespace fsdp::detail {

/// What this rank is in the middle of, for the message if it or another rank fails. Used under the
/// engine's lock.
class Progress {
 public:
  /// Every rank makes one at the same time.
  explicit Progress(const Connection& connection);

  [[nodiscard]] const std::shared_ptr<Watch>& watch() const { return watch_; }

  /// The words complete "rank 0 is ...".
  void note(std::string_view doing, std::string_view object = {});
  [[nodiscard]] const std::string& doing() const { return doing_; }

  /// The program needs a unit, in the forward or backward of a training step or else outside one.
  void note_unit(const std::string& label, bool trains);

  // A step is one backward, with what comes before and after it until the next forward.
  void begin_step() { step_ = passes_ + 1; }
  void end_pass() { ++passes_; }
  [[nodiscard]] std::int64_t passes() const { return passes_; }

  /// Such as "calling barrier, in step 3".
  [[nodiscard]] std::string describe() const;

  /// The same, with the unit that was needed last.
  [[nodiscard]] std::string describe_with_unit() const;

 private:
  std::shared_ptr<Watch> watch_;
  std::string doing_;
  std::string last_unit_;
  std::int64_t step_ = 0;
  std::int64_t passes_ = 0;
};

}  // namespace fsdp::detail

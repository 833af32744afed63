#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace fsdp::detail {

/// A rank's fate changes only once.
enum class Fate : std::uint8_t {
  Alive,
  Left,    ///< It closed the world, or exited with status 0.
  Exited,  ///< With another status.
  Failed,  ///< By an error of its own, such as its comm hook's.
  GaveUp,  ///< For want of the others.
  Died,    ///< Its link closed without a word.
};

/// A line of fixed size, which need not end in a zero.
class ReportLine {
 public:
  void assign(std::string_view text) {
    length_ = static_cast<std::uint8_t>(text.copy(letters_.data(), letters_.size()));
  }
  [[nodiscard]] std::string text() const { return {letters_.data(), length_}; }

 private:
  std::uint8_t length_ = 0;
  std::array<char, 255> letters_{};
};

/// What a rank tells the others of itself. It travels as these bytes.
struct Report {
  std::uint64_t token = 0;  ///< Tells the job's ranks from anything else that connects.
  std::int32_t rank = 0;
  Fate fate = Fate::Alive;
  bool waiting = false;  ///< For other ranks.
  std::int64_t step = 0;
  std::int64_t still_ms = 0;  ///< Since it last began or finished anything.
  ReportLine doing;
  ReportLine reason;  ///< For its fate.

  // Set by a rank that passes another's report on.
  std::int64_t age_ms = 0;     ///< Since a neighbour of that rank vouched for it. Never 0 then.
  std::int64_t silent_ms = 0;  ///< How long that neighbour had missed its reports, if it had.
};

}  // namespace fsdp::detail

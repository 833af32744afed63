#pragma once

// Where a unit's parameters lie in its flat buffer, and which rows each rank owns.
//
// The buffer is a run of *segments*. A segment holds parameters of one dtype and is cut into one
// equal *piece* a rank. A rank's *flat shard* is its piece of every segment, end to end.
// All offsets and sizes here are in bytes.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>
#include "support/align.h"

namespace fsdp::detail {

/// Where a unit is cut between the ranks.
enum class Cuts : std::uint8_t {
  /// Across the whole unit, with as few segments as pad little. A rank may have all rows of one
  /// parameter and none of the next. Pieces start on `kAlignment` in the full buffer too.
  Flat,
  /// Each parameter is a segment, and is cut as `torch.chunk` would. So a rank has the rows that a
  /// DTensor's `Shard(0)` gives it.
  Chunks,
};

struct Extent {
  std::int64_t rows = 0;  ///< The size of dim 0; 1 for a zero-dim parameter.
  std::int64_t row_bytes = 0;
  int dtype = 0;  ///< Only compared: parameters that differ in it never share a segment.

  [[nodiscard]] std::int64_t bytes() const { return rows * row_bytes; }
};

struct Segment {
  int dtype = 0;
  std::int64_t piece_bytes = 0;
  std::int64_t full_offset = 0;   ///< In the full buffer.
  std::int64_t shard_offset = 0;  ///< In a flat shard.
};

/// The rows of one parameter that one rank owns.
struct Rows {
  std::int64_t first = 0;
  std::int64_t count = 0;
  std::int64_t shard_offset = 0;  ///< In that rank's flat shard.
};

/// Padding in the full buffer.
struct Gap {
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
};

/// Depends only on the extents and the number of ranks, so equal models get equal shards.
class Layout {
 public:
  Layout(std::span<const Extent> extents, int ranks, Cuts cuts = Cuts::Flat);

  /// The same rows on every rank, with each dtype's elements that many times as wide.
  [[nodiscard]] Layout widened(const std::function<std::int64_t(int dtype)>& factor) const;

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] const std::vector<Segment>& segments() const { return segments_; }
  [[nodiscard]] std::int64_t shard_bytes() const { return shard_bytes_; }
  [[nodiscard]] std::int64_t full_bytes() const { return shard_bytes_ * ranks_; }
  [[nodiscard]] const std::vector<Gap>& gaps() const { return gaps_; }
  [[nodiscard]] std::int64_t padding_bytes() const;

  /// Where a parameter starts in the full buffer.
  [[nodiscard]] std::int64_t full_offset(std::size_t parameter) const;
  /// Only for a parameter that has elements.
  [[nodiscard]] std::size_t segment_of(std::size_t parameter) const {
    return slots_[parameter].segment;
  }
  [[nodiscard]] Rows rows(std::size_t parameter, int rank) const;

 private:
  struct Slot {
    Extent extent;
    std::size_t segment = 0;
    std::int64_t offset = 0;  ///< From the start of the segment.
  };

  void place_segments();

  int ranks_;
  std::int64_t shard_bytes_ = 0;
  std::vector<Segment> segments_;
  std::vector<Slot> slots_;
  std::vector<Gap> gaps_;
};

}  // namespace fsdp::detail

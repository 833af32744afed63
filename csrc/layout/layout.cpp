#include "layout/layout.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

#include "support/align.h"

namespace fsdp::detail {
namespace {

// Each segment is one more message to each peer. So a split has to save 1/200 of the buffer, and
// more bytes than take as long to send as a message does.
constexpr std::int64_t kSplitGainDivisor = 200;
constexpr std::int64_t kMinSplitGain = 65536;

using Members = std::vector<std::size_t>;

struct Packing {
  Members members;
  std::int64_t piece_bytes = 0;
  std::vector<std::int64_t> offsets;
};

// Places the members in order, each pushed back until the cuts through it fall between rows.
std::optional<Packing> try_pack(std::span<const Extent> extents, const Members& members,
                                std::int64_t piece, int ranks) {
  Packing packing{.members = members, .piece_bytes = piece, .offsets = {}};
  std::int64_t end = 0;
  for (const std::size_t member : members) {
    const Extent& extent = extents[member];
    std::int64_t start = round_up(end, kAlignment);
    const std::int64_t cut = ((start / piece) + 1) * piece;
    if (start + extent.bytes() > cut) {
      const std::int64_t step = std::lcm(extent.row_bytes, kAlignment);
      start = cut - ((cut - start) / step * step);
      const bool cut_again = start + extent.bytes() > cut + piece;
      if (cut_again && piece % extent.row_bytes != 0) {
        return std::nullopt;
      }
    }
    packing.offsets.push_back(start);
    end = start + extent.bytes();
  }
  return end <= piece * ranks ? std::optional(std::move(packing)) : std::nullopt;
}

// Finds a small piece size that fits, among the multiples of the rows that may be cut twice.
Packing pack(std::span<const Extent> extents, const Members& members, int ranks) {
  std::int64_t total = 0;
  for (const std::size_t member : members) {
    total += round_up(extents[member].bytes(), kAlignment);
  }
  const std::int64_t ideal = (total + ranks - 1) / ranks;

  std::int64_t step = kAlignment;
  for (const std::size_t member : members) {
    const Extent& extent = extents[member];
    if (ranks > 2 && extent.bytes() > ideal) {
      // A piece of `total` bytes always fits, so a larger step (or an overflow) gains nothing.
      const std::int64_t factor = extent.row_bytes / std::gcd(step, extent.row_bytes);
      step = factor > total / step ? step : step * factor;
    }
  }

  std::int64_t too_small = ((ideal + step - 1) / step) - 1;
  std::int64_t reach = 1;
  auto best = try_pack(extents, members, (too_small + reach) * step, ranks);
  while (!best) {
    too_small += reach;
    reach *= 2;
    best = try_pack(extents, members, (too_small + reach) * step, ranks);
  }
  for (std::int64_t enough = too_small + reach; enough - too_small > 1;) {
    const std::int64_t middle = std::midpoint(too_small, enough);
    if (auto packing = try_pack(extents, members, middle * step, ranks)) {
      best = std::move(packing);
      enough = middle;
    } else {
      too_small = middle;
    }
  }
  return std::move(*best);
}

// One segment for the dtype, or one for each row length where that pads noticeably less.
std::vector<Packing> pack_dtype(std::span<const Extent> extents, const Members& members,
                                int ranks) {
  std::map<std::int64_t, Members> by_row;
  for (const std::size_t member : members) {
    by_row[extents[member].row_bytes].push_back(member);
  }
  std::vector<Packing> split;
  std::int64_t split_bytes = 0;
  for (const auto& [row_bytes, group] : by_row) {
    split.push_back(pack(extents, group, ranks));
    split_bytes += split.back().piece_bytes;
  }
  Packing whole = pack(extents, members, ranks);
  if (whole.piece_bytes - split_bytes >
      std::max(split_bytes / kSplitGainDivisor, kMinSplitGain / ranks)) {
    return split;
  }
  return {std::move(whole)};
}

std::vector<Packing> pack_chunks(std::span<const Extent> extents, const Members& members,
                                 int ranks) {
  std::vector<Packing> packings;
  for (const std::size_t member : members) {
    const Extent& extent = extents[member];
    packings.push_back({.members = {member},
                        .piece_bytes = divide_up(extent.rows, ranks) * extent.row_bytes,
                        .offsets = {0}});
  }
  return packings;
}

}  // namespace

Layout::Layout(std::span<const Extent> extents, int ranks, Cuts cuts) : ranks_(ranks) {
  std::map<int, Members> by_dtype;
  for (std::size_t index = 0; index < extents.size(); ++index) {
    slots_.push_back({.extent = extents[index]});
    if (extents[index].bytes() > 0) {
      by_dtype[extents[index].dtype].push_back(index);
    }
  }
  const auto pack_members = cuts == Cuts::Flat ? pack_dtype : pack_chunks;
  for (const auto& [dtype, members] : by_dtype) {
    for (const Packing& packing : pack_members(extents, members, ranks)) {
      for (std::size_t i = 0; i < packing.members.size(); ++i) {
        Slot& slot = slots_[packing.members[i]];
        slot.segment = segments_.size();
        slot.offset = packing.offsets[i];
      }
      segments_.push_back({.dtype = dtype, .piece_bytes = packing.piece_bytes});
    }
  }
  place_segments();
}

void Layout::place_segments() {
  shard_bytes_ = 0;
  for (Segment& segment : segments_) {
    segment.full_offset = full_bytes();
    segment.shard_offset = shard_bytes_;
    shard_bytes_ += round_up(segment.piece_bytes, kAlignment);
  }
  std::map<std::int64_t, std::int64_t> taken{{full_bytes(), 0}};
  for (std::size_t parameter = 0; parameter < slots_.size(); ++parameter) {
    taken[full_offset(parameter)] += slots_[parameter].extent.bytes();
  }
  gaps_.clear();
  std::int64_t end = 0;
  for (const auto& [offset, bytes] : taken) {
    if (offset > end) {
      gaps_.push_back({.offset = end, .bytes = offset - end});
    }
    end = offset + bytes;
  }
}

Layout Layout::widened(const std::function<std::int64_t(int)>& factor) const {
  Layout wide = *this;
  for (Slot& slot : wide.slots_) {
    slot.offset *= factor(slot.extent.dtype);
    slot.extent.row_bytes *= factor(slot.extent.dtype);
  }
  for (Segment& segment : wide.segments_) {
    segment.piece_bytes *= factor(segment.dtype);
  }
  wide.place_segments();
  return wide;
}

std::int64_t Layout::padding_bytes() const {
  std::int64_t padding = 0;
  for (const Gap& gap : gaps_) {
    padding += gap.bytes;
  }
  return padding;
}

std::int64_t Layout::full_offset(std::size_t parameter) const {
  const Slot& slot = slots_[parameter];
  return slot.extent.bytes() == 0 ? 0 : segments_[slot.segment].full_offset + slot.offset;
}

Rows Layout::rows(std::size_t parameter, int rank) const {
  const Slot& slot = slots_[parameter];
  if (slot.extent.bytes() == 0) {  // It lies in no segment, but may have rows of no elements.
    const std::int64_t chunk = divide_up(slot.extent.rows, ranks_);
    const std::int64_t first = std::min(rank * chunk, slot.extent.rows);
    return {.first = first, .count = std::min(chunk, slot.extent.rows - first)};
  }
  const Segment& segment = segments_[slot.segment];
  const std::int64_t piece_start = rank * segment.piece_bytes;
  const auto rows_before = [&](std::int64_t cut) {
    return std::clamp<std::int64_t>(cut - slot.offset, 0, slot.extent.bytes()) /
           slot.extent.row_bytes;
  };
  Rows rows{.first = rows_before(piece_start)};
  rows.count = rows_before(piece_start + segment.piece_bytes) - rows.first;
  if (rows.count > 0) {
    rows.shard_offset = segment.shard_offset + std::max<std::int64_t>(slot.offset - piece_start, 0);
  }
  return rows;
}

}  // namespace fsdp::detail

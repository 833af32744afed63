#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <utility>

#include "comm/shm/arena.h"

namespace fsdp::shm {

/// Blocks for the copies of tensors that lie outside the arena. A comm hook sends such tensors in
/// every step, so the last few blocks are kept, with their pages.
class Staging {
 public:
  explicit Staging(Arena& arena) : arena_(&arena) {}

  Arena::Block take(std::int64_t bytes) {
    const auto found = std::ranges::find_if(spare_, [&](const Arena::Block& block) {
      return bytes <= Arena::size_of(block) && Arena::size_of(block) <= (2 * bytes) + 64;
    });
    if (found == spare_.end()) {
      return arena_->allocate(bytes);
    }
    Arena::Block block = std::move(*found);
    spare_.erase(found);
    return block;
  }

  void give_back(Arena::Block block) {
    if (block && Arena::size_of(block) <= kLargestSpare) {
      spare_.push_front(std::move(block));
      spare_.resize(std::min(spare_.size(), kMostSpares));
    }
  }

 private:
  static constexpr std::int64_t kLargestSpare = 33'554'432;
  static constexpr std::size_t kMostSpares = 4;

  Arena* arena_;
  std::deque<Arena::Block> spare_;
};

}  // namespace fsdp::shm

#pragma once

#include <array>
#include <cstdint>

namespace fsdp::detail {

/// Hashes a range of integers to a value that is never 0. Ranks compare these, so unlike std::hash
/// the result must not depend on the process or the standard library.
template <typename Range>
std::uint64_t stable_hash(const Range& values) {
  std::uint64_t state = 0;
  for (const auto value : values) {
    state = (state ^ static_cast<std::uint64_t>(value)) + 0x9e3779b97f4a7c15U;
    state = (state ^ (state >> 30U)) * 0xbf58476d1ce4e5b9U;
    state = (state ^ (state >> 27U)) * 0x94d049bb133111ebU;
    state ^= state >> 31U;
  }
  return state | 1U;
}

/// The same for a few integers, in their order.
template <typename... Numbers>
std::uint64_t hash_together(Numbers... numbers) {
  return stable_hash(std::array{static_cast<std::uint64_t>(numbers)...});
}

}  // namespace fsdp::detail

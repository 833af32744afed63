#pragma once

#include <cstdint>

namespace fsdp::detail {

/// Every segment and every parameter starts on a multiple of this, as does each piece in a flat
/// shard.
inline constexpr std::int64_t kAlignment = 16;

constexpr std::int64_t divide_up(std::int64_t value, std::int64_t step) {
  return (value + step - 1) / step;
}

constexpr std::int64_t round_up(std::int64_t value, std::int64_t step) {
  return divide_up(value, step) * step;
}

}  // namespace fsdp::detail

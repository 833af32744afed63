#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace fsdp::detail {

/// A piece has a checksum for each block of this many bytes, so that a part can be checked alone.
inline constexpr std::int64_t kBlockBytes = std::int64_t{256} * 1024;
inline constexpr std::size_t kChecksumDigits = 16;

inline std::int64_t blocks_in(std::int64_t bytes) {
  return (bytes + kBlockBytes - 1) / kBlockBytes;
}

/// XXH3, 64 bits, with no seed.
std::uint64_t digest_of(std::string_view bytes);

/// The same in lowercase hexadecimal.
std::string checksum_of(std::string_view bytes);

}  // namespace fsdp::detail

#include "state/files/checksum.h"

#include <fmt/format.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace fsdp::detail {

std::uint64_t digest_of(std::string_view bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

std::string checksum_of(std::string_view bytes) {
  return fmt::format("{:0{}x}", digest_of(bytes), kChecksumDigits);
}

}  // namespace fsdp::detail

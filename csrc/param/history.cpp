#include "param/history.h"

#include "support/hash.h"

namespace fsdp::detail {

std::uint64_t History::with_factors() const {
  std::uint64_t all = digest;
  for (const auto& factor : factors) {
    all = hash_together(all, factor->get());
  }
  return all;
}

}  // namespace fsdp::detail

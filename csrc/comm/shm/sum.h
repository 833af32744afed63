#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <span>

namespace fsdp::shm {

/// Whether `sum` takes these dtypes: floating point, into the same or a wider one.
bool can_sum(c10::ScalarType terms, c10::ScalarType total);

struct Total {
  char* data = nullptr;  ///< May be one of the terms.
  c10::ScalarType dtype = c10::ScalarType::Float;
  /// For memory that this core won't read soon. The stores then don't fetch what they overwrite,
  /// which is slow when a peer has just read it.
  bool bypasses_cache = false;
};

/// Adds the terms in their order, scales and casts, in one pass. Half precision is added in single,
/// and rounded once.
void sum(std::span<const char* const> terms, c10::ScalarType dtype, std::int64_t count,
         double scale, const Total& total);

}  // namespace fsdp::shm

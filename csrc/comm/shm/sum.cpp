#include "comm/shm/sum.h"

#include <array>
#include <cstring>
#include <type_traits>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace fsdp::shm {
namespace {

using c10::ScalarType;

// A few registers' worth. Loops of a fixed length over it compile to vector instructions.
constexpr std::int64_t kLanes = 32;

#ifdef __SSE2__
template <std::size_t Bytes>
[[gnu::always_inline]] inline void stream(char* to, const void* from) {
  for (std::size_t i = 0; i < Bytes / sizeof(__m128i); ++i) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i,
                     _mm_loadu_si128(static_cast<const __m128i*>(from) + i));
  }
}

void finish_streams() {
  _mm_sfence();
}
#else
template <std::size_t Bytes>
void stream(char* to, const void* from) {
  std::memcpy(to, from, Bytes);
}

void finish_streams() {}
#endif

template <typename Term, typename Result, std::int64_t Count>
[[gnu::always_inline]] inline std::array<Result, Count> sum_lanes(
    std::span<const char* const> terms, std::int64_t first, double scale) {
  using Wide = std::conditional_t<std::is_same_v<Term, double>, double, float>;
  std::array<Wide, Count> sums;
  const Term* term = reinterpret_cast<const Term*>(terms[0]) + first;
  for (std::int64_t i = 0; i < Count; ++i) {
    sums[i] = static_cast<Wide>(term[i]);
  }
  for (const char* const next : terms.subspan(1)) {
    term = reinterpret_cast<const Term*>(next) + first;
    for (std::int64_t i = 0; i < Count; ++i) {
      sums[i] += static_cast<Wide>(term[i]);
    }
  }
  // Through the terms' dtype, as on any other backend.
  std::array<Result, Count> results;
  for (std::int64_t i = 0; i < Count; ++i) {
    results[i] = static_cast<Result>(static_cast<Term>(sums[i] * static_cast<Wide>(scale)));
  }
  return results;
}

template <typename Term, typename Result>
void sum_as(std::span<const char* const> terms, std::int64_t count, double scale,
            const Total& total) {
  char* const data = total.data;
  const bool streams = total.bypasses_cache && reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  std::int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) {
    const auto results = sum_lanes<Term, Result, kLanes>(terms, first, scale);
    if (streams) {
      stream<sizeof(results)>(data + (first * sizeof(Result)), results.data());
    } else {
      std::memcpy(data + (first * sizeof(Result)), results.data(), sizeof(results));
    }
  }
  for (; first < count; ++first) {
    reinterpret_cast<Result*>(data)[first] = sum_lanes<Term, Result, 1>(terms, first, scale)[0];
  }
  if (streams && count >= kLanes) {
    finish_streams();
  }
}

using Kernel = decltype(&sum_as<float, float>);

template <typename Term>
Kernel kernel_into(ScalarType total) {
  if (total == c10::CppTypeToScalarType<Term>::value) {
    return &sum_as<Term, Term>;
  }
  if (total == ScalarType::Double) {
    return &sum_as<Term, double>;
  }
  return total == ScalarType::Float && sizeof(Term) < sizeof(float) ? &sum_as<Term, float>
                                                                    : nullptr;
}

Kernel kernel_for(ScalarType terms, ScalarType total) {
  switch (terms) {
    case ScalarType::Double:
      return kernel_into<double>(total);
    case ScalarType::Float:
      return kernel_into<float>(total);
    case ScalarType::BFloat16:
      return kernel_into<c10::BFloat16>(total);
    case ScalarType::Half:
      return kernel_into<c10::Half>(total);
    default:
      return nullptr;
  }
}

}  // namespace

bool can_sum(ScalarType terms, ScalarType total) {
  return kernel_for(terms, total) != nullptr;
}

void sum(std::span<const char* const> terms, ScalarType dtype, std::int64_t count, double scale,
         const Total& total) {
  kernel_for(dtype, total.dtype)(terms, count, scale, total);
}

}  // namespace fsdp::shm

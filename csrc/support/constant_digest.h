#pragma once

#include <ATen/core/ivalue.h>

#include <bit>
#include <cstdint>

#include "support/hash.h"

namespace fsdp::detail {

/// Of an operator's argument that is neither a tensor nor a list. It is the same on every rank, so
/// it leaves out a device's index.
inline std::uint64_t digest_of_constant(const c10::IValue& value) {
  const auto bits = [](double number) { return std::bit_cast<std::uint64_t>(number); };
  if (value.isDouble()) {
    return hash_together(1, bits(value.toDouble()));
  }
  if (value.isInt() || value.isBool()) {
    return value.isInt() ? hash_together(2, value.toInt()) : hash_together(3, value.toBool());
  }
  if (value.isComplexDouble()) {
    const c10::complex<double> number = value.toComplexDouble();
    return hash_together(4, bits(number.real()), bits(number.imag()));
  }
  if (value.isString()) {
    return stable_hash(value.toStringRef());
  }
  return hash_together(value.isDevice() ? static_cast<int>(value.toDevice().type()) : -1);
}

}  // namespace fsdp::detail

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>

#include "param/unit.h"

namespace fsdp::detail {

/// The norms of gradients that the program is likely to ask for next. See `GradientNorm`.
struct NormsAhead {
  struct Norm {
    const void* gradient = nullptr;
    std::uint64_t history = 0;
    at::Tensor value;
  };

  std::int64_t meeting = -1;  ///< Of the last norm that was asked for. Any later one ends these.
  ParameterId asked{};
  double order = 0;
  std::map<ParameterId, Norm> norms{};

  std::int64_t pass = -1;
  int batches_in_pass = 0;
};

}  // namespace fsdp::detail

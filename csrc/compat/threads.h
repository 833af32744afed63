#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace fsdp::compat {

/// Runs the work on at least one of LibTorch's threads at once, and on at most `most`.
void on_threads(std::int64_t most, c10::function_ref<void()> work);

}  // namespace fsdp::compat

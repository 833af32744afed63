#pragma once

// For the few functions of LibTorch that libfsdp defines too. The dynamic linker takes the first
// definition, and CMake links libfsdp ahead of LibTorch.

namespace fsdp::compat {

void* next_definition(const void* function);

/// LibTorch's definition of one of those functions.
template <typename Function>
Function* original_of(Function* function) {
  // NOLINTNEXTLINE(*-reinterpret-cast): as `dlsym` requires.
  return reinterpret_cast<Function*>(next_definition(reinterpret_cast<const void*>(function)));
}

}  // namespace fsdp::compat

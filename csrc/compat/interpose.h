#pragma once

// For the few functions of LibTorch that libfsdp defines too. The dynamic linker takes the first
// definition, and CMake links libfsdp ahead of LibTorch.

#include <array>
#include <bit>

namespace fsdp::compat {

void* next_definition(const void* function);

/// LibTorch's definition of one of those functions.
template <typename Function>
Function* original_of(Function* function) {
  // NOLINTNEXTLINE(*-reinterpret-cast): as `dlsym` requires.
  return reinterpret_cast<Function*>(next_definition(reinterpret_cast<const void*>(function)));
}

/// The same for a member that is not virtual.
template <typename Function, typename Class>
Function Class::* original_of(Function Class::* member) {
  auto words =
      std::bit_cast<std::array<void*, 2>>(member);  // The address, and an offset for `this`.
  words[0] = next_definition(words[0]);
  return std::bit_cast<Function Class::*>(words);
}

}  // namespace fsdp::compat

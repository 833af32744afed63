#include "compat/interpose.h"

#include <dlfcn.h>

#include "support/fail.h"

namespace fsdp::compat {

// Not RTLD_NEXT: that would find a second copy of libfsdp, which calls the first.
void* next_definition(const void* function) {
  static void* const libtorch = ::dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  Dl_info symbol{};
  const bool named = ::dladdr(function, &symbol) != 0 && symbol.dli_sname != nullptr;
  void* const next = named && libtorch != nullptr ? ::dlsym(libtorch, symbol.dli_sname) : nullptr;
  if (next == nullptr) {
    detail::fail<Error>(
        "LibTorch has no function '{}'. Link the version that libfsdp was built with.",
        named ? symbol.dli_sname : "?");
  }
  return next;
}

}  // namespace fsdp::compat

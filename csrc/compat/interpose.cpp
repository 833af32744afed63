#include "compat/interpose.h"

#include <dlfcn.h>

#include "support/fail.h"

namespace fsdp::compat {

void* next_definition(const void* function) {
  Dl_info symbol{};
  void* const next = ::dladdr(function, &symbol) != 0 && symbol.dli_sname != nullptr
                         ? ::dlsym(RTLD_NEXT, symbol.dli_sname)
                         : nullptr;
  if (next == nullptr) {
    detail::fail<Error>(
        "LibTorch has no function '{}'. Link the version that libfsdp was built with.",
        symbol.dli_sname != nullptr ? symbol.dli_sname : "?");
  }
  return next;
}

}  // namespace fsdp::compat

#include "tape/pages.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <memory>

namespace fsdp::detail {
namespace {

struct Pages {
  void* data;
  std::size_t bytes;
};

void unmap_pages(void* context) {
  const std::unique_ptr<Pages> pages(static_cast<Pages*>(context));
  ::munmap(pages->data, pages->bytes);
}

}  // namespace

c10::Storage map_pages(std::size_t bytes) {
  void* const data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,  // NOLINT(*-signed-bitwise)
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) {
    return {};
  }
  return {c10::Storage::use_byte_size_t(), bytes,
          c10::DataPtr(data, new Pages{data, bytes}, &unmap_pages, c10::kCPU),
          c10::GetCPUAllocator(), /*resizable=*/true};
}

}  // namespace fsdp::detail

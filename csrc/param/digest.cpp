#include "param/digest.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <cstring>
#include <span>

#include "compat/dispatch.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

constexpr std::int64_t kWordBytes = 8;
constexpr std::int64_t kLineWords = 512;

// The sums of the lines and columns of a table of words, and the bytes that are left over.
at::Tensor summary_on_host(const at::Tensor& values) {
  const compat::PlainScope plain;
  at::Tensor flat = values.detach().resolve_conj().resolve_neg().reshape({-1});
  if (flat.storage_offset() != 0 || flat.stride(0) != 1) {
    flat = flat.clone(at::MemoryFormat::Contiguous);
  }
  at::Tensor bytes = flat.view(at::kByte);
  if (const std::int64_t lines = bytes.numel() / (kLineWords * kWordBytes); lines > 0) {
    const std::int64_t end = lines * kLineWords * kWordBytes;
    const at::Tensor table = bytes.slice(0, 0, end).view(at::kLong).view({lines, kLineWords});
    bytes =
        at::cat({table.sum(0).view(at::kByte), table.sum(1).view(at::kByte), bytes.slice(0, end)});
  }
  return bytes.to(bytes.options().device(at::kCPU), /*non_blocking=*/true, /*copy=*/true);
}

std::uint64_t digest_of_bytes(const at::Tensor& tensor) {
  const std::span bytes(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  std::uint64_t digest = 0;
  for (std::size_t i = 0; i < bytes.size(); i += kWordBytes) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[i], std::min<std::size_t>(kWordBytes, bytes.size() - i));
    digest = hash_together(digest, word);
  }
  return digest;
}

}  // namespace

PendingDigest::PendingDigest(const at::Tensor& values)
    : summary_(summary_on_host(values)),
      arrival_(std::make_shared<Mark>(
          c10::impl::VirtualGuardImpl(values.device().type()).getStream(values.device()))) {}

std::uint64_t PendingDigest::get() const {
  arrival_->wait_on_host();
  return digest_of_bytes(summary_.clone());  // A checker of streams sees only operators.
}

std::uint64_t digest_of(const at::Tensor& values) {
  return values.is_cpu() && values.numel() == 1 ? digest_of_bytes(values)
                                                : PendingDigest(values).get();
}

}  // namespace fsdp::detail

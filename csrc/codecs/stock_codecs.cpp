#include <ATen/ops/bucketize.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/special_ndtri.h>
#include <ATen/ops/stack.h>

#include <mutex>
#include <unordered_map>

#include "codecs/block_codec.h"
#include "compat/dispatch.h"

namespace fsdp::codecs {
namespace {

using detail::BlockCodec;

// NormalFloat has the quantiles of a normal distribution: seven below zero, zero, and eight above.
class NormalFloatTables {
 public:
  struct Tables {
    at::Tensor midpoints;  // Between neighbouring values.
    at::Tensor pairs;      // The two values of each byte.
  };

  // A copy to a GPU makes the host wait, so each device gets only one.
  Tables on(c10::Device device) {
    const std::scoped_lock lock(mutex_);
    Tables& tables = by_device_[device];
    if (!tables.pairs.defined()) {
      const compat::PlainScope plain;
      const at::TensorOptions host = at::device(at::kCPU).dtype(at::kDouble);
      constexpr double kHighest = 1 - (((1.0 / 30) + (1.0 / 32)) / 2);
      const at::Tensor below = at::special_ndtri(at::linspace(1 - kHighest, 0.5, 8, host));
      const at::Tensor above = at::special_ndtri(at::linspace(0.5, kHighest, 9, host));
      const at::Tensor values = at::cat({below.slice(0, 0, 7), above}).div(above[8]).to(at::kFloat);
      tables = {values.slice(0, 1).add(values.slice(0, 0, -1)).div(2).to(device),
                at::stack({values.repeat_interleave(16), values.repeat({16})}, 1).to(device)};
    }
    return tables;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<c10::Device, Tables> by_device_;
};

}  // namespace

CodecPtr int8(std::int64_t block) {
  constexpr double kLargest = 127;
  return std::make_shared<BlockCodec>(
      BlockCodec::Format{.name = "int8",
                         .block = block,
                         .to_codes =
                             [](const at::Tensor& x) {
                               return x.mul_(kLargest).round_().to(at::kChar).view(at::kByte);
                             },
                         .from_codes =
                             [](const at::Tensor& codes) {
                               return codes.view(at::kChar).to(at::kFloat).div_(kLargest);
                             }});
}

CodecPtr fp8(std::int64_t block) {
  constexpr double kLargest = 448;
  return std::make_shared<BlockCodec>(
      BlockCodec::Format{.name = "fp8",
                         .block = block,
                         .to_codes =
                             [](const at::Tensor& x) {
                               return x.mul_(kLargest).to(at::kFloat8_e4m3fn).view(at::kByte);
                             },
                         .from_codes =
                             [](const at::Tensor& codes) {
                               return codes.view(at::kFloat8_e4m3fn).to(at::kFloat).div_(kLargest);
                             }});
}

CodecPtr nf4(std::int64_t block) {
  const auto tables = std::make_shared<NormalFloatTables>();
  return std::make_shared<BlockCodec>(BlockCodec::Format{
      .name = "nf4",
      .block = block,
      .codes_per_byte = 2,
      .to_codes =
          [tables](const at::Tensor& x) {
            const at::Tensor codes = at::bucketize(x.contiguous(), tables->on(x.device()).midpoints,
                                                   /*out_int32=*/true)
                                         .unflatten(1, {-1, 2});
            return codes.select(2, 1).add(codes.select(2, 0), 16).to(at::kByte);
          },
      .from_codes =
          [tables](const at::Tensor& codes) {
            // As one element, a pair is looked up several times as fast.
            const at::Tensor pairs = tables->on(codes.device()).pairs.view(at::kDouble).view({-1});
            return pairs.index_select(0, codes.to(at::kInt).flatten())
                .view(at::kFloat)
                .view({codes.size(0), -1});
          }});
}

}  // namespace fsdp::codecs

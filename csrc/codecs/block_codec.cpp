#include "codecs/block_codec.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mul.h>

#include "support/align.h"
#include "support/fail.h"

namespace fsdp::detail {

BlockCodec::BlockCodec(Format format) : format_(std::move(format)) {
  if (format_.block < 1 || format_.block % format_.codes_per_byte != 0) {
    fail("the block of the codec {} is {}; expected a positive multiple of {}", format_.name,
         format_.block, format_.codes_per_byte);
  }
}

std::string BlockCodec::name() const {
  return fmt::format("{}({})", format_.name, format_.block);
}

std::int64_t BlockCodec::scale_bytes(std::int64_t width) const {
  return divide_up(width, format_.block) *
         static_cast<std::int64_t>(c10::elementSize(format_.scale_dtype));
}

std::int64_t BlockCodec::row_bytes(std::int64_t width) const {
  return scale_bytes(width) + divide_up(width, format_.codes_per_byte);
}

at::Tensor BlockCodec::in_blocks(const at::Tensor& rows) const {
  const std::int64_t width = round_up(rows.size(1), format_.codes_per_byte);
  const std::int64_t block = std::min(format_.block, width);
  const std::int64_t lacking = round_up(width, block) - rows.size(1);
  return (lacking > 0 ? at::constant_pad_nd(rows, {0, lacking}) : rows).unflatten(1, {-1, block});
}

at::Tensor BlockCodec::encode(const at::Tensor& rows) const {
  const at::Tensor blocks = in_blocks(rows.to(at::kFloat));
  const at::Tensor scales = blocks.abs().amax(2).to(format_.scale_dtype);
  // A scale that is zero or not finite says all about its block.
  const at::Tensor fractions =
      blocks.div(scales.to(at::kFloat).unsqueeze(2)).nan_to_num_(0).clamp_(-1, 1).flatten(1);
  const std::int64_t width = round_up(rows.size(1), format_.codes_per_byte);
  return at::cat({scales.view({-1}).view(at::kByte).view({rows.size(0), -1}),
                  format_.to_codes(fractions.narrow(1, 0, width))},
                 1);
}

void BlockCodec::decode(const at::Tensor& bytes, const at::Tensor& rows) const {
  const std::int64_t width = rows.size(1);
  const at::Tensor scales = bytes.narrow(1, 0, scale_bytes(width))
                                .clone(at::MemoryFormat::Contiguous)
                                .view({-1})
                                .view(format_.scale_dtype)
                                .to(at::kFloat)
                                .view({rows.size(0), -1, 1});
  const at::Tensor blocks = in_blocks(format_.from_codes(bytes.slice(1, scale_bytes(width))));
  if (blocks.numel() == rows.numel()) {
    at::Tensor target = rows.view(blocks.sizes());
    at::mul_out(target, blocks, scales);
  } else {
    rows.copy_(blocks.mul_(scales).flatten(1).narrow(1, 0, width));
  }
}

}  // namespace fsdp::detail

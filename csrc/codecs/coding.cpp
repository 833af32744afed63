#include "codecs/coding.h"

#include <c10/util/accumulate.h>

#include "support/fail.h"

namespace fsdp::detail {

std::int64_t row_width(at::IntArrayRef sizes) {
  return c10::multiply_integers(sizes.slice(sizes.empty() ? 0 : 1));
}

bool is_encodable(at::IntArrayRef sizes, at::ScalarType dtype) {
  return sizes.size() > 1 && c10::multiply_integers(sizes) > 0 && c10::isFloatingType(dtype) &&
         c10::elementSize(dtype) > 1;
}

void in_row_chunks(const at::Tensor& rows,
                   c10::function_ref<void(std::int64_t, std::int64_t)> visit) {
  // A CPU wants them in its cache, and a GPU wants few kernels.
  const std::int64_t elements = rows.is_cpu() ? 131'072 : 16'777'216;
  const std::int64_t count =
      std::max<std::int64_t>(elements / std::max<std::int64_t>(row_width(rows.sizes()), 1), 1);
  for (std::int64_t first = 0; first < rows.size(0) && !rows.is_meta(); first += count) {
    visit(first, std::min(count, rows.size(0) - first));
  }
}

void encode_rows(const Codec& codec, const at::Tensor& rows, const at::Tensor& bytes) {
  in_row_chunks(rows, [&](std::int64_t first, std::int64_t count) {
    const at::Tensor target = bytes.narrow(0, first, count);
    const at::Tensor encoded = codec.encode(rows.narrow(0, first, count).flatten(1));
    if (!encoded.defined() || encoded.sizes() != target.sizes() || encoded.dtype() != at::kByte) {
      fail("the codec {} returned {}; expected Byte{}, as its row_bytes says", codec.name(),
           encoded.defined() ? c10::str(encoded.scalar_type(), encoded.sizes()) : "no tensor",
           c10::str(target.sizes()));
    }
    target.copy_(encoded);
  });
}

void decode_rows(const Codec& codec, const at::Tensor& bytes, const at::Tensor& rows) {
  in_row_chunks(rows, [&](std::int64_t first, std::int64_t count) {
    codec.decode(bytes.narrow(0, first, count), rows.narrow(0, first, count).view({count, -1}));
  });
}

}  // namespace fsdp::detail

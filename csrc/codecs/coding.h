#pragma once

// How the library calls a codec: on tensors of any shape with rows, a few rows at a time.

#include <c10/util/FunctionRef.h>
#include <fsdp/codec.h>

namespace fsdp::detail {

/// The elements in one row.
std::int64_t row_width(at::IntArrayRef sizes);

/// Whether codecs apply to a parameter like this.
bool is_encodable(at::IntArrayRef sizes, at::ScalarType dtype);

/// Visits runs of rows that are short enough to bound the temporaries of the work on each.
void in_row_chunks(const at::Tensor& rows,
                   c10::function_ref<void(std::int64_t first, std::int64_t count)> visit);

// `bytes` has the shape [rows, row_bytes]. To decode, it must lie on the device of `rows`.
void encode_rows(const Codec& codec, const at::Tensor& rows, const at::Tensor& bytes);
void decode_rows(const Codec& codec, const at::Tensor& bytes, const at::Tensor& rows);

}  // namespace fsdp::detail

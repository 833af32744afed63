#pragma once

// Codecs pack the rows of a matrix into fewer bytes. `MixedPrecisionPolicy` uses them to store
// frozen weights, and to send weights and gradients.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>

namespace fsdp {

/// Derive from it to add a format. A *row* is all elements of one index of dim 0, and each row must
/// be encoded on its own, so that the result doesn't depend on how the ranks share the rows. The
/// methods may run on any thread, and must not use the model.
class Codec {
 public:
  virtual ~Codec() = default;

  /// Returns a name that differs between any two formats. Checkpoints record it.
  [[nodiscard]] virtual std::string name() const = 0;

  /// Returns the number of bytes for a row of `width` elements.
  [[nodiscard]] virtual std::int64_t row_bytes(std::int64_t width) const = 0;

  /// Takes floating-point `rows` of shape `[n, width]`, and returns a `kByte` tensor of shape
  /// `[n, row_bytes(width)]` on the same device.
  [[nodiscard]] virtual at::Tensor encode(const at::Tensor& rows) const = 0;

  /// Does the reverse, and writes the result to `rows`, which is contiguous.
  virtual void decode(const at::Tensor& bytes, const at::Tensor& rows) const = 0;
};

/// How a policy holds a codec.
using CodecPtr = std::shared_ptr<const Codec>;

namespace codecs {

/// Stores each element in 8 bits, as a fraction of the largest magnitude among `block` neighbours
/// in its row. That magnitude takes 2 more bytes. An infinity or a NaN makes its whole block one.
CodecPtr int8(std::int64_t block = 64);

/// Does the same with the 8-bit floats of `kFloat8_e4m3fn`, which suit a block with outliers.
CodecPtr fp8(std::int64_t block = 64);

/// Does the same with the 4-bit NormalFloat values of QLoRA, which suit trained weights.
CodecPtr nf4(std::int64_t block = 64);

}  // namespace codecs
}  // namespace fsdp

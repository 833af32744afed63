#pragma once

#include <fsdp/codec.h>

#include <functional>

namespace fsdp::detail {

/// Cuts each row into blocks, and divides each by its *scale*, which is its largest magnitude. An
/// encoded row has its scales first, and then a *code* for each element.
class BlockCodec final : public Codec {
 public:
  struct Format {
    std::string name;
    std::int64_t block = 0;
    at::ScalarType scale_dtype = at::kBFloat16;
    std::int64_t codes_per_byte = 1;
    /// From floats between -1 and 1, which it may overwrite, to bytes.
    std::function<at::Tensor(at::Tensor fractions)> to_codes;
    /// From those bytes to new, contiguous floats.
    std::function<at::Tensor(const at::Tensor& codes)> from_codes;
  };

  explicit BlockCodec(Format format);

  [[nodiscard]] std::string name() const override;
  [[nodiscard]] std::int64_t row_bytes(std::int64_t width) const override;
  [[nodiscard]] at::Tensor encode(const at::Tensor& rows) const override;
  void decode(const at::Tensor& bytes, const at::Tensor& rows) const override;

 private:
  [[nodiscard]] std::int64_t scale_bytes(std::int64_t width) const;
  /// A row's last block is filled up with zeros.
  [[nodiscard]] at::Tensor in_blocks(const at::Tensor& rows) const;

  Format format_;
};

}  // namespace fsdp::detail

#pragma once

// Gathers rows of a gradient or of optimizer state. A rank may ask for them alone, as when it logs
// a gradient. The others then look for their own rows of the same tensor, and send those.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <utility>

#include "engine/local/unit_registry.h"

namespace fsdp::detail {

/// Asks the other ranks for their rows of a sharded tensor.
struct RowRequest {
  UnitId unit = 0;
  std::size_t index = 0;
  std::uint64_t identity = 0;  ///< See `Managed::identity`.
  RowSpan span{};
  std::int64_t row_bytes = 0;

  [[nodiscard]] Message encode() const;
  static RowRequest decode(const Message& words);
};

/// Used under the engine's lock.
class RowExchange {
 public:
  RowExchange(Context& context, UnitRegistry& units) : context_(&context), units_(&units) {}

  /// All ranks call it, each with its own rows. Returns the bytes of the requested ones.
  at::Tensor gather(const RowRequest& request, const Unit& unit, const at::Tensor& rows);

  /// All ranks call it at one vote, for a request that only some have made. Those keep the answer,
  /// unless a rank lacks the tensor.
  void serve(const RowRequest& request, bool is_own);

  [[nodiscard]] bool has_answer() const { return answer_.defined(); }
  at::Tensor take_answer() { return std::exchange(answer_, {}); }

 private:
  Context* context_;
  UnitRegistry* units_;
  at::Tensor answer_;
};

}  // namespace fsdp::detail

#pragma once

// What must come before and after any work on this rank's rows of a sharded tensor.

#include <c10/util/SmallVector.h>

#include <optional>
#include <string_view>

#include "param/rows.h"

namespace fsdp::detail {

/// What a sharded operand adds to the history of a result.
std::uint64_t history_of(const Managed& managed);

/// Whether a write reads the old values. The last two take all elements.
enum class Touch : std::uint8_t { Read, Update, Overwrite, Zero };

/// Around work on rows: checks that they have values, and keeps their memory in stream order.
class RowAccess {
 public:
  RowAccess() = default;
  ~RowAccess();
  RowAccess(const RowAccess&) = delete;
  RowAccess& operator=(const RowAccess&) = delete;

  /// A write to a shard may be a meeting. `what` is the operator, for messages.
  void open(const at::Tensor& tensor, const Managed& managed, Touch touch, std::string_view what);

 private:
  c10::SmallVector<Engine*, 1> engines_;  // The tensors keep them alive.
};

/// After a write to the rows, which gives the tensor this history. Without one it is the rank's
/// own affair.
void finish_write(const at::Tensor& tensor, const Managed& managed,
                  const std::optional<History>& history);

}  // namespace fsdp::detail

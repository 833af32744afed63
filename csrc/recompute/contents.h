#pragma once

// What one run of a function knows of the storages that it touches. A storage's *digest* stands for
// its values without reading them: it is made from those of the operands that they came from.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "recompute/digest.h"
#include "recompute/signature.h"

namespace fsdp::detail::recompute {

/// Why a value of the recomputation is none of the forward's. Null if it is one.
using Cause = std::shared_ptr<const std::string>;

struct Value {
  Digest digest = 0;
  Cause cause{};

  void take_in(const Value& other) {
    digest = hash_together(digest, other.digest);
    cause = cause ? cause : other.cause;
  }
};

class Contents {
 public:
  enum class Origin : std::uint8_t {
    Computed,
    Outside,
    Rewritten,  ///< From outside, and written since the forward.
    Unset,      ///< On a device, and left for a kernel that is no operator to fill.
  };

  /// Of a tensor that the run has not made.
  Contents(const at::Tensor& tensor, Origin origin);
  /// Of an operator's result. If it is `blank`, the program may go on to fill it through a pointer.
  Contents(const at::Tensor& tensor, Value value, Origin origin, bool blank);

  [[nodiscard]] Origin origin() const { return origin_; }
  [[nodiscard]] bool is_alive() const { return !owner_.expired(); }
  /// Empty once the storage has died.
  [[nodiscard]] c10::Storage storage() const;

  Value read(const at::Tensor& tensor);

  // Before and after an operator. `operation` is made from the operator and from what it read.
  void begin_write(const at::Tensor& tensor, Access access);
  void end_write(const at::Tensor& tensor, Access access, const Value& operation);

  /// Between these two, a write shows in the version counter or in a small tensor's bytes.
  void seal() { seal_ = present_seal(); }
  [[nodiscard]] bool is_as_sealed() const { return seal_ == present_seal(); }

  /// Takes over the seal of a later run, if that has left the same values.
  void follow(const Contents& later);

 private:
  [[nodiscard]] Digest present_seal() const;

  // The storage, or a tensor that has none. While this is held, no other gets its address.
  c10::weak_intrusive_ptr<c10::intrusive_ptr_target> owner_;
  bool has_storage_;
  bool is_small_;
  c10::VariableVersion version_;
  Origin origin_;
  Value value_;
  bool goes_by_bytes_ = false;  // No operator accounts for its values.
  Digest overwritten_view_ = 0;
  Value overwritten_value_;
  std::vector<Digest> limits_;  // Applied since the last other write.
  Digest seal_ = 0;
};

using ContentsTable = std::unordered_map<const void*, Contents>;

/// Its key in such a table.
const void* owner_of(const at::Tensor& tensor);

}  // namespace fsdp::detail::recompute

#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "dispatch/call/op_traits.h"
#include "param/managed.h"

namespace fsdp::detail {

/// A tensor among an operator's arguments.
struct Operand {
  at::Tensor tensor;  ///< Keeps `managed` alive while the operator consumes its arguments.
  const Managed* managed = nullptr;
  bool written = false;
  std::size_t argument = 0;
  int position = -1;  ///< In a list.

  [[nodiscard]] bool has_role(Role role) const {
    return managed != nullptr && managed->role == role;
  }
  [[nodiscard]] bool is_sharded() const { return managed != nullptr && managed->is_sharded(); }
  [[nodiscard]] bool is_split() const { return managed != nullptr && managed->is_split(); }
  /// Whether it is the very entry of `parameters()`, and no view or alias of it.
  [[nodiscard]] bool is_the_shard() const;
};

using Operands = c10::SmallVector<Operand, 5>;

/// An operator that the trap has caught.
class TrappedCall {
 public:
  TrappedCall(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack,
              const OpTraits& traits);

  [[nodiscard]] const c10::OperatorHandle& op() const { return *op_; }
  [[nodiscard]] const std::string& name() const { return op_->schema().name(); }
  [[nodiscard]] const OpTraits& traits() const { return *traits_; }
  [[nodiscard]] const Operands& operands() const { return operands_; }

  // The stack holds the arguments until the operator has run, and the results after that.
  [[nodiscard]] std::span<c10::IValue> arguments() const {
    return std::span(*stack_).last(traits_->access.size());
  }
  [[nodiscard]] std::span<c10::IValue> results() const {
    return std::span(*stack_).last(traits_->results);
  }

  /// None if the operator has no such argument.
  [[nodiscard]] c10::IValue argument(const char* name) const;

  /// Whether autograd will record it.
  [[nodiscard]] bool is_recorded() const;

  void replace(std::size_t operand, const at::Tensor& tensor);
  /// The same for the operator alone. `operands()` goes on showing what the program gave.
  void pass_instead(const Operand& operand, at::Tensor tensor);

  // One of these ends the call.
  void redispatch() const;
  void redispatch_below_autograd() const;
  void decompose() const;
  void dispatch_again() const { op_->callBoxed(stack_); }
  void finish_with(const at::Tensor& result) const;
  void finish_with_all(const torch::jit::Stack& results) const;

  /// Throws "<operator> on <tensor> <why>".
  [[noreturn]] void refuse(const Managed& managed, std::string_view why) const;

 private:
  const c10::OperatorHandle* op_;
  c10::DispatchKeySet keys_;
  torch::jit::Stack* stack_;
  const OpTraits* traits_;
  Operands operands_;
  bool has_moved_ = false;  // An operand was replaced by one on another kind of device.
};

/// Calls the function for the value if it is a defined tensor, or for those in it if it is a list.
template <typename Function>
void for_each_tensor(const c10::IValue& value, const Function& function) {
  if (value.isTensor() && value.toTensor().defined()) {
    function(value.toTensor(), -1);
  } else if (value.isList()) {
    int position = 0;
    for (const c10::IValue& element : value.toListRef()) {
      if (element.isTensor() && element.toTensor().defined()) {
        function(element.toTensor(), position);
      }
      ++position;
    }
  }
}

}  // namespace fsdp::detail

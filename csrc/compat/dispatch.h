#pragma once

// The dispatch key that brings operators on handles, shards and gradients to the runtime.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <fsdp/annotations.h>

namespace fsdp::compat {

/// It sits above autograd and autocast, and PyTorch itself never uses it. Views and saved tensors
/// inherit it.
inline constexpr c10::DispatchKey kTrapKey = annotations::kManagedTensor;

using Fallback = void(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack*);

/// Sends every operator with a keyed argument to the function. Call it once a process.
void register_trap(Fallback* fallback);

/// Runs the operator below the trap. The operators that it calls in turn are not trapped.
void redispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

/// The same, but the operators that it calls are trapped.
void decompose(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

/// Runs it below autograd too, on operands that have no history and whose writes nobody counts.
void redispatch_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                               torch::jit::Stack* stack);

inline bool is_keyed(const at::TensorBase& tensor) {
  return tensor.key_set().has(kTrapKey);
}

/// Whether it is a contiguous CPU tensor whose bytes are its values: no subclass, lazy negation or
/// trap stands between.
inline bool is_plain_memory(const at::TensorBase& tensor) {
  constexpr c10::DispatchKeySet kPlain =
      c10::DispatchKeySet({c10::DispatchKey::CPU, c10::DispatchKey::ADInplaceOrView,
                           c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutocastCPU});
  return kPlain.isSupersetOf(tensor.key_set()) && tensor.is_contiguous();
}

void add_key(const at::TensorBase& tensor);
void remove_key(const at::TensorBase& tensor);

/// A contiguous tensor over the storage. It is not a view in autograd's eyes.
at::Tensor tensor_over(c10::Storage storage, std::int64_t byte_offset, at::ScalarType dtype,
                       at::IntArrayRef sizes, bool keyed = false);

/// Where a view's elements lie in its storage, and how they read.
struct Geometry {
  explicit Geometry(const at::Tensor& view);

  /// The same view of other memory, in which byte `shift` of the first storage is the first of
  /// `base`. It has the key if `base` does.
  [[nodiscard]] at::Tensor over(const at::Tensor& base, std::int64_t shift = 0) const;

  at::DimVector sizes;
  at::DimVector strides;
  std::int64_t byte_offset;
  at::ScalarType dtype;
  bool is_conj;
  bool is_neg;
};

/// An alias of a keyed, contiguous tensor, on which `set_data` calls the function instead.
using Assign = void(const at::Tensor& target, const at::Tensor& source);
at::Tensor with_own_set_data(const at::Tensor& tensor, Assign* assign);

/// Writes through either then count for both. Inference tensors have no count.
void share_version(const at::Tensor& alias, const at::Tensor& tensor);

/// A flat tensor over memory that it doesn't own.
at::Tensor tensor_at(const void* data, c10::Device device, at::ScalarType dtype,
                     std::int64_t count);

/// The scope for the engine's own operators, whatever modes the caller has set. A buffer made in
/// inference mode could never be written outside it.
class PlainScope {
  c10::InferenceMode no_inference_{false};
  c10::AutoGradMode no_grad_{false};
  using Key = c10::DispatchKey;
  c10::impl::ExcludeDispatchKeyGuard excluded_{c10::DispatchKeySet(
      {kTrapKey, Key::AutocastCPU, Key::AutocastCUDA, Key::AutocastPrivateUse1,
       Key::FuncTorchDynamicLayerFrontMode, Key::FuncTorchDynamicLayerBackMode,
       Key::FuncTorchVmapMode, Key::Functionalize, Key::Tracer, Key::PreDispatch,
       Key::PythonDispatcher, Key::PythonTLSSnapshot, Key::Python})};
};

}  // namespace fsdp::compat

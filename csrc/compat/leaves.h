#pragma once

// A handle and its shard as autograd sees them.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

namespace fsdp::compat {

enum class LeafMisuse : std::uint8_t {
  GradOfHandle,    ///< `handle.grad()`, while the shard has a gradient.
  GradForShard,    ///< `autograd::grad` for the shard.
  GradientAtShard  ///< A backward that reaches the shard itself.
};

/// Makes two leaves one parameter to autograd: they share a version counter and their hooks, and
/// `requires_grad` set on either holds for both. `refuse` must throw.
void link_leaves(const at::Tensor& handle, const at::Tensor& shard,
                 std::function<void(LeafMisuse)> refuse);

/// Once a graph holds the handle. From then on `backward` for the shard means the handle, and
/// `autograd::grad` for it is refused, where both would find nothing to do.
void share_accumulator(const at::Tensor& handle);

/// Before autograd records an operator on the shard itself.
void allow_local_gradient(const at::Tensor& shard);

/// From now on a backward leaves the leaf's hooks, earlier and later ones, to `run_hooks`. It calls
/// `before_accumulation` in their place, if that is set. `autograd::grad` still runs them.
void take_over_hooks(const at::Tensor& leaf, std::function<void()> before_accumulation);

/// Hooks that an interpreter keeps in tables of its own, which are mostly empty.
struct ForeignHooks {
  std::function<bool()> has_any;
  std::function<at::Tensor(const at::Tensor& gradient)> on_gradient;
  std::function<void(const at::Tensor& leaf)> after_accumulation;

  at::TensorBase operator()(const at::TensorBase& gradient) const {
    return on_gradient(at::Tensor(gradient));
  }
};

// These are for a leaf whose hooks have been taken over.
void add_hooks(const at::Tensor& leaf, ForeignHooks hooks);
bool has_hooks(const at::Tensor& leaf);
at::Tensor run_hooks(const at::Tensor& leaf, at::Tensor gradient);
void run_hooks_after_accumulation(const at::Tensor& leaf);

}  // namespace fsdp::compat

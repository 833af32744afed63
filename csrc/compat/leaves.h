#pragma once

// A handle and its shard as autograd sees them.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

namespace fsdp::compat {

enum class LeafMisuse : std::uint8_t {
  GradOfHandle,  ///< `handle.grad()`, while the shard has a gradient.
  GradForShard,  ///< `autograd::grad` for the shard, or a backward for just one of the two.
};

/// Makes two leaves one parameter to autograd: they share their hooks, and `requires_grad` set on
/// either holds for both. Both begin as `original`, which is one of them, was. `refuse` must throw.
/// A custom function that is given the shard itself may send a gradient there, which `take` gets.
void link_leaves(const at::Tensor& handle, const at::Tensor& shard, const at::Tensor& original,
                 std::function<void(LeafMisuse)> refuse,
                 std::function<void(const at::Tensor& gradient)> take);

/// Once a graph holds the handle. From then on `backward` for the shard means the handle, and
/// `autograd::grad` for it is refused, where both would find nothing to do.
void share_accumulator(const at::Tensor& handle);

/// How many gradients the current graph task brings the two. It is only a hint: one may turn out
/// undefined, and a reentrant task may bring more.
int expected_gradients(const at::Tensor& handle);

/// How often anyone in the process has asked a shard for its `.grad`.
std::int64_t shard_grad_reads();

/// From now on a backward leaves the leaf's hooks, earlier and later ones, to `run_hooks`.
/// `autograd::grad` still runs them.
void take_over_hooks(const at::Tensor& leaf);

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

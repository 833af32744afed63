#pragma once

// What the runtime needs to know of the autograd engine.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/function_hook.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace fsdp::compat {

inline constexpr int kNoGraphTask = -1;

/// Identifies the `backward` or `grad` call that this thread is working for.
int graph_task_id();

/// True inside a plain `backward()`, which accumulates into every leaf that it reaches.
bool accumulates_everywhere();

/// Calls `finish` when the outermost backward has ended. If that throws instead, `finish` is
/// destroyed without a call.
void at_end_of_backward(std::function<void()> finish);

/// The nodes that this thread makes from now on. Each thread numbers its own, and a recomputation
/// runs on a device's thread, among nodes that the program's thread has made.
class NewNodes {
 public:
  NewNodes();
  [[nodiscard]] bool include(const torch::autograd::Node& node) const;
  /// Whether this thread made the node earlier.
  [[nodiscard]] bool follow(const torch::autograd::Node& node) const;

 private:
  std::uint64_t thread_;
  std::uint64_t first_number_;
};

/// Calls one function for each leaf of the current graph task, and the other for each other node.
void visit_graph(c10::function_ref<void(const at::Tensor&)> leaf,
                 c10::function_ref<void(const torch::autograd::Node&)> other);

/// Hooks each of the new nodes behind the outputs that may read raw pointers: one that is not
/// LibTorch's own, or that computes with a tensor subclass. `before` runs ahead of its backward,
/// and what `before` returns, after it.
void around_custom_nodes(const std::vector<at::Tensor>& outputs, NewNodes nodes,
                         const std::function<std::function<void()>()>& before);

/// Returns the result with a history whose backward throws the message, if the input has any.
at::Tensor without_derivative(const at::Tensor& input, at::Tensor result,
                              const std::string& message);

/// An alias of `values` whose gradient goes to `leaf`, which has the same shape.
at::Tensor with_gradient_to(const at::Tensor& leaf, const at::Tensor& values);

/// Records that `target` has been given the values of `source`, so that its gradient goes there.
void record_copy(const at::Tensor& target, const at::Tensor& source);

/// Applies a linear map so that autograd can differentiate it any number of times. `order` is 0 in
/// forward, and counts the backwards. Where it is odd, the function must apply the map's transpose.
using LinearMap = std::function<at::Tensor(const at::Tensor&, int order)>;
at::Tensor apply_linear(const at::Tensor& input, LinearMap map);

using GradientHook = torch::autograd::PostAccumulateGradHook;

void set_gradient_hook(const at::Tensor& leaf, std::unique_ptr<GradientHook> hook);
GradientHook* gradient_hook(const at::Tensor& tensor);
std::unique_ptr<GradientHook> take_gradient_hook(const at::Tensor& tensor);

}  // namespace fsdp::compat

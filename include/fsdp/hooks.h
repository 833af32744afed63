#pragma once

// Forward hooks, which LibTorch lacks. They work on any module, sharded or not, and run only when
// the module is called through `fsdp::call`.

#include <fsdp/detail/call_scope.h>
#include <fsdp/module_ref.h>

#include <functional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace fsdp {

/// The tensors among a call's arguments or in its result, in order, including those inside tuples,
/// optionals and standard containers. A hook may replace them, but not change their number.
using TensorList = std::vector<at::Tensor>;

/// A hook that runs before `forward`, and may replace its inputs.
using ForwardPreHook = std::function<void(torch::nn::Module&, TensorList& inputs)>;

/// A hook that runs after `forward`, and may replace its outputs.
using ForwardHook =
    std::function<void(torch::nn::Module&, const TensorList& inputs, TensorList& outputs)>;

/// Lets you remove a hook. Destroying the handle leaves the hook in place.
class HookHandle {
 public:
  /// Makes a handle that refers to no hook.
  HookHandle() = default;

  /// Internal: the functions that register hooks call it.
  explicit HookHandle(std::function<void()> remove) : remove_(std::move(remove)) {}

  /// Removes the hook. It is safe to call twice, from inside the hook, or after the module is gone.
  void remove() const {
    if (remove_) {
      remove_();
    }
  }

 private:
  std::function<void()> remove_;
};

/// Adds a hook that runs before the module's `forward`. Hooks run in the order they were added.
HookHandle register_forward_pre_hook(ModuleRef module, ForwardPreHook hook);

/// Adds a hook that runs after the module's `forward`. Hooks run in the order they were added.
HookHandle register_forward_hook(ModuleRef module, ForwardHook hook);

/// Calls the module's `forward` with its hooks, and returns the result. It also casts the inputs
/// and outputs as the module's `mp_policy` says, before the hooks see them.
///
/// If the module is sharded, its own unit stays gathered for the whole call, and again during the
/// backward of each custom autograd function that it applies. Your kernels may therefore read the
/// parameters' raw pointers.
template <typename M, typename... Args>
auto call(M&& module, Args&&... args) {
  auto& target = detail::dereference(module);
  detail::CallScope scope(target);
  std::tuple<detail::Replaceable<Args>...> arguments(std::forward<Args>(args)...);
  [[maybe_unused]] int position = 0;
  std::apply([&](auto&... each) { (scope.cast_input(position++, detail::tensors_in(each)), ...); },
             arguments);
  scope.before(detail::tensors_in(arguments));
  const auto forward = [&](auto&&... all) {
    return target.forward(std::forward<decltype(all)>(all)...);
  };
  if constexpr (std::is_void_v<decltype(std::apply(forward, std::move(arguments)))>) {
    std::apply(forward, std::move(arguments));
    scope.after({});
  } else {
    auto result = std::apply(forward, std::move(arguments));
    scope.cast_output(detail::tensors_in(result));
    scope.after(detail::tensors_in(result));
    return result;
  }
}

}  // namespace fsdp

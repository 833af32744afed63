#pragma once

// Forward hooks, which LibTorch lacks. They work on any module, sharded or not.

#include <fsdp/detail/call_scope.h>
#include <fsdp/module_ref.h>

#include <functional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace fsdp {

/// Hooks see the tensors among the arguments and in the result, also those inside tuples, optionals
/// and containers, in order. They may replace them, but not change their number.
using TensorList = std::vector<at::Tensor>;
using ForwardPreHook = std::function<void(torch::nn::Module&, TensorList& inputs)>;
using ForwardHook =
    std::function<void(torch::nn::Module&, const TensorList& inputs, TensorList& outputs)>;

/// Dropping it leaves the hook in place.
class HookHandle {
 public:
  HookHandle() = default;
  explicit HookHandle(std::function<void()> remove) : remove_(std::move(remove)) {}

  /// Safe at any time: twice, from inside the hook, or after the module is gone.
  void remove() const {
    if (remove_) {
      remove_();
    }
  }

 private:
  std::function<void()> remove_;
};

/// Hooks run in the order of their registration.
HookHandle register_forward_pre_hook(ModuleRef module, ForwardPreHook hook);
HookHandle register_forward_hook(ModuleRef module, ForwardHook hook);

/// Calls the module's `forward` between its hooks. If the module is sharded, its parameters are
/// gathered for the whole call, and again around the backward of each custom autograd function that
/// it applies. So kernels may read their raw pointers. It also makes the casts of the
/// module's `mp_policy`, ahead of the hooks.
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

#pragma once

#include <fsdp/detail/checkpoint_scope.h>
#include <fsdp/hooks.h>

#include <concepts>
#include <tuple>
#include <type_traits>
#include <utility>

namespace fsdp {

/// Calls a function, or a module through `fsdp::call`, without keeping its activations, like
/// `torch.utils.checkpoint`. Backward calls it again, with the same random-number and autocast
/// state. It also works on plain models, in a program that never calls `init`.
///
/// The function and the arguments are copied. Whatever they refer to, including a module that is
/// passed by reference, must live until backward. Backward throws if any of that has changed in a
/// way that would alter a result. A function's side effects happen twice, but a module's running
/// statistics are updated only once.
template <typename Target, typename... Args>
auto activation_checkpoint(Target&& target, Args&&... args) {
  auto arguments = std::make_tuple(std::forward<Args>(args)...);
  if constexpr (std::derived_from<std::remove_cvref_t<Target>, torch::nn::Module>) {
    const auto forward = [module = &target](auto&... all) { return call(*module, all...); };
    return detail::run_checkpointed(&target, forward, std::move(arguments));
  } else if constexpr (std::constructible_from<ModuleRef, Target&>) {
    const auto forward = [target](auto&... all) { return call(target, all...); };
    return detail::run_checkpointed(&*ModuleRef(target), forward, std::move(arguments));
  } else {
    return detail::run_checkpointed(nullptr, std::forward<Target>(target), std::move(arguments));
  }
}

}  // namespace fsdp

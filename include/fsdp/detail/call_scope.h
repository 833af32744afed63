#pragma once

// What `fsdp::call` is made of.

#include <fsdp/module_ref.h>

#include <memory>
#include <optional>
#include <ranges>
#include <tuple>
#include <type_traits>
#include <vector>

namespace fsdp::detail {

using TensorSlots = std::vector<at::Tensor*>;

class CallScope {
 public:
  explicit CallScope(torch::nn::Module& module);
  ~CallScope();
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;

  // In this order, with the forward in the middle.
  void cast_input(int position, const TensorSlots& tensors);
  void before(const TensorSlots& inputs);
  void cast_output(const TensorSlots& tensors);
  void after(const TensorSlots& outputs);

 private:
  struct State;
  std::unique_ptr<State> state_;  // Null for a module with no hooks and no unit.
};

template <typename M>
auto& dereference(M& module) {
  if constexpr (std::derived_from<M, torch::nn::Module>) {
    return module;
  } else {
    return static_cast<std::remove_cvref_t<decltype(*module)>&>(*ModuleRef(module));
  }
}

template <typename T>
concept TupleLike = !std::ranges::range<T> && requires { sizeof(std::tuple_size<T>); };

template <typename T>
concept OptionalLike = std::same_as<T, std::optional<typename T::value_type>>;

// Whether a T has tensors that can be assigned to.
template <typename T>
constexpr bool has_tensors() {
  if constexpr (std::is_reference_v<T> || std::is_const_v<T>) {
    return false;
  } else if constexpr (OptionalLike<T>) {
    return has_tensors<typename T::value_type>();
  } else if constexpr (std::ranges::range<T>) {
    using Element = std::remove_reference_t<std::ranges::range_reference_t<T>>;
    if constexpr (std::same_as<std::remove_const_t<Element>, T>) {  // Such as a path, or JSON.
      return false;
    } else {
      return has_tensors<Element>();
    }
  } else if constexpr (TupleLike<T>) {
    return []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      return (... || has_tensors<std::tuple_element_t<kIndex, T>>());
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    return std::same_as<T, at::Tensor>;
  }
}

// A pre-hook must not replace the caller's own tensors, so arguments that have any are copied.
template <typename Arg>
using Replaceable = std::conditional_t<has_tensors<std::decay_t<Arg>>(), std::decay_t<Arg>, Arg&&>;

template <typename T>
void find_tensors(T& value, TensorSlots& slots) {
  if constexpr (!has_tensors<T>()) {
    return;
  } else if constexpr (OptionalLike<T>) {
    if (value) {
      find_tensors(*value, slots);
    }
  } else if constexpr (std::ranges::range<T>) {
    for (auto& element : value) {
      find_tensors(element, slots);
    }
  } else if constexpr (TupleLike<T>) {
    std::apply([&](auto&... elements) { (find_tensors(elements, slots), ...); }, value);
  } else {
    slots.push_back(&value);
  }
}

template <typename T>
TensorSlots tensors_in(T& value) {
  TensorSlots slots;
  find_tensors(value, slots);
  return slots;
}

}  // namespace fsdp::detail

#pragma once

// Lets libfsdp save, load and reshard the state of an element-wise optimizer of your own.

#include <fsdp/error.h>
#include <fsdp/values.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <typeindex>
#include <utility>
#include <variant>

namespace fsdp {

/// A pointer to one member of an optimizer's options, or of its state for one parameter. An option
/// can't be a tensor, and state can't be a tuple. A tensor must be undefined, zero-dim, or of its
/// parameter's shape.
using Field = std::variant<bool*, std::int64_t*, double*, std::tuple<double, double>*, at::Tensor*>;

/// The members to save and load, by name. A name must not contain a dot.
using Fields = std::map<std::string, Field>;

namespace detail {

struct OptimizerAdapter {
  std::string type;
  std::function<Fields(torch::optim::OptimizerOptions&)> options;
  std::function<Fields(torch::optim::OptimizerParamState&)> state;
  std::function<std::unique_ptr<torch::optim::OptimizerParamState>()> new_state;
  /// Its state has every field, each tensor with its parameter's shape and dtype, except that a
  /// field in `optional` is there only if the option of that name is set.
  bool is_stock = false;
  std::map<std::string, std::string> optional = {};
  bool always_has_state = false;  ///< Its constructor makes it, and `step` never does.

  // For an optimizer whose options and state are tables, as in Python. A load replaces the first,
  // and announces each field that it has for the second.
  std::function<Values&(torch::optim::OptimizerOptions&)> option_table = {};
  std::function<void(const std::string& field)> add_field = {};
};

template <typename Options, typename State>
OptimizerAdapter make_adapter(const std::string& type, std::function<Fields(Options&)> options,
                              std::function<Fields(State&)> state) {
  const auto downcast = [type]<typename Derived>(std::function<Fields(Derived&)> list) {
    return [type, list = std::move(list)](auto& base) {
      auto* const derived = dynamic_cast<Derived*>(&base);
      if (derived == nullptr) {
        throw UsageError("libfsdp: optimizer " + type + " holds options or state of another type");
      }
      return list(*derived);
    };
  };
  return {.type = type,
          .options = downcast(std::move(options)),
          .state = downcast(std::move(state)),
          .new_state = [] { return std::make_unique<State>(); }};
}

void register_adapter(std::type_index optimizer, OptimizerAdapter adapter);

}  // namespace detail

/// Registers an optimizer class for state dicts, checkpoints and archives. `type` is its name in
/// checkpoints, and the two functions list the members of its options and of its state for one
/// parameter. Every rank must call it before the first save or load.
template <std::derived_from<torch::optim::Optimizer> Optimizer,
          std::derived_from<torch::optim::OptimizerOptions> Options,
          std::derived_from<torch::optim::OptimizerParamState> State>
void register_optimizer(const std::string& type, std::function<Fields(Options&)> options,
                        std::function<Fields(State&)> state) {
  detail::register_adapter(typeid(Optimizer),
                           detail::make_adapter(type, std::move(options), std::move(state)));
}

}  // namespace fsdp

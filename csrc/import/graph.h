#pragma once

// An exported graph, in the form that we run. Each value that it computes has a numbered *slot*.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/nn/module.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "import/numbers.h"

namespace fsdp::detail::importing {

using Slot = std::size_t;

/// How to make one operand.
struct Argument {
  enum class Kind : std::uint8_t {
    Constant,
    Value,   ///< What is in `slot`.
    List,    ///< Of `items`.
    Device,  ///< Whichever the model is on.
  };

  Kind kind = Kind::Constant;
  c10::IValue constant{};
  Slot slot = 0;
  std::vector<Argument> items{};
  c10::TypePtr type{};  ///< What the operator expects, if it says.

  template <typename Visit>
  void for_each_slot(const Visit& visit) const {
    if (kind == Kind::Value) {
      visit(slot);
    }
    for (const Argument& item : items) {
      item.for_each_slot(visit);
    }
  }
};

/// One call of a Python module.
struct ModuleCall {
  std::string id;  ///< A module that is called twice has two.
  std::string path;

  bool operator==(const ModuleCall&) const = default;
};

struct Graph;

struct Node {
  enum class Kind : std::uint8_t {
    Operator,
    Arithmetic,
    // These run `bodies`. The inputs that are not named here are the bodies' own.
    GradMode,    ///< The first input says whether autograd records.
    Autocast,    ///< The first four are the arguments of `torch.autocast`.
    Cond,        ///< The first picks the first body or the second.
    WhileLoop,   ///< The bodies are the condition and the step.
    Checkpoint,  ///< One call of `module`, whose activations are not kept.
  };

  Kind kind = Kind::Operator;
  std::string target{};  ///< As Python calls it.
  std::optional<c10::OperatorHandle> op{};
  NumberFunction function{};
  std::vector<std::shared_ptr<Graph>> bodies{};
  std::shared_ptr<torch::nn::Module> module{};

  std::vector<Argument> inputs{};
  std::vector<Argument> outputs{};  ///< Each is a value, a list of values, or an unused constant.
  std::vector<ModuleCall> calls{};  ///< Those that it lies in, from the outermost.
  std::vector<Slot> last_uses{};    ///< What no later node needs.
};

struct Graph {
  std::size_t slot_count = 0;
  std::vector<Slot> inputs{};
  std::vector<Node> nodes{};
  std::vector<Argument> outputs{};

  /// Also those of the bodies.
  template <typename Visit>
  void for_each_node(const Visit& visit) const {
    for (const Node& node : nodes) {
      visit(node);
      for (const auto& body : node.bodies) {
        body->for_each_node(visit);
      }
    }
  }
};

template <typename Visit>
void for_each_slot(const std::vector<Argument>& arguments, const Visit& visit) {
  for (const Argument& argument : arguments) {
    argument.for_each_slot(visit);
  }
}

}  // namespace fsdp::detail::importing

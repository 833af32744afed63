#include "import/run_graph.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <fsdp/detail/checkpoint_scope.h>
#include <torch/csrc/autograd/custom_function.h>

#include "import/arguments.h"

namespace fsdp::detail::importing {
namespace {

bool is_true(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor().is_nonzero() : as_float(value) != 0;
}

Values without_first(std::size_t count, Values values) {
  values.erase(values.begin(), values.begin() + static_cast<std::ptrdiff_t>(count));
  return values;
}

// As in Python, an operand of `cond` that the chosen branch doesn't use gets a gradient of zeros.
// With no gradient at all, an optimizer would skip it.
struct ReachesAllOperands : torch::autograd::Function<ReachesAllOperands> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& result,
                            at::TensorList operands) {
    c10::List<at::Tensor> zeros;
    for (const at::Tensor& operand : operands) {
      const auto options = at::dtype(operand.scalar_type()).device(operand.device());
      zeros.push_back(at::zeros({}, options).expand(operand.sizes()));
    }
    context->saved_data["zeros"] = zeros;
    return result.clone();
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          std::vector<at::Tensor> gradients) {
    std::ranges::copy(context->saved_data["zeros"].toTensorVector(), std::back_inserter(gradients));
    return gradients;
  }
};

Values run_cond(const Node& node, Values inputs, const Surroundings& surroundings) {
  const Graph& branch = *node.bodies[is_true(inputs[0]) ? 0 : 1];
  std::vector<at::Tensor> trainable;
  for (const c10::IValue& input : inputs) {
    if (input.isTensor() && input.toTensor().requires_grad()) {
      trainable.push_back(input.toTensor());
    }
  }
  Values results = run_graph(branch, without_first(1, std::move(inputs)), surroundings);
  for (c10::IValue& result : results) {
    if (result.isTensor() && !trainable.empty()) {
      result = ReachesAllOperands::apply(result.toTensor(), at::TensorList(trainable));
    }
  }
  return results;
}

Values run_with_autocast(const Graph& body, Values inputs, const Surroundings& surroundings) {
  namespace autocast = at::autocast;
  const c10::DeviceType type = inputs[0].toDevice().type();
  const auto put_back = c10::make_scope_exit([type, was_on = autocast::is_autocast_enabled(type),
                                              dtype = autocast::get_autocast_dtype(type),
                                              cached = autocast::is_autocast_cache_enabled()] {
    autocast::set_autocast_enabled(type, was_on);
    autocast::set_autocast_dtype(type, dtype);
    autocast::set_autocast_cache_enabled(cached);
  });
  if (!inputs[1].isNone()) {
    autocast::set_autocast_dtype(type, inputs[1].toScalarType());
  }
  autocast::set_autocast_enabled(type, inputs[2].toBool());
  autocast::set_autocast_cache_enabled(false);  // Nobody would clear it after the step.
  return run_graph(body, without_first(4, std::move(inputs)), surroundings);
}

// The values that the loop carries come first.
Values run_loop(const Node& node, Values values, const Surroundings& surroundings) {
  const std::size_t carried = std::min(node.bodies[1]->outputs.size(), values.size());
  while (is_true(run_graph(*node.bodies[0], values, surroundings).at(0))) {
    std::ranges::copy_n(run_graph(*node.bodies[1], values, surroundings).begin(),
                        static_cast<std::ptrdiff_t>(carried), values.begin());
  }
  values.resize(carried);
  return values;
}

// `activation_checkpoint` deals in tensors, so numbers go around it.
Values run_checkpoint(const Node& node, Values inputs, const Surroundings& surroundings) {
  using Tensors = std::vector<at::Tensor>;
  Tensors activations;
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].isTensor() && !surroundings.state->contains(inputs[i].unsafeToTensorImpl())) {
      activations.push_back(std::exchange(inputs[i], {}).toTensor());
      positions.push_back(i);
    }
  }
  // A tensor's place holds an undefined one.
  const auto others = std::make_shared<Values>();
  const auto run = [=, body = node.bodies[0], keep_alive = node.module](const Tensors& given) {
    Values all = inputs;
    for (std::size_t i = 0; i < positions.size(); ++i) {
      all[positions[i]] = given[i];
    }
    *others = run_graph(*body, std::move(all), surroundings);
    Tensors results;
    for (c10::IValue& result : *others) {
      if (result.isTensor()) {
        results.push_back(std::exchange(result, at::Tensor()).toTensor());
      }
    }
    return results;
  };
  Tensors results = run_checkpointed(node.module.get(), run, std::tuple(std::move(activations)));
  Values outputs = *others;
  auto next = results.begin();
  for (c10::IValue& output : outputs) {
    output = output.isTensor() ? c10::IValue(std::move(*next++)) : output;
  }
  return outputs;
}

// Replaces the node's operands by its results.
void run_node(const Node& node, Values& stack, const Surroundings& surroundings) {
  switch (node.kind) {
    case Node::Kind::Operator:
      node.op->callBoxed(stack);  // NOLINT(bugprone-unchecked-optional-access): by its kind.
      break;
    case Node::Kind::Arithmetic:
      stack = {node.function(stack)};
      break;
    case Node::Kind::GradMode: {
      const c10::AutoGradMode mode(is_true(stack[0]));
      stack = run_graph(*node.bodies[0], without_first(1, std::move(stack)), surroundings);
      break;
    }
    case Node::Kind::Autocast:
      stack = run_with_autocast(*node.bodies[0], std::move(stack), surroundings);
      break;
    case Node::Kind::Cond:
      stack = run_cond(node, std::move(stack), surroundings);
      break;
    case Node::Kind::WhileLoop:
      stack = run_loop(node, std::move(stack), surroundings);
      break;
    case Node::Kind::Checkpoint:
      stack = run_checkpoint(node, std::move(stack), surroundings);
      break;
  }
}

class Frame {
 public:
  Frame(const Graph& graph, const Surroundings& surroundings)
      : slots_(graph.slot_count), surroundings_(&surroundings) {}

  c10::IValue& operator[](Slot slot) { return slots_[slot]; }

  void load(const std::vector<Argument>& arguments, Values& stack) const {
    stack.clear();
    for (const Argument& argument : arguments) {
      stack.push_back(load(argument));
    }
  }

  void store(const std::vector<Argument>& outputs, Values& results) {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].kind == Argument::Kind::Constant) {
        continue;
      }
      if (i >= results.size()) {
        throw Malformed("it gave {} results, where the graph has more", results.size());
      }
      if (outputs[i].kind == Argument::Kind::List) {
        Values items = results[i].toListRef().vec();
        store(outputs[i].items, items);
      } else if (outputs[i].kind == Argument::Kind::Value) {
        slots_[outputs[i].slot] = std::move(results[i]);
      }
    }
  }

 private:
  [[nodiscard]] c10::IValue load(const Argument& argument) const {
    switch (argument.kind) {
      case Argument::Kind::Constant:
        return argument.constant;
      case Argument::Kind::Value:
        return argument.type ? converted(slots_[argument.slot], *argument.type)
                             : slots_[argument.slot];
      case Argument::Kind::Device:
        return surroundings_->device;
      case Argument::Kind::List:
        break;
    }
    c10::impl::GenericList list(argument.type);
    list.reserve(argument.items.size());
    for (const Argument& item : argument.items) {
      list.push_back(load(item));
    }
    return list;
  }

  Values slots_;
  const Surroundings* surroundings_;
};

std::string describe(const Node& node) {
  const std::string path = node.calls.empty() ? "" : node.calls.back().path;
  return fmt::format("{} in {}", node.target, path.empty() ? "the model's forward" : path);
}

}  // namespace

Values run_graph(const Graph& graph, Values inputs, const Surroundings& surroundings) {
  Frame frame(graph, surroundings);
  for (std::size_t i = 0; i < graph.inputs.size(); ++i) {
    frame[graph.inputs[i]] = std::move(inputs.at(i));
  }
  Values stack;
  for (const Node& node : graph.nodes) {
    try {
      frame.load(node.inputs, stack);
      run_node(node, stack, surroundings);
      frame.store(node.outputs, stack);
    } catch (c10::Error& error) {
      error.add_context("while libfsdp ran " + describe(node));
      throw;
    } catch (const Malformed& error) {
      fail("can't run {}: {}", describe(node), error.what());
    }
    for (const Slot slot : node.last_uses) {
      frame[slot] = {};
    }
  }
  frame.load(graph.outputs, stack);
  return stack;
}

}  // namespace fsdp::detail::importing

#include "import/graph_reader.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <limits>

#include "import/custom_function.h"

namespace fsdp::detail::importing {
namespace {

constexpr std::string_view kOperators = "torch.ops.";
constexpr std::string_view kRegions = "torch.ops.higher_order.";

// From a target such as "torch.ops.aten.add.Tensor".
c10::OperatorHandle operator_named(std::string_view target) {
  const std::vector<std::string_view> parts = c10::split(target.substr(kOperators.size()), '.');
  if (parts.size() == 3) {
    const c10::OperatorName name(fmt::format("{}::{}", parts[0], parts[1]),
                                 parts[2] == "default" ? "" : std::string(parts[2]));
    if (const auto op = c10::Dispatcher::singleton().findSchema(name)) {
      return *op;
    }
  }
  throw Malformed(
      "that operator is not registered in this process. Link or dlopen the library that defines it "
      "in C++. One that is defined in Python can't run here");
}

// Whether the inputs of a `slice` after its tensor and its dimension stand for Python's `:`.
bool takes_everything(const std::vector<Argument>& inputs) {
  const auto is = [&](std::size_t position, std::int64_t value) {
    const Argument& input = inputs.at(position);
    return input.kind == Argument::Kind::Constant && input.constant.isInt() &&
           input.constant.toInt() == value;
  };
  return is(2, 0) && is(3, std::numeric_limits<std::int64_t>::max()) && is(4, 1);
}

// Puts an operator with the same result in the place of some that export records.
void substitute(Node& node) {
  if (node.target == "torch.ops.aten.view.default") {
    // Export leaves out a `contiguous()` that had nothing to do, but a kernel of another device may
    // lay its result out otherwise. Where `view` works, `reshape` does the same.
    node.op = operator_named("torch.ops.aten.reshape.default");
  } else if (node.target == "torch.ops.aten.slice.Tensor" && takes_everything(node.inputs)) {
    // Python skips it, and its backward would copy the whole gradient.
    node.op = operator_named("torch.ops.aten.alias.default");
    node.inputs.resize(1);
  }
}

void read_operator(const Json& json, Scope& scope, Node& node) {
  const c10::OperatorHandle op = operator_named(node.target);
  const std::vector<c10::Argument>& expected = op.schema().arguments();
  std::map<std::string, Argument> given;
  for (const Json& input : list_in(json.at("inputs"))) {
    given[text_in(input.at("name"))] = scope.use(input.at("arg"));
  }
  for (const c10::Argument& each : expected) {
    if (auto found = given.extract(each.name())) {
      concerning("argument", each.name(), [&] { give_type(found.mapped(), each); });
      node.inputs.push_back(std::move(found.mapped()));
    } else if (const std::optional<c10::IValue>& value = each.default_value()) {
      node.inputs.push_back({.constant = *value});
    } else {
      throw Malformed("the argument '{}' is missing", each.name());
    }
  }
  if (!given.empty()) {
    throw Malformed("this LibTorch's operator has no argument '{:.60}'", given.begin()->first);
  }
  node.op = op;
  substitute(node);
}

// Regions and arithmetic take and give plain sequences of values.
void append_flat(std::vector<Argument>& arguments, Argument argument) {
  if (argument.kind == Argument::Kind::List) {
    for (Argument& item : argument.items) {
      if (item.kind == Argument::Kind::List) {
        throw Malformed("a list of lists is not supported here");
      }
      arguments.push_back(std::move(item));
    }
  } else {
    arguments.push_back(std::move(argument));
  }
}

// A region lies in the calls that all of its nodes lie in.
std::vector<ModuleCall> calls_around(const Graph& body, std::vector<ModuleCall> calls) {
  for (const Node& inner : body.nodes) {
    if (!inner.calls.empty()) {
      calls.erase(std::ranges::mismatch(calls, inner.calls).in1, calls.end());
    }
  }
  return calls;
}

}  // namespace

// The stack is "id,path,class" for each call, with semicolons between.
void GraphReader::read_metadata(const Json& json, Node& node) {
  const std::string stack = json.value("nn_module_stack", "");
  for (const std::string_view call : c10::split(stack, ';')) {
    const std::vector<std::string_view> parts = c10::split(call, ',');
    if (parts.size() == 3 && !parts[0].starts_with("_empty_nn_module_stack")) {
      node.calls.push_back({.id = std::string(parts[0]), .path = std::string(parts[1])});
      classes.emplace(parts[1], parts[2].substr(parts[2].rfind('.') + 1));
    }
  }
  if (custom_function.empty()) {
    custom_function = custom_function_in(json);
  }
}

void GraphReader::read_region(const Json& json, Scope& scope, Node& node) {
  struct Shape {
    Node::Kind kind;
    std::size_t bodies;
    std::size_t own_inputs;
  };
  static const std::map<std::string_view, Shape> shapes = {
      {"wrap_with_set_grad_enabled", {Node::Kind::GradMode, 1, 1}},
      {"wrap_with_autocast", {Node::Kind::Autocast, 1, 4}},
      {"cond", {Node::Kind::Cond, 2, 1}},
      {"while_loop", {Node::Kind::WhileLoop, 2, 0}}};
  const auto shape = shapes.find(std::string_view(node.target).substr(kRegions.size()));
  if (shape == shapes.end()) {
    throw Malformed(
        "of the higher-order operators, only cond, while_loop, and regions of no_grad and autocast "
        "are supported");
  }
  node.kind = shape->second.kind;
  for (const Json& input : list_in(json.at("inputs"))) {
    if (const auto [kind, value] = variant_in(input.at("arg")); kind == "as_graph") {
      node.bodies.push_back(std::make_shared<Graph>(read(value.at("graph"))));
    } else {
      append_flat(node.inputs, scope.use(input.at("arg")));
    }
  }
  const auto fits = [&](const auto& body) {
    return body->inputs.size() + shape->second.own_inputs == node.inputs.size();
  };
  if (node.bodies.size() != shape->second.bodies || !std::ranges::all_of(node.bodies, fits)) {
    throw Malformed("its inputs don't fit its graphs");
  }
  if (node.kind == Node::Kind::Autocast) {
    // Its first input becomes the device to cast on.
    const Json device = {
        {"as_device", {{"type", json.at("inputs").at(0).at("arg").at("as_string")}}}};
    node.inputs.front() = scope.use(device);
  }
  if (node.kind == Node::Kind::Autocast || node.kind == Node::Kind::GradMode) {
    node.calls = calls_around(*node.bodies.front(), node.calls);
  }
}

Node GraphReader::read_node(const Json& json, Scope& scope) {
  Node node{.target = text_in(json.at("target"))};
  concerning("the operator", node.target.substr(0, 200), [&] {
    read_metadata(json.at("metadata"), node);
    if (node.target.starts_with(kRegions)) {
      read_region(json, scope, node);
    } else if (node.target.starts_with(kOperators)) {
      read_operator(json, scope, node);
    } else if (node.function = number_function(node.target); node.function) {
      node.kind = Node::Kind::Arithmetic;
      for (const Json& input : list_in(json.at("inputs"))) {
        append_flat(node.inputs, scope.use(input.at("arg")));
      }
    } else {
      throw Malformed("it is a Python function, which can't run here");
    }
    for (const Json& output : list_in(json.at("outputs"))) {
      node.op ? node.outputs.push_back(scope.define(output))
              : append_flat(node.outputs, scope.define(output));
    }
  });
  return node;
}

Graph GraphReader::read(const Json& json) {
  Scope scope(device_);
  Graph graph;
  for (const Json& input : list_in(json.at("inputs"))) {
    // An input that export made a constant has no name, and nothing reads it.
    Argument value = scope.define(input);
    if (value.kind != Argument::Kind::Value) {
      value = scope.define({{"as_name", fmt::format("constant {}", graph.inputs.size())}});
    }
    graph.inputs.push_back(value.slot);
  }
  for (const Json& node : list_in(json.at("nodes"))) {
    // These assert the device and the dtypes of the export, where a run has its own.
    if (node.at("target") != "torch.ops.aten._assert_tensor_metadata.default") {
      graph.nodes.push_back(read_node(node, scope));
    }
  }
  for (const Json& output : list_in(json.at("outputs"))) {
    append_flat(graph.outputs, scope.use(output));
  }
  graph.slot_count = scope.slot_count();
  return graph;
}

}  // namespace fsdp::detail::importing

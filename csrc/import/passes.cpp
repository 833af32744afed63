#include "import/passes.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace fsdp::detail::importing {
namespace {

// For each slot, the number of the last node that has it. An output outlasts all nodes.
std::vector<std::size_t> last_nodes_of(const Graph& graph) {
  std::vector<std::size_t> last(graph.slot_count);
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    for_each_slot(graph.nodes[i].outputs, [&](Slot slot) { last[slot] = i; });
    for_each_slot(graph.nodes[i].inputs, [&](Slot slot) { last[slot] = i; });
  }
  for_each_slot(graph.outputs, [&](Slot slot) { last[slot] = graph.nodes.size(); });
  return last;
}

// The body keeps the numbers of the slots. `is_read_later` says which must leave it.
template <typename Predicate>
Node enclose(std::span<Node> nodes, std::size_t slot_count, const Predicate& is_read_later) {
  Node region{.kind = Node::Kind::Checkpoint, .target = "activation_checkpoint"};
  Graph& body = *region.bodies.emplace_back(std::make_shared<Graph>(Graph{slot_count}));
  std::set<Slot> known;
  for (Node& node : nodes) {
    for_each_slot(node.inputs, [&](Slot slot) {
      if (known.insert(slot).second) {
        body.inputs.push_back(slot);
        region.inputs.push_back({.kind = Argument::Kind::Value, .slot = slot});
      }
    });
    for_each_slot(node.outputs, [&](Slot slot) {
      if (known.insert(slot); is_read_later(slot)) {
        body.outputs.push_back({.kind = Argument::Kind::Value, .slot = slot});
      }
    });
    body.nodes.push_back(std::move(node));
  }
  region.outputs = body.outputs;
  return region;
}

}  // namespace

void add_checkpoints(Graph& graph, const ModulesByPath& modules) {
  const std::vector<std::size_t> last_nodes = last_nodes_of(graph);
  // Export adds nodes that belong to no call, so a call is all from its first node to its last.
  std::map<std::string, std::size_t> ends;
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const ModuleCall& call : graph.nodes[i].calls) {
      ends[call.id] = i + 1;
    }
  }
  std::vector<Node> result;
  for (std::size_t first = 0; first < graph.nodes.size();) {
    const std::vector<ModuleCall> calls = graph.nodes[first].calls;
    const auto call = std::ranges::find_if(
        calls, [&](const ModuleCall& each) { return modules.contains(each.path); });
    if (call == calls.end()) {
      for (const auto& body : graph.nodes[first].bodies) {
        add_checkpoints(*body, modules);
      }
      result.push_back(std::move(graph.nodes[first++]));
      continue;
    }
    const std::size_t end = ends.at(call->id);
    result.push_back(enclose(std::span(graph.nodes).subspan(first, end - first), graph.slot_count,
                             [&](Slot slot) { return last_nodes[slot] >= end; }));
    result.back().module = modules.at(call->path);
    result.back().calls = {calls.begin(), call + 1};
    first = end;
  }
  graph.nodes = std::move(result);
}

void find_last_uses(Graph& graph) {
  const std::vector<std::size_t> last_nodes = last_nodes_of(graph);
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    Node& node = graph.nodes[i];
    const auto note = [&](Slot slot) {
      if (last_nodes[slot] == i) {
        node.last_uses.push_back(slot);
      }
    };
    for_each_slot(node.inputs, note);
    for_each_slot(node.outputs, note);
    for (const auto& body : node.bodies) {
      find_last_uses(*body);
    }
  }
}

}  // namespace fsdp::detail::importing

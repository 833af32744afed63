#include "import/ties.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <numeric>

#include "import/module_tree.h"

namespace fsdp::detail::importing {
namespace {

using Positions = std::vector<std::size_t>;

std::int64_t end_in_file(const StoredTensor& stored) {
  return stored.offset +
         (stored.strides.empty()
              ? stored.type.bytes()
              : static_cast<std::int64_t>(at::detail::computeStorageNbytes(
                    stored.type.sizes, stored.strides, c10::elementSize(stored.type.dtype))));
}

// Tensors that shared their memory in Python share their bytes in the file.
void tie_by_place(const std::vector<Lifted>& lifted, Positions& ties) {
  Positions order;
  for (std::size_t i = 0; i < lifted.size(); ++i) {
    if (lifted[i].has_values && lifted[i].stored.type.bytes() > 0) {
      order.push_back(i);
    }
  }
  std::ranges::stable_sort(order, {}, [&](std::size_t i) { return lifted[i].stored.offset; });
  std::optional<std::size_t> farthest;
  for (const std::size_t i : order) {
    const Lifted& next = lifted[i];
    const Lifted& last = lifted[farthest.value_or(i)];
    if (farthest && next.stored.offset < end_in_file(last.stored)) {
      if (next.stored.offset == last.stored.offset && next.stored.type == last.stored.type &&
          next.stored.strides == last.stored.strides && next.kind == last.kind) {
        ties[i] = *farthest;
      } else if (next.kind == Lifted::Kind::Parameter || last.kind == Lifted::Kind::Parameter) {
        throw Malformed(
            "'{}' and '{}' are different tensors over the same memory, and would train apart here. "
            "Use one parameter in both places, and take any view of it in forward",
            last.name, next.name);
      }
    }
    if (!farthest || end_in_file(next.stored) > end_in_file(last.stored)) {
      farthest = i;
    }
  }
}

// The file says nothing of memory. But a module that reads a parameter of another, and not its own
// of the same shape, has the two tied.
void tie_by_use(const Program& program, const std::map<std::string, std::string>& given,
                Positions& ties) {
  const std::vector<Lifted>& lifted = program.lifted;
  const std::set<Slot> read = slots_read_by(*program.graph);
  std::set<std::pair<std::string, Slot>> read_in_module;
  for (const Node& node : program.graph->nodes) {
    for_each_slot(node.inputs, [&](Slot slot) {
      read_in_module.emplace(node.calls.empty() ? "" : node.calls.back().path, slot);
    });
  }
  for (std::size_t i = 0; i < lifted.size(); ++i) {
    const Lifted& unread = lifted[i];
    if (unread.has_values || unread.kind != Lifted::Kind::Parameter || read.contains(unread.slot) ||
        given.contains(unread.name)) {
      continue;
    }
    const std::string module = split_path(unread.name).first;
    Positions alike;
    Positions likely;
    for (std::size_t other = 0; other < lifted.size(); ++other) {
      if (lifted[other].kind == unread.kind && read.contains(lifted[other].slot) &&
          lifted[other].stored.type == unread.stored.type) {
        alike.push_back(other);
        if (read_in_module.contains({module, lifted[other].slot}) &&
            split_path(lifted[other].name).first != module &&
            split_path(lifted[other].name).second == split_path(unread.name).second) {
          likely.push_back(other);
        }
      }
    }
    if (likely.size() == 1) {
      ties[i] = likely.front();
    } else if (!alike.empty()) {
      fail(
          "the graph never reads '{0}', which may be tied to another parameter such as '{1}'. An "
          "export on the meta device doesn't record that. Set LoadModelOptions::ties to "
          "{{{{\"{0}\", \"{1}\"}}}}, or map it to its own name if it is not tied.",
          unread.name, lifted[alike.back()].name);
    }
  }
}

}  // namespace

std::set<Slot> slots_read_by(const Graph& graph) {
  std::set<Slot> read;
  const auto insert = [&](Slot slot) { read.insert(slot); };
  for (const Node& node : graph.nodes) {
    for_each_slot(node.inputs, insert);
  }
  for_each_slot(graph.outputs, insert);
  return read;
}

Positions find_ties(const Program& program, const std::map<std::string, std::string>& given) {
  const std::vector<Lifted>& lifted = program.lifted;
  Positions ties(lifted.size());
  std::iota(ties.begin(), ties.end(), 0);
  tie_by_place(lifted, ties);
  tie_by_use(program, given, ties);
  const auto position_of = [&](const std::string& name) {
    const auto found = std::ranges::find(lifted, name, &Lifted::name);
    if (found == lifted.end() || found->kind != Lifted::Kind::Parameter || found->has_values) {
      fail("LoadModelOptions::ties has '{}'; expected a parameter that was on the meta device",
           name);
    }
    return static_cast<std::size_t>(found - lifted.begin());
  };
  for (const auto& [name, other] : given) {
    const std::size_t from = ties[position_of(name)];
    const std::size_t to = ties[position_of(other)];
    if (lifted[from].stored.type != lifted[to].stored.type) {
      fail("LoadModelOptions::ties has '{}' of {} and '{}' of {}, which can't be tied", name,
           lifted[from].stored.type.text(), other, lifted[to].stored.type.text());
    }
    std::ranges::replace(ties, from, to);
  }
  return ties;
}

}  // namespace fsdp::detail::importing

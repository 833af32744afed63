#include "compat/graph.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/variable.h>

#include <memory>
#include <string>
#include <typeinfo>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "support/fail.h"

namespace fsdp::compat {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using torch::autograd::variable_list;

// Versions of LibTorch differ in the pointer that holds a node.
template <typename Derived, typename Pointer = decltype(Edge::function)>
auto new_node() {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<Node>>) {
    return std::make_shared<Derived>();
  } else {
    return c10::make_intrusive<Derived>();
  }
}

// Depth first. It goes on through an edge if `visit` returns true, and into each node once.
void walk_edges(edge_list& roots, const std::function<bool(Edge&)>& visit) {
  std::unordered_set<const Node*> seen;
  for (std::vector<edge_list*> open{&roots}; !open.empty();) {
    edge_list& edges = *open.back();
    open.pop_back();
    for (Edge& edge : edges) {
      if (visit(edge) && seen.insert(edge.function.get()).second) {
        open.push_back(&edge.function->next_edges());
      }
    }
  }
}

const at::Tensor* leaf_behind(const Edge& edge) {
  const auto* const accumulator = dynamic_cast<const AccumulateGrad*>(edge.function.get());
  return accumulator == nullptr ? nullptr : &accumulator->variable;
}

// A leaf that the function made itself, and a cast from autocast's cache, are new each time.
bool leads_to_the_same(const Edge& before, const Edge& now) {
  if (const at::Tensor* const leaf = leaf_behind(before)) {
    return leaf_behind(now) != nullptr &&
           (leaf->is_same(*leaf_behind(now)) || leaf->use_count() == 1);
  }
  return before == now || (before.function->name() == "ToCopyBackward0" &&
                           now.function->name() == before.function->name());
}

// Stands for all that lies outside, so that the inner backward ends there. Asking autograd for the
// gradients at the real edges would not do: one of them may lead on to another.
struct Outside final : Node {
 protected:
  variable_list apply(variable_list&& /*gradients*/) override { return {}; }
};

class Recomputation final : public Node {
 public:
  [[nodiscard]] std::string name() const override { return "ActivationCheckpointBackward"; }

  void release_variables() override { rerun_ = nullptr; }

  void take_place_of(edge_list roots, std::vector<std::size_t> outputs,
                     const std::function<bool(const Edge&)>& is_inside, Rerun rerun) {
    outputs_ = std::move(outputs);
    rerun_ = std::move(rerun);
    std::unordered_map<Edge, std::uint32_t> exits;
    walk_edges(roots, [&](const Edge& edge) {
      Turn& turn = turns_.emplace_back();
      if (is_inside(edge)) {
        turn.inner = &type_behind(edge);
      } else if (edge.is_valid()) {
        const auto [known, first] = exits.emplace(edge, num_outputs());
        turn.exit = known->second;
        if (first) {
          add_next_edge(edge);
        }
      }
      return turn.inner != nullptr;
    });
    exits_ = next_edges();
    versions_ = versions_of_leaves();
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    if (!rerun_) {
      detail::fail(
          "a backward came through activation_checkpoint a second time. Pass retain_graph to the "
          "first.");
    }
    if (versions_of_leaves() != versions_) {
      detail::fail(
          "a weight that activation_checkpoint uses has been modified by an inplace operation "
          "since "
          "the forward, so that can't be repeated");
    }
    const variable_list outputs = rerun_();
    versions_ = versions_of_leaves();  // The function itself may write, as under `max_norm`.
    edge_list roots;
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      require_same_path(outputs_[i] < outputs.size() && outputs[outputs_[i]].defined() &&
                        input_metadata(i).is_same_shape(outputs[outputs_[i]]));
      roots.push_back(torch::autograd::impl::gradient_edge(outputs[outputs_[i]]));
    }
    return differentiate(std::move(roots), gradients);
  }

 private:
  // One edge of the walk. With neither member, it leads nowhere.
  struct Turn {
    const std::type_info* inner = nullptr;
    std::optional<std::uint32_t> exit;
  };

  static const std::type_info& type_behind(const Edge& edge) {
    const Node& node = *edge.function;
    return typeid(node);
  }

  static void require_same_path(bool same) {
    if (!same) {
      detail::fail(
          "the function in activation_checkpoint ran other operators in backward than in forward, "
          "or used other weights. Nothing that it depends on may change between the two.");
    }
  }

  [[nodiscard]] std::vector<std::int64_t> versions_of_leaves() const {
    std::vector<std::int64_t> versions;
    for (const Edge& edge : exits_) {
      if (const at::Tensor* const leaf = leaf_behind(edge)) {
        versions.push_back(leaf->unsafeGetTensorImpl()->version_counter().current_version());
      }
    }
    return versions;
  }

  variable_list differentiate(edge_list roots, const variable_list& gradients) {
    const auto outside = new_node<Outside>();
    for (const Edge& edge : exits_) {
      auto& metadata =
          outside->mutable_input_metadata(outside->add_input_metadata(undefined_input()));
      std::destroy_at(&metadata);  // It can't be assigned.
      std::construct_at(&metadata, edge.function->input_metadata(edge.input_nr));
    }
    // Under `create_graph`, the gradients' history goes through these nodes.
    std::vector<std::pair<Edge*, Edge>> cut;
    const auto mend = c10::make_scope_exit([&] {
      for (auto& [place, edge] : cut) {
        *place = std::move(edge);
      }
    });
    auto turn = turns_.begin();
    walk_edges(roots, [&](Edge& edge) {
      require_same_path(turn != turns_.end());
      const auto [inner, exit] = *turn++;
      require_same_path(edge.is_valid() == (inner != nullptr || exit) &&
                        (inner == nullptr || *inner == type_behind(edge)));
      if (exit) {
        require_same_path(leads_to_the_same(exits_[*exit], edge));
        cut.emplace_back(&edge, std::exchange(edge, Edge(outside, *exit)));
      }
      return inner != nullptr;
    });
    require_same_path(turn == turns_.end());
    return run_to(outside, roots, gradients);
  }

  variable_list run_to(const decltype(Edge::function)& outside, const edge_list& all_roots,
                       const variable_list& all_gradients) {
    edge_list roots;
    variable_list gradients;
    for (std::size_t i = 0; i < all_roots.size(); ++i) {
      if (all_gradients[i].defined()) {
        roots.push_back(all_roots[i]);
        gradients.push_back(all_gradients[i]);
      }
    }
    edge_list wanted;
    for (std::uint32_t exit = 0; exit < num_outputs(); ++exit) {
      if (task_should_compute_output(exit)) {
        wanted.emplace_back(outside, exit);
      }
    }
    variable_list results(num_outputs());
    if (!roots.empty() && !wanted.empty()) {
      const bool create_graph = c10::GradMode::is_enabled();
      variable_list found = torch::autograd::Engine::get_default_engine().execute(
          roots, gradients, create_graph, create_graph, /*accumulate_grad=*/false, wanted);
      for (std::size_t i = 0; i < wanted.size(); ++i) {
        results[wanted[i].input_nr] = std::move(found[i]);
      }
    }
    return results;
  }

  Rerun rerun_;
  std::vector<std::size_t> outputs_;  // Those of the function that are this node's.
  std::vector<Turn> turns_;
  edge_list exits_;  // A copy of our edges, which an outer recomputation may cut.
  std::vector<std::int64_t> versions_;
};

}  // namespace

void collapse_graph(const std::vector<at::Tensor*>& outputs, NewNodes nodes, Rerun rerun) {
  const auto is_inside = [&](const Edge& edge) {
    return edge.is_valid() && nodes.include(*edge.function);
  };
  edge_list roots;
  std::vector<std::size_t> numbers;
  for (std::size_t number = 0; number < outputs.size(); ++number) {
    if (const at::Tensor& output = *outputs[number]; output.defined()) {
      if (Edge edge = torch::autograd::impl::gradient_edge(output); is_inside(edge)) {
        roots.push_back(std::move(edge));
        numbers.push_back(number);
      }
    }
  }
  const auto node = new_node<Recomputation>();
  node->take_place_of(std::move(roots), numbers, is_inside, std::move(rerun));
  for (const std::size_t number : numbers) {
    at::Tensor& output = *outputs[number];
    output = output.tensor_data();
    torch::autograd::impl::set_gradient_edge(output, Edge(node, node->add_input_metadata(output)));
  }
}

}  // namespace fsdp::compat

#include "compat/autograd.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/flat_hash_map.h>
#include <fsdp/error.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <string_view>
#include <unordered_set>
#include <utility>

namespace fsdp::compat {
namespace {

namespace autograd = torch::autograd;

// A reentrant task has ended: asks again once the node that started it has returned.
class Requeue : public autograd::FunctionPostHook {
 public:
  explicit Requeue(std::function<void()> finish) : finish_(std::move(finish)) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    if (finish_) {  // The node runs again if the graph is retained.
      at_end_of_backward(std::exchange(finish_, nullptr));
    }
    return outputs;
  }

 private:
  std::function<void()> finish_;
};

// The two halves of `around_custom_nodes`.
struct Bracket {
  std::function<std::function<void()>()> before;
  std::function<void()> after;
};

class OpenBracket : public autograd::FunctionPreHook {
 public:
  explicit OpenBracket(std::shared_ptr<Bracket> bracket) : bracket_(std::move(bracket)) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    bracket_->after = bracket_->before();
    return gradients;
  }

 private:
  std::shared_ptr<Bracket> bracket_;
};

class CloseBracket : public autograd::FunctionPostHook {
 public:
  explicit CloseBracket(std::shared_ptr<Bracket> bracket) : bracket_(std::move(bracket)) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    std::exchange(bracket_->after, nullptr)();
    return outputs;
  }

 private:
  std::shared_ptr<Bracket> bracket_;
};

// These reach data only through operators.
bool is_generated(const autograd::Node& node) {
  return std::string_view(typeid(node).name()).starts_with("N5torch8autograd9generated");
}

struct NoDerivative : autograd::Function<NoDerivative> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& /*input*/,
                            at::Tensor* result, const std::string& message) {
    context->saved_data["message"] = message;
    return std::move(*result);
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& /*gradients*/) {
    throw UsageError(context->saved_data["message"].toStringRef());
  }
};

struct GradientTo : autograd::Function<GradientTo> {
  static at::Tensor forward(autograd::AutogradContext* /*context*/, const at::Tensor& /*leaf*/,
                            const at::Tensor* values) {
    return values->detach();
  }

  // Autograd casts it to the leaf's dtype.
  static autograd::variable_list backward(autograd::AutogradContext* /*context*/,
                                          const autograd::variable_list& gradients) {
    return {gradients[0], {}};
  }
};

struct Copied : autograd::Function<Copied> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& target,
                            const at::Tensor& /*source*/) {
    context->mark_dirty({target});
    return target;
  }

  static autograd::variable_list backward(autograd::AutogradContext* /*context*/,
                                          const autograd::variable_list& gradients) {
    return {{}, gradients[0]};
  }
};

struct Linear : autograd::Function<Linear> {
  struct Saved : torch::CustomClassHolder {
    Saved(LinearMap map, int order) : map(std::move(map)), order(order) {}
    LinearMap map;
    int order;
  };

  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& input,
                            const c10::intrusive_ptr<Saved>& saved) {
    context->saved_data["map"] = c10::IValue::make_capsule(saved);
    return saved->map(input, saved->order);
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    const auto saved =
        c10::static_intrusive_pointer_cast<Saved>(context->saved_data["map"].toCapsule());
    return {apply(gradients[0], c10::make_intrusive<Saved>(saved->map, saved->order + 1)), {}};
  }
};

}  // namespace

int graph_task_id() {
  return autograd::get_current_graph_task_id();
}

bool accumulates_everywhere() {
  const auto* const restricted_to = autograd::get_current_graph_task_exec_info();
  return restricted_to != nullptr && restricted_to->empty();
}

void visit_graph(c10::function_ref<void(const at::Tensor&)> leaf,
                 c10::function_ref<void(const autograd::Node&)> other) {
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): callers need no order.
  for (const autograd::Node* const node : *autograd::get_current_graph_task_nodes_in_graph()) {
    if (node->sequence_nr() != UINT64_MAX) {
      other(*node);
    } else if (const auto* const sink = dynamic_cast<const autograd::AccumulateGrad*>(node)) {
      leaf(sink->variable);
    }
  }
}

void at_end_of_backward(std::function<void()> finish) {
  autograd::Engine::get_default_engine().queue_callback([finish = std::move(finish)]() mutable {
    if (const auto outer = autograd::get_current_node()) {
      outer->add_post_hook(std::make_unique<Requeue>(std::move(finish)));
    } else {
      finish();
    }
  });
}

NewNodes::NewNodes()
    : thread_(at::RecordFunction::currentThreadId()), first_number_(at::sequence_number::peek()) {}

bool NewNodes::include(const autograd::Node& node) const {
  // A leaf's accumulator has the highest number, whenever it was made.
  return node.thread_id() == thread_ && node.sequence_nr() >= first_number_ &&
         node.sequence_nr() != UINT64_MAX;
}

bool NewNodes::follow(const autograd::Node& node) const {
  return node.thread_id() == thread_ && node.sequence_nr() < first_number_;
}

void around_custom_nodes(const std::vector<at::Tensor>& outputs, NewNodes nodes,
                         const std::function<std::function<void()>()>& before) {
  ska::flat_hash_set<autograd::Node*> seen;
  std::vector<autograd::Node*> open;
  const auto reach = [&](autograd::Node* node) {
    if (node != nullptr && nodes.include(*node) && seen.insert(node).second) {
      open.push_back(node);
    }
  };
  for (const at::Tensor& output : outputs) {
    reach(output.defined() ? output.grad_fn().get() : nullptr);
  }
  while (!open.empty()) {
    autograd::Node& node = *open.back();
    open.pop_back();
    // A tensor subclass, such as DTensor, runs its operators with the trap turned off.
    if (!is_generated(node) ||
        (node.num_inputs() > 0 && node.input_metadata(0).is_tensor_subclass())) {
      const auto bracket = std::make_shared<Bracket>(Bracket{.before = before, .after = {}});
      node.add_pre_hook(std::make_unique<OpenBracket>(bracket));
      node.add_post_hook(std::make_unique<CloseBracket>(bracket));
    }
    for (const autograd::Edge& edge : node.next_edges()) {
      reach(edge.function.get());
    }
  }
}

at::Tensor without_derivative(const at::Tensor& input, at::Tensor result,
                              const std::string& message) {
  return input.requires_grad() ? NoDerivative::apply(input, &result, message) : result;
}

at::Tensor with_gradient_to(const at::Tensor& leaf, const at::Tensor& values) {
  return GradientTo::apply(leaf, &values);
}

void record_copy(const at::Tensor& target, const at::Tensor& source) {
  Copied::apply(target, source);
}

at::Tensor apply_linear(const at::Tensor& input, LinearMap map) {
  return Linear::apply(input, c10::make_intrusive<Linear::Saved>(std::move(map), 0));
}

void set_gradient_hook(const at::Tensor& leaf, std::unique_ptr<GradientHook> hook) {
  autograd::impl::set_post_acc_grad_hooks(leaf, std::move(hook));
}

GradientHook* gradient_hook(const at::Tensor& tensor) {
  const autograd::AutogradMeta* const meta = autograd::impl::get_autograd_meta(tensor);
  return meta == nullptr ? nullptr : meta->post_acc_grad_hooks_.get();
}

std::unique_ptr<GradientHook> take_gradient_hook(const at::Tensor& tensor) {
  autograd::AutogradMeta* const meta = autograd::impl::get_autograd_meta(tensor);
  return meta == nullptr ? nullptr : std::move(meta->post_acc_grad_hooks_);
}

}  // namespace fsdp::compat

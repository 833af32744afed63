#include "compat/autograd.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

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

}  // namespace

int graph_task_id() {
  return autograd::get_current_graph_task_id();
}

bool accumulates_everywhere() {
  const auto* const restricted_to = autograd::get_current_graph_task_exec_info();
  return restricted_to != nullptr && restricted_to->empty();
}

bool expects_gradient(const at::Tensor& leaf) {
  const auto node = autograd::impl::try_get_grad_accumulator(leaf);
  if (!node || !autograd::get_current_graph_task_nodes_in_graph()->contains(node.get())) {
    return false;
  }
  const auto& restricted_to = *autograd::get_current_graph_task_exec_info();
  const auto entry = restricted_to.find(node.get());
  return restricted_to.empty() || (entry != restricted_to.end() && entry->second.needed_);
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

void set_gradient_hook(const at::Tensor& leaf, std::unique_ptr<GradientHook> hook) {
  autograd::impl::set_post_acc_grad_hooks(leaf, std::move(hook));
}

GradientHook* gradient_hook(const at::Tensor& tensor) {
  const autograd::AutogradMeta* const meta = autograd::impl::get_autograd_meta(tensor);
  return meta == nullptr ? nullptr : meta->post_acc_grad_hooks_.get();
}

}  // namespace fsdp::compat

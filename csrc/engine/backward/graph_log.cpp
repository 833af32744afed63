#include "engine/backward/graph_log.h"

#include <algorithm>
#include <utility>

#include "compat/leaves.h"
#include "param/managed.h"

namespace fsdp::detail {

void GraphLog::note_use(const Parameter& parameter) {
  constexpr std::size_t kMaxForwards = 1024;
  if (compat::graph_task_id() != compat::kNoGraphTask) {
    return;
  }
  first_ = forwards_.empty() ? &parameter : first_;
  if (&parameter == first_ && forwards_.size() < kMaxForwards) {
    forwards_.push_back({.grad_reads = compat::shard_grad_reads()});
  }
  first_forward_of_.emplace(&parameter, std::ssize(forwards_) - 1);
}

void GraphLog::forget_uses() {
  forwards_.clear();
  first_forward_of_.clear();
  discarded_ = 0;
}

// A forward was discarded if every node of the graph is newer than its start. The last never
// counts, since the loss need not depend on the first parameter.
void GraphLog::note_graph() {
  if (tasks_.empty()) {
    discarded_ = std::max<std::int64_t>(std::ssize(forwards_) - 1, 0);
  }
  if (!tasks_.insert(compat::graph_task_id()).second) {
    return;
  }
  compat::visit_graph(
      [&](const at::Tensor& leaf) {
        if (find_by_storage(leaf) == nullptr) {
          leaves_.push_back(leaf);
        }
      },
      [&](const torch::autograd::Node& node) {
        while (discarded_ > 0 && forwards_[discarded_ - 1].nodes.follow(node)) {
          --discarded_;
        }
      });
}

GraphLog::Discarded GraphLog::discarded() const {
  if (discarded_ == 0) {
    return {};
  }
  Discarded result{
      .forwards = discarded_,
      .has_read_gradients = forwards_[discarded_].grad_reads != forwards_[0].grad_reads};
  for (const auto& [parameter, forward] : first_forward_of_) {
    if (forward < discarded_) {
      result.parameters.insert(parameter);
    }
  }
  return result;
}

std::vector<at::Tensor> GraphLog::finish() {
  tasks_.clear();
  forget_uses();
  return std::exchange(leaves_, {});
}

}  // namespace fsdp::detail

// A handle and its shard must agree on `requires_grad`, whichever of them the program sets it on.
// That call passes no dispatcher. Its only virtual step is on the tensor's AutogradMeta, and is
// marked `final`, so this file alone reads that header without the mark. The standard doesn't allow
// that, but the mark changes neither layout nor vtable, and LibTorch calls through the base class.
// `test/compat` fails if that ever changes.
//
// We know of no sound way. LibTorch casts every tensor's meta to AutogradMeta, so ours must derive
// from it, and each tensor owns its own, so the two can't share one. Defining the function ahead of
// LibTorch would make the weights depend on link order. Comparing the two flags later can't tell
// which call came last: freezing all `parameters()` and then setting one member's flag back leaves
// the same two flags as the freezing alone.

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/forward_grad.h>
#include <torch/csrc/autograd/function_hook.h>

// clang-format off
#define final  // NOLINT(clang-diagnostic-keyword-macro, readability-identifier-naming)
#include <torch/csrc/autograd/variable.h>
#undef final
// clang-format on

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "compat/dispatch.h"
#include "compat/leaves.h"
#include "support/interpreter.h"

namespace fsdp::compat {
namespace {

namespace autograd = torch::autograd;

// `autograd::grad` asks an input's accumulator for the gradient at the input's number. A shard has
// this one, which tells it from its handle. No operator's edge to a leaf uses the number.
constexpr int kShardNumber = 1;

std::atomic<std::int64_t>& grad_reads() {
  static std::atomic<std::int64_t> count = 0;
  return count;
}

class LinkedMeta : public autograd::AutogradMeta {
 public:
  struct Link {
    std::mutex mutex;
    LinkedMeta* handle = nullptr;
    LinkedMeta* shard = nullptr;
    std::function<void(LeafMisuse)> refuse;
  };

  explicit LinkedMeta(std::shared_ptr<Link> link) : link_(std::move(link)) {}
  LinkedMeta(const LinkedMeta&) = delete;
  LinkedMeta& operator=(const LinkedMeta&) = delete;

  ~LinkedMeta() override {
    const std::scoped_lock lock(link_->mutex);
    (link_->handle == this ? link_->handle : link_->shard) = nullptr;
  }

  /// Null for a tensor that is gone, or not linked.
  static Link* link_of(const at::Tensor& tensor) {
    const auto* const meta =
        tensor.defined() ? dynamic_cast<LinkedMeta*>(autograd::impl::get_autograd_meta(tensor))
                         : nullptr;
    return meta == nullptr ? nullptr : meta->link_.get();
  }

  void set_requires_grad(bool requires_grad, at::TensorImpl* self) override {
    AutogradMeta::set_requires_grad(requires_grad, self);
    const std::scoped_lock lock(link_->mutex);
    if (LinkedMeta* const other = link_->handle == this ? link_->shard : link_->handle) {
      other->requires_grad_ = requires_grad;
    }
  }

  const at::Tensor& grad() const override {
    const LinkedMeta* const shard = shard_of_handle();
    if (shard == nullptr || !shard->grad_.defined()) {
      return grad_;
    }
    const MemberGrad meaning = detail::interpreter().member_grad();
    if (meaning == MemberGrad::Refused) {
      link_->refuse(LeafMisuse::GradOfHandle);
    }
    return meaning == MemberGrad::TheShards ? shard->grad_ : grad_;
  }

  at::Tensor& mutable_grad() override {
    LinkedMeta* const shard = shard_of_handle();
    return shard != nullptr && detail::interpreter().member_grad() == MemberGrad::TheShards
               ? shard->grad_
               : grad_;
  }

 private:
  using MemberGrad = detail::Interpreter::MemberGrad;

  // For a read of `.grad`. The engine's own, in a `PlainScope`, doesn't count.
  [[nodiscard]] LinkedMeta* shard_of_handle() const {
    const std::scoped_lock lock(link_->mutex);
    if (link_->shard == this && !c10::impl::tls_is_dispatch_key_excluded(kTrapKey)) {
      grad_reads().fetch_add(1, std::memory_order_relaxed);
    }
    return link_->handle == this ? link_->shard : nullptr;
  }

  std::shared_ptr<Link> link_;
};

class LeafHook : public autograd::FunctionPreHook {
 public:
  using Function = std::function<at::Tensor(const at::Tensor& leaf, const at::Tensor& gradient)>;

  LeafHook(const at::Tensor& leaf, Function function)
      : leaf_(leaf.getIntrusivePtr()), function_(std::move(function)) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    return {function_(at::Tensor(leaf_.lock()), gradients[0])};
  }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> leaf_;  // It owns this.
  Function function_;
};

// The highest number at which `autograd::grad` wants the leaf's gradient. -1 in a backward.
int captured_number(const at::Tensor& leaf) {
  const auto* const wanted = autograd::get_current_graph_task_exec_info();
  int highest = -1;
  if (wanted != nullptr && !wanted->empty()) {
    const auto entry = wanted->find(autograd::impl::try_get_grad_accumulator(leaf).get());
    if (entry != wanted->end() && entry->second.captures_) {
      for (const auto& capture : *entry->second.captures_) {
        highest = std::max(highest, capture.input_idx_);
      }
    }
  }
  return highest;
}

}  // namespace

void link_leaves(const at::Tensor& handle, const at::Tensor& shard, const at::Tensor& original,
                 std::function<void(LeafMisuse)> refuse,
                 std::function<void(const at::Tensor& gradient)> take) {
  const auto link = std::make_shared<LinkedMeta::Link>();
  link->refuse = std::move(refuse);
  auto handle_meta = std::make_unique<LinkedMeta>(link);
  auto shard_meta = std::make_unique<LinkedMeta>(link);
  link->handle = handle_meta.get();
  link->shard = shard_meta.get();

  autograd::AutogradMeta& before = *autograd::impl::materialize_autograd_meta(original);
  handle_meta->set_requires_grad(before.requires_grad_, handle.unsafeGetTensorImpl());
  handle_meta->name_ = std::move(before.name_);
  handle_meta->hooks_ = std::move(before.hooks_);
  if (original.is_same(handle)) {
    handle_meta->grad_accumulator_ = std::move(before.grad_accumulator_);
  }
  handle_meta->cpp_hooks_list_ = shard_meta->cpp_hooks_list_ =
      before.cpp_hooks_list_ ? before.cpp_hooks_list_ : std::make_shared<autograd::hooks_list>();

  shard_meta->output_nr_ = kShardNumber;
  const auto hook = [link, take = std::move(take)](const at::Tensor& self,
                                                   const at::Tensor& gradient) {
    if (captured_number(self) >= 0) {
      link->refuse(LeafMisuse::GradForShard);
    }
    if (gradient.defined()) {
      take(gradient);
    }
    return at::Tensor();
  };
  shard_meta->hooks_.push_back(std::make_unique<LeafHook>(shard, hook));

  handle.unsafeGetTensorImpl()->set_autograd_meta(std::move(handle_meta));
  shard.unsafeGetTensorImpl()->set_autograd_meta(std::move(shard_meta));
}

void share_accumulator(const at::Tensor& handle) {
  if (LinkedMeta::Link* const link = LinkedMeta::link_of(handle)) {
    const std::scoped_lock lock(link->mutex);
    // A graph that holds the shard itself keeps its own accumulator while it lives.
    if (link->shard != nullptr && link->shard->grad_accumulator_.expired()) {
      link->shard->grad_accumulator_ = link->handle->grad_accumulator_;
    }
  }
}

int expected_gradients(const at::Tensor& handle) {
  LinkedMeta::Link& link = *LinkedMeta::link_of(handle);
  const std::scoped_lock lock(link.mutex);
  const auto& restricted_to = *autograd::get_current_graph_task_exec_info();
  int reached = 0;
  int wanted = 0;
  const autograd::Node* last = nullptr;
  for (const LinkedMeta* const meta : {link.handle, link.shard}) {
    autograd::Node* const node = meta == nullptr ? nullptr : meta->grad_accumulator_.lock().get();
    if (node != last && autograd::get_current_graph_task_nodes_in_graph()->contains(node)) {
      const auto entry = restricted_to.find(node);
      ++reached;
      if (restricted_to.empty() || (entry != restricted_to.end() && entry->second.needed_)) {
        ++wanted;
      }
    }
    last = node;
  }
  if (wanted > 0 && wanted < reached) {
    link.refuse(LeafMisuse::GradForShard);
  }
  return wanted;
}

std::int64_t shard_grad_reads() {
  return grad_reads();
}

void take_over_hooks(const at::Tensor& leaf) {
  autograd::AutogradMeta& meta = *autograd::impl::materialize_autograd_meta(leaf);
  // Given a list, `register_hook` adds to it, and takes it that something calls it.
  if (!meta.cpp_hooks_list_) {
    meta.cpp_hooks_list_ = std::make_shared<autograd::hooks_list>();
  }
  std::erase_if(meta.hooks_, [](const auto& hook) {
    return std::string_view(typeid(*hook.get()).name()).ends_with("CppFunctionTensorPreHookE");
  });
  const auto hook = [](const at::Tensor& self, const at::Tensor& gradient) {
    const int number = captured_number(self);
    if (number == kShardNumber) {
      LinkedMeta::link_of(self)->refuse(LeafMisuse::GradForShard);
    }
    return number < 0 ? gradient : run_hooks(self, gradient);
  };
  meta.hooks_.push_back(std::make_unique<LeafHook>(leaf, hook));
}

bool has_hooks(const at::Tensor& leaf) {
  const auto& hooks = autograd::impl::get_autograd_meta(leaf)->cpp_hooks_list_;
  return hooks && std::ranges::any_of(*hooks, [](const auto& hook) {
           const auto* const foreign = hook.template target<ForeignHooks>();
           return foreign != nullptr ? foreign->has_any() : hook != nullptr;
         });
}

void add_hooks(const at::Tensor& leaf, ForeignHooks hooks) {
  autograd::impl::get_autograd_meta(leaf)->cpp_hooks_list_->emplace_back(std::move(hooks));
}

void run_hooks_after_accumulation(const at::Tensor& leaf) {
  const autograd::hooks_list hooks = *autograd::impl::get_autograd_meta(leaf)->cpp_hooks_list_;
  for (const auto& hook : hooks) {
    if (const auto* const foreign = hook.target<ForeignHooks>()) {
      foreign->after_accumulation(leaf);
    }
  }
}

at::Tensor run_hooks(const at::Tensor& leaf, at::Tensor gradient) {
  // A copy, since a hook may remove itself.
  const autograd::hooks_list hooks = *autograd::impl::get_autograd_meta(leaf)->cpp_hooks_list_;
  for (const auto& hook : hooks) {
    if (const at::TensorBase result = hook ? hook(gradient) : at::TensorBase(); result.defined()) {
      gradient = at::Tensor(result);
    }
  }
  return gradient;
}

}  // namespace fsdp::compat

// `set_requires_grad` passes no dispatcher. It is a virtual call on the tensor's AutogradMeta, but
// marked final, so this file alone reads that header without the mark. The vtable is the same.
// Comparing the two flags later would not do: it can't tell which of two calls came last.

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
#include <mutex>
#include <utility>

#include "compat/leaves.h"
#include "support/host.h"

namespace fsdp::compat {
namespace {

namespace autograd = torch::autograd;

// `autograd::grad` asks an input's accumulator for the gradient at the input's number. A shard has
// this one, which tells it from its handle. No operator's edge to a leaf uses the number.
constexpr int kShardNumber = 1;

class LinkedMeta : public autograd::AutogradMeta {
 public:
  struct Link {
    std::mutex mutex;
    LinkedMeta* handle = nullptr;
    LinkedMeta* shard = nullptr;
    std::function<void(LeafMisuse)> refuse;
    bool shard_may_get_gradient = false;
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
    if (LinkedMeta* const twin = link_->handle == this ? link_->shard : link_->handle) {
      twin->requires_grad_ = requires_grad;
    }
  }

  const at::Tensor& grad() const override {
    const LinkedMeta* const shard = shard_of_handle();
    if (shard == nullptr || !shard->grad_.defined()) {
      return grad_;
    }
    const MemberGrad meaning = detail::host().member_grad();
    if (meaning == MemberGrad::Refused) {
      link_->refuse(LeafMisuse::GradOfHandle);
    }
    return meaning == MemberGrad::TheShards ? shard->grad_ : grad_;
  }

  at::Tensor& mutable_grad() override {
    LinkedMeta* const shard = shard_of_handle();
    return shard != nullptr && detail::host().member_grad() == MemberGrad::TheShards ? shard->grad_
                                                                                     : grad_;
  }

 private:
  using MemberGrad = detail::Host::MemberGrad;

  [[nodiscard]] LinkedMeta* shard_of_handle() const {
    const std::scoped_lock lock(link_->mutex);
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

void link_leaves(const at::Tensor& handle, const at::Tensor& shard,
                 std::function<void(LeafMisuse)> refuse) {
  const auto link = std::make_shared<LinkedMeta::Link>();
  link->refuse = std::move(refuse);
  auto handle_meta = std::make_unique<LinkedMeta>(link);
  auto shard_meta = std::make_unique<LinkedMeta>(link);
  link->handle = handle_meta.get();
  link->shard = shard_meta.get();

  autograd::AutogradMeta& before = *autograd::impl::materialize_autograd_meta(handle);
  handle_meta->set_requires_grad(before.requires_grad_, handle.unsafeGetTensorImpl());
  handle_meta->name_ = std::move(before.name_);
  handle_meta->hooks_ = std::move(before.hooks_);
  handle_meta->grad_accumulator_ = std::move(before.grad_accumulator_);
  handle_meta->cpp_hooks_list_ = shard_meta->cpp_hooks_list_ =
      before.cpp_hooks_list_ ? before.cpp_hooks_list_ : std::make_shared<autograd::hooks_list>();

  shard_meta->output_nr_ = kShardNumber;
  shard_meta->hooks_.push_back(
      std::make_unique<LeafHook>(shard, [link](const at::Tensor&, const at::Tensor& gradient) {
        if (!link->shard_may_get_gradient) {
          link->refuse(LeafMisuse::GradientAtShard);
        }
        return gradient;
      }));

  handle.unsafeGetTensorImpl()->set_autograd_meta(std::move(handle_meta));
  shard.unsafeGetTensorImpl()->set_autograd_meta(std::move(shard_meta));
  autograd::impl::set_version_counter(shard, autograd::impl::version_counter(handle));
}

void share_accumulator(const at::Tensor& handle) {
  if (LinkedMeta::Link* const link = LinkedMeta::link_of(handle)) {
    const std::scoped_lock lock(link->mutex);
    // A graph that holds the shard itself keeps its own accumulator while it lives.
    if (link->shard != nullptr &&
        (!link->shard_may_get_gradient || link->shard->grad_accumulator_.expired())) {
      link->shard_may_get_gradient = false;
      link->shard->output_nr_ = kShardNumber;
      link->shard->grad_accumulator_ = link->handle->grad_accumulator_;
    }
  }
}

void allow_local_gradient(const at::Tensor& shard) {
  LinkedMeta::Link& link = *LinkedMeta::link_of(shard);
  const std::scoped_lock lock(link.mutex);
  if (!std::exchange(link.shard_may_get_gradient, true)) {
    link.shard->grad_accumulator_.reset();
    link.shard->output_nr_ = 0;
  }
}

void take_over_hooks(const at::Tensor& leaf, std::function<void()> before_accumulation) {
  autograd::AutogradMeta& meta = *autograd::impl::materialize_autograd_meta(leaf);
  // Given a list, `register_hook` adds to it, and takes it that something calls it.
  if (!meta.cpp_hooks_list_) {
    meta.cpp_hooks_list_ = std::make_shared<autograd::hooks_list>();
  }
  std::erase_if(meta.hooks_, [](const auto& hook) {
    return std::string_view(typeid(*hook.get()).name()).ends_with("CppFunctionTensorPreHookE");
  });
  const auto hook = [before = std::move(before_accumulation)](const at::Tensor& self,
                                                              const at::Tensor& gradient) {
    const int number = captured_number(self);
    if (number == kShardNumber) {
      LinkedMeta::link_of(self)->refuse(LeafMisuse::GradForShard);
    }
    if (number < 0 && before && gradient.defined()) {
      before();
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

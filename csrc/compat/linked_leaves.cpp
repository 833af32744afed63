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

#include <mutex>
#include <utility>

#include "compat/autograd.h"

namespace fsdp::compat {
namespace {

namespace autograd = torch::autograd;

class LinkedMeta : public autograd::AutogradMeta {
 public:
  struct Link {
    std::mutex mutex;
    LinkedMeta* handle = nullptr;
    LinkedMeta* shard = nullptr;
    std::function<void()> refuse;
  };

  explicit LinkedMeta(std::shared_ptr<Link> link) : link_(std::move(link)) {}
  LinkedMeta(const LinkedMeta&) = delete;
  LinkedMeta& operator=(const LinkedMeta&) = delete;

  ~LinkedMeta() override {
    const std::scoped_lock lock(link_->mutex);
    (link_->handle == this ? link_->handle : link_->shard) = nullptr;
  }

  void set_requires_grad(bool requires_grad, at::TensorImpl* self) override {
    AutogradMeta::set_requires_grad(requires_grad, self);
    const std::scoped_lock lock(link_->mutex);
    if (LinkedMeta* const twin = link_->handle == this ? link_->shard : link_->handle) {
      twin->requires_grad_ = requires_grad;
    }
  }

  const at::Tensor& grad() const override {
    const std::scoped_lock lock(link_->mutex);
    if (link_->handle == this && link_->shard != nullptr && link_->shard->grad_.defined()) {
      link_->refuse();
    }
    return grad_;
  }

 private:
  std::shared_ptr<Link> link_;
};

}  // namespace

void link_leaves(const at::Tensor& handle, const at::Tensor& shard, std::function<void()> refuse) {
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
  handle_meta->cpp_hooks_list_ = std::move(before.cpp_hooks_list_);
  handle_meta->grad_accumulator_ = std::move(before.grad_accumulator_);

  handle.unsafeGetTensorImpl()->set_autograd_meta(std::move(handle_meta));
  shard.unsafeGetTensorImpl()->set_autograd_meta(std::move(shard_meta));
  autograd::impl::set_version_counter(shard, autograd::impl::version_counter(handle));
}

}  // namespace fsdp::compat

#include "engine/async_queue.h"

#include <utility>

namespace fsdp::detail {

void AsyncQueue::add(std::shared_ptr<AsyncResult> result) {
  constexpr std::size_t kMostUnread = 16;  // Bounds the memory of results that are dropped unread.
  results_.push_back(std::move(result));
  finish_all_but(kMostUnread);
}

at::Tensor AsyncQueue::tensor_of(std::shared_ptr<AsyncResult> result, const at::Tensor& view) {
  return async_tensor(view, context_->engine(), context_->rank(),
                      [this, result = std::move(result)] { finish(*result); });
}

void AsyncQueue::finish(AsyncResult& result) {
  const ThreadRule::Guest guest;
  const Context::Lock lock(*context_);
  context_->progress().note("waiting for a collective");
  context_->communicate([&] { result.pending.wait(); });
  result.inputs.clear();
  std::erase_if(results_, [&](const auto& each) { return each.get() == &result; });
}

void AsyncQueue::finish_all_but(std::size_t count) {
  while (results_.size() > count) {
    finish(*std::shared_ptr(results_.front()));
  }
}

}  // namespace fsdp::detail

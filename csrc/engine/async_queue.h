#pragma once

// The program's own collectives that nobody has waited for yet. Each is waited for when its result
// is first used, or else when newer ones crowd it out.

#include <cstddef>
#include <deque>
#include <memory>

#include "collectives/async_result.h"
#include "engine/local/context.h"

namespace fsdp::detail {

class AsyncQueue {
 public:
  explicit AsyncQueue(Context& context) : context_(&context) {}

  /// Under the engine's lock, once the collective has been issued.
  void add(std::shared_ptr<AsyncResult> result);

  /// What the program gets for `view`, a part of the result's output.
  at::Tensor tensor_of(std::shared_ptr<AsyncResult> result, const at::Tensor& view);

  /// Orders the result on the current stream.
  void finish(AsyncResult& result);
  void finish_all() { finish_all_but(0); }

 private:
  void finish_all_but(std::size_t count);

  Context* context_;
  std::deque<std::shared_ptr<AsyncResult>> results_;
};

}  // namespace fsdp::detail

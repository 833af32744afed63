#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include <functional>
#include "comm/transport/transport.h"
#include "memory/memory.h"

namespace fsdp::detail {

class Engine;  // Here it is only kept alive.

/// A collective of the program's own that nobody has waited for yet.
struct AsyncResult {
  Pending pending;
  std::vector<std::shared_ptr<Buffer>> inputs;  ///< Kept until the wait.
  std::shared_ptr<Buffer> output;
};

/// A keyed tensor over `view`, a part of the output, that has no memory until its first use. Each
/// use calls `await`, which orders the collective on the current stream.
at::Tensor async_tensor(const at::Tensor& view, std::shared_ptr<Engine> engine, int rank,
                        std::function<void()> await);

/// If the tensor is one of those, or a view of one, orders its data on the current stream and
/// returns its engine. The engine's own operators skip the trap, so it calls this on the program's
/// tensors itself. A tensor whose initialization was deferred gets its values here too.
std::shared_ptr<Engine> wait_for_values(const at::TensorBase& tensor);

}  // namespace fsdp::detail

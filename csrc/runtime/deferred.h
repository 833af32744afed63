#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "comm/transport.h"
#include "runtime/memory.h"

namespace fsdp::detail {

class Engine;

/// A collective of the program's own that nobody has waited for yet.
struct Deferred {
  Pending pending;
  std::vector<std::shared_ptr<Buffer>> inputs;  ///< Kept until the wait.
  std::shared_ptr<Buffer> output;
};

/// A keyed tensor over `view`, a part of the output, that has no memory until its first use.
at::Tensor deferred_tensor(std::shared_ptr<Engine> engine, std::shared_ptr<Deferred> deferred,
                           const at::Tensor& view);

/// If the tensor is one of those, or a view of one, orders its data on the current stream and
/// returns its engine. The engine's own operators skip the trap, so it calls this on the program's
/// tensors itself. A tensor whose initialization was deferred gets its values here too.
std::shared_ptr<Engine> await_if_deferred(const at::TensorBase& tensor);

}  // namespace fsdp::detail

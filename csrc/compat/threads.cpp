#include "compat/threads.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "compat/dispatch.h"

namespace fsdp::compat {

// `at::parallel_for` is inline, and serial unless we link the very OpenMP that LibTorch has.
// An iterator's loop is compiled into LibTorch.
void on_threads(std::int64_t most, c10::function_ref<void()> work) {
  const std::int64_t threads = most > 1 ? std::min<std::int64_t>(most, at::get_num_threads()) : 1;
  if (threads == 1) {
    work();
    return;
  }
  const PlainScope scope;
  const at::Tensor slots = at::empty({threads}, at::kByte);
  at::TensorIterator::borrowing_nullary_op(slots).for_each(
      [&](char** /*data*/, const std::int64_t* /*strides*/, std::int64_t /*columns*/,
          std::int64_t /*rows*/) { work(); },
      /*grain_size=*/1);
}

}  // namespace fsdp::compat

#include "dispatch/saving.h"

#include "collectives/async_result.h"
#include "dispatch/shard_ops/whole.h"
#include "param/rows.h"
#include "param/saved_copies.h"

namespace fsdp::detail {

void show_for_saving(const at::Tensor& tensor) {
  show_while_saving(tensor, [&] {
    if (find_by_storage(tensor) == nullptr) {
      wait_for_values(tensor);
    } else if (compat::is_absent(tensor)) {
      return whole_copy(storage_as_tensor(tensor), "torch::save").cpu();
    }
    return at::Tensor();
  });
}

}  // namespace fsdp::detail

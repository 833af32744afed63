#include <fsdp/state_dict.h>

#include <map>
#include <unordered_map>
#include <vector>

#include "runtime/meeting.h"
#include "runtime/sharded_parameters.h"
#include "runtime/survey.h"

namespace fsdp {
namespace {

using Copies = std::unordered_map<const c10::TensorImpl*, at::Tensor>;

at::Tensor copy_of_rank_0(detail::Meeting& meeting, const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided) {
    return tensor.clone();
  }
  detail::await_if_deferred(tensor);
  at::Tensor copy = tensor.to(tensor.options().device(meeting.memory().device()),
                              /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
  meeting.broadcast(copy);
  return copy;
}

// A unit at a time, so that only one is gathered beside the result.
Copies gather_parameters(detail::Meeting& meeting, const detail::ShardedParameters& parameters) {
  Copies copies;
  std::map<detail::UnitId, std::vector<const detail::ShardedParameters::Entry*>> by_unit;
  for (const auto& entry : parameters.entries) {
    if (entry.managed != nullptr && entry.managed->role == detail::Role::Shard) {
      by_unit[entry.managed->unit->id()].push_back(&entry);
    }
  }
  for (const auto& [id, entries] : by_unit) {
    const detail::Unit& unit = *entries.front()->managed->unit;
    const detail::Lease full = meeting.gather(unit);
    for (const auto* const entry : entries) {
      copies[entry->tensor.unsafeGetTensorImpl()] =
          unit.whole_in(*full, entry->managed->index).clone();
    }
  }
  return copies;
}

}  // namespace

StateDict full_state_dict(ModuleRef module) {
  const auto parameters = detail::sharded_parameters(*module, "full_state_dict");
  std::string purpose = "calling full_state_dict" + parameters.description;
  for (const auto& buffer : module->named_buffers()) {
    purpose +=
        detail::describe_tensor("buffer", buffer.key(), buffer->scalar_type(), buffer->sizes());
  }
  detail::Meeting meeting(*parameters.engine, purpose);

  Copies copies = gather_parameters(meeting, parameters);
  StateDict state("Tensor");
  module->apply([&](const std::string& path, const torch::nn::Module& child) {
    for (const auto& table :
         {child.named_parameters(/*recurse=*/false), child.named_buffers(/*recurse=*/false)}) {
      for (const auto& item : table) {
        at::Tensor& copy = copies[item->unsafeGetTensorImpl()];
        if (!copy.defined()) {
          copy = copy_of_rank_0(meeting, item.value());
        }
        state.insert(path.empty() ? item.key() : path + "." + item.key(), copy);
      }
    }
  });
  return state;
}

}  // namespace fsdp

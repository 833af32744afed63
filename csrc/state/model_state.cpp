#include "state/model_state.h"

#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <unordered_map>

#include "collectives/async_result.h"
#include "module/records.h"

namespace fsdp::detail {
namespace {

ModelState list_tensors(const torch::nn::Module& module) {
  ModelState model;
  std::unordered_map<const c10::TensorImpl*, std::size_t> numbers;
  module.apply([&](const std::string& path, const torch::nn::Module& child) {
    for (const auto& table :
         {child.named_parameters(/*recurse=*/false), child.named_buffers(/*recurse=*/false)}) {
      for (const auto& entry : table) {
        const std::string name = join_path(path, entry.key());
        const auto [known, first] =
            numbers.emplace(entry->unsafeGetTensorImpl(), model.items.size());
        if (first) {
          wait_for_values(entry.value());
          model.items.push_back(Item::of(name, entry.value()));
        }
        model.keys.emplace_back(name, known->second);
        model.description +=
            fmt::format("\n'{}' of {}", name, model.items[known->second].type.text());
        if (const Managed* const copy = find_sharded(entry.value());
            copy && copy->role == Role::Derived) {
          model.description +=
              fmt::format(" with the digest {:x}", copy->contents.history.with_factors());
        }
      }
    }
  });
  return model;
}

}  // namespace

ModelState sharded_model_state(const torch::nn::Module& module, const char* caller, Intent intent) {
  const ShardedParameters parameters = sharded_parameters(module, caller, intent);
  ModelState model = list_tensors(module);
  model.engine = parameters.engine;
  model.description += parameters.description;
  return model;
}

ModelState any_model_state(const torch::nn::Module& module, const char* caller, Intent intent) {
  return std::ranges::any_of(module.parameters(), find_parameter)
             ? sharded_model_state(module, caller, intent)
             : list_tensors(module);
}

void require_writable(const Item& item) {
  if (item.local.is_meta()) {
    fail("'{}' is on the meta device, where a load would be lost. Call to_empty() first.",
         item.name);
  }
  if (item.local.is_inference() || (item.local.layout() == at::kStrided &&
                                    at::has_internal_overlap(item.local) == at::MemOverlap::Yes)) {
    fail(
        "'{}' can't be written, since it is expanded or was made in inference mode. Register a "
        "clone of it.",
        item.name);
  }
}

void require_dense(const Item& item, const char* caller) {
  if (item.local.layout() != at::kStrided || item.local.is_meta()) {
    fail("{}: '{}' is sparse or on the meta device, and safetensors holds only dense tensors",
         caller, item.name);
  }
}

}  // namespace fsdp::detail

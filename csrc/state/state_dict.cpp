#include <fsdp/local_scope.h>
#include <fsdp/state_dict.h>

#include "dispatch/handle_ops/precision.h"
#include "dispatch/shard_ops/whole.h"
#include "param/rows.h"
#include "state/dict_argument.h"
#include "state/gather.h"
#include "state/model_load.h"

namespace fsdp {
namespace {

using detail::Item;

// The parameter behind an entry of `parameters()`.
const detail::Managed& parameter_behind(const at::Tensor& tensor, const char* caller) {
  const detail::Managed* const managed =
      tensor.defined() ? detail::find_by_storage(tensor) : nullptr;
  if (managed == nullptr) {
    detail::fail("{} needs an entry of a sharded model's parameters(), or its gradient", caller);
  }
  return *managed;
}

}  // namespace

StateDict full_state_dict(ModuleRef module, const StateDictOptions& options) {
  const detail::ModelState model = detail::sharded_model_state(*module, "full_state_dict");
  detail::Session session(model.engine, fmt::format("calling full_state_dict\nrank0_only = {}{}",
                                                    options.rank0_only, model.description));
  const std::vector<Item> dense = detail::without_sparse(model.items);  // Each rank takes its own.
  const detail::Tensors wholes = detail::gather_whole(session, dense, options);
  StateDict state;
  if (!wholes.empty()) {
    for (const auto& [name, i] : model.keys) {
      const c10::Device device = wholes[i].device();
      state.insert(name, dense[i].local.defined()
                             ? wholes[i]
                             : detail::plain_copy(model.items[i].local, device));
    }
  }
  return state;
}

StateDict sharded_state_dict(ModuleRef module, const StateDictOptions& options) {
  if (options.rank0_only) {
    detail::fail("sharded_state_dict has no rank0_only: each rank gets its own rows");
  }
  const detail::ModelState model = detail::sharded_model_state(*module, "sharded_state_dict");
  StateDict state;
  for (const auto& [name, i] : model.keys) {
    const Item& item = model.items[i];
    if (name == item.name) {
      detail::insert_local_copy(state, item, options.cpu_offload);
      continue;
    }
    state.insert(name, at::Tensor(state[item.name]));
    if (item.is_cut()) {
      item.place_in(state, name);
    }
  }
  return state;
}

LoadReport load_state_dict(ModuleRef module, const StateDict& state, const LoadOptions& options) {
  const detail::ModelState model =
      options.rank0_only
          ? detail::sharded_model_state(*module, "load_state_dict", detail::Intent::Load)
          : detail::any_model_state(*module, "load_state_dict", detail::Intent::Load);
  return detail::load_dict(model, state, options, {.caller = "load_state_dict"});
}

at::Tensor full_tensor(const at::Tensor& shard) {
  const detail::Managed& managed = parameter_behind(shard, "full_tensor");
  const at::Tensor whole = detail::whole_copy(
      managed.is_sharded() ? shard : detail::exact_alias(shard, managed), "full_tensor");
  return whole.to(managed.engine->device()).contiguous();
}

at::Tensor full_tensor(const at::Tensor& rows, const at::Tensor& parameter) {
  const detail::Managed& managed = parameter_behind(parameter, "full_tensor");
  if (detail::is_cut_like(rows, managed.parameter())) {
    return full_tensor(rows);
  }
  const Item item{
      .name = managed.name(),
      .type = {rows.defined() ? rows.scalar_type() : at::kFloat, managed.parameter().whole_sizes},
      .local = rows.defined() && compat::is_keyed(rows) ? rows.clone() : rows,
      .unit = managed.unit.get(),
      .index = managed.index};
  detail::Session session(managed.engine,
                          fmt::format("calling full_tensor\n'{}' of unit {}, as {}", item.name,
                                      managed.unit->id(), item.type.text()));
  session.peers().together([&] {
    if (!rows.defined() || compat::is_keyed(item.local) || rows.layout() != at::kStrided ||
        rows.sizes() != item.local_sizes()) {
      detail::fail("full_tensor: expected a dense tensor of shape {}, as this rank's rows of '{}'",
                   c10::str(at::IntArrayRef(item.local_sizes())), item.name);
    }
  });
  return detail::gather_whole(session, {&item, 1}, {}).front();
}

at::Tensor shard_tensor(const at::Tensor& whole, const at::Tensor& parameter) {
  const detail::Managed& managed = parameter_behind(parameter, "shard_tensor");
  if (!whole.defined() || detail::find_sharded(whole) ||
      whole.sizes() != managed.parameter().whole_sizes) {
    detail::fail(
        "shard_tensor: expected a plain tensor with the whole shape of '{}', which is {}",
        managed.name(),
        detail::TensorType{managed.parameter().dtype, managed.parameter().whole_sizes}.text());
  }
  const at::Tensor copy = detail::sharded_copy(whole, managed, /*is_compared=*/false);
  return LocalScope::is_active() ? detail::rows_of(copy) : copy;
}

}  // namespace fsdp

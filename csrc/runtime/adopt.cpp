#include "runtime/adopt.h"

#include <unordered_set>
#include <utility>

#include "compat/autograd.h"
#include "compat/storage.h"
#include "runtime/meeting.h"
#include "runtime/survey.h"
#include "runtime/trap.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

using Found = Survey::Found;

// For a tensor that stays whole: moves it to the device and gives it rank 0's values.
void replicate(Meeting& meeting, const at::Tensor& tensor) {
  const at::Tensor moved = tensor.to(meeting.memory().device());
  if (moved.layout() == at::kStrided) {
    const at::Tensor dense = moved.contiguous();
    meeting.broadcast(dense);
    tensor.set_data(dense);
  } else {
    tensor.set_data(moved);
  }
}

void fill_shard(Meeting& meeting, Unit& unit, const std::vector<Found>& parameters) {
  const Lease full = meeting.memory().lease(unit.layout().full_bytes());
  const at::Tensor used = full->bytes().narrow(0, 0, unit.layout().full_bytes()).zero_();
  for (std::size_t index = 0; index < unit.size(); ++index) {
    if (!unit[index].replicated) {
      unit.whole_in(*full, index).copy_(parameters[index].tensor());
    }
  }
  meeting.broadcast(used);
  unit.flat_shard = meeting.memory().allocate(unit.layout().shard_bytes());
  const Tensors pieces = unit.pieces_in(*unit.flat_shard);
  const Tensors sources = unit.own_pieces_in(*full);
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    pieces[i].copy_(sources[i]);
  }
}

// A view or `detach()` from before would keep the old values for ever, where in one process it
// follows the training. Make it throw instead.
void revoke_aliases(const c10::Storage& old, const at::Tensor& handle, const std::string& name) {
  if (old.use_count() > 1 && old.nbytes() == handle.nbytes() && old.resizable()) {
    compat::revoke(
        *old.unsafeGetStorageImpl(),
        fmt::format("libfsdp: this tensor shared its memory with parameter '{}' before "
                    "fully_shard, and no longer follows it. Take the view afterwards, or "
                    "clone() it if you want a copy.",
                    name));
  }
}

void hook(Managed managed, const Found& found) {
  Unit& unit = *managed.unit;
  Parameter& parameter = unit[managed.index];
  const at::Tensor handle = found.tensor();  // NOLINT(performance-*): the entry is overwritten.
  parameter.handle = parameter.shard = WeakTensor(handle);
  managed.role = parameter.replicated ? Role::Replicated : Role::Handle;
  if (!parameter.replicated) {
    const c10::Storage old = handle.storage();  // NOLINT(performance-*): `set_data` replaces it.
    handle.set_data(managed_tensor(managed, nullptr, parameter.sizes));
    revoke_aliases(old, handle, found.name);
    parameter.handle_storage = handle.storage().getWeakStorageImpl();

    Managed as_shard = managed;
    as_shard.role = Role::Shard;
    as_shard.keep_alive =
        std::make_shared<const std::pair<std::shared_ptr<const void>, at::Tensor>>(
            managed.keep_alive, handle);
    const at::Tensor shard = managed_tensor(
        std::move(as_shard), unit.flat_shard->at(unit.rows(managed.index).shard_offset),
        unit.shard_sizes(managed.index));
    parameter.shard = WeakTensor(shard);
    compat::link_leaves(
        handle, shard, [unit = managed.unit, index = managed.index, rank = managed.engine->rank()] {
          fail_on(
              rank,
              "the gradient of '{}' is on its shard in parameters(), not on the module's member "
              "tensor. If an optimizer asked for it, build the optimizer after fully_shard.",
              unit->name_of(index));
        });
    for (at::Tensor* const entry : found.entries) {
      *entry = shard;
    }
  }
  watch_gradient(handle, std::move(managed));
}

// A tie to an earlier unit gets that unit's shard, and the units below learn their paths.
void link_earlier_units(const std::vector<Found>& taken) {
  std::unordered_set<const Unit*> named;
  for (const Found& found : taken) {
    const Managed managed = *find_parameter(found.tensor());
    const std::string suffix = "." + managed.parameter().name;
    const at::Tensor shard = managed.parameter().shard.lock();
    if (found.tensor().is_same(shard) && found.name.ends_with(suffix) &&
        named.insert(managed.unit.get()).second) {
      managed.unit->set_path(found.name.substr(0, found.name.size() - suffix.size()));
    }
    for (at::Tensor* const entry : found.entries) {
      *entry = shard.defined() ? shard : *entry;
    }
  }
}

}  // namespace

std::shared_ptr<UnitOwner> adopt(const std::shared_ptr<Engine>& engine, torch::nn::Module& module,
                                 bool reshard_after_forward) {
  install_trap();
  const Survey found = survey(module, engine->rank());
  Meeting meeting(*engine, fmt::format("calling fully_shard{}\nreshard_after_forward = {}",
                                       found.description, reshard_after_forward));
  for (const at::Tensor& buffer : found.buffers) {
    replicate(meeting, buffer);
  }
  link_earlier_units(found.taken);
  if (found.fresh.empty()) {
    return nullptr;
  }

  std::vector<Parameter> parameters;
  for (const Found& fresh : found.fresh) {
    if (fresh.replicated) {
      replicate(meeting, fresh.tensor());
    }
    parameters.push_back({.name = fresh.name,
                          .sizes = fresh.tensor().sizes().vec(),
                          .dtype = fresh.tensor().scalar_type(),
                          .replicated = fresh.replicated});
  }
  const auto unit = meeting.add_unit(module.name(), std::move(parameters), reshard_after_forward);
  auto owner = std::make_shared<UnitOwner>(engine, unit);
  fill_shard(meeting, *unit, found.fresh);
  for (std::size_t index = 0; index < unit->size(); ++index) {
    hook({.engine = engine, .unit = unit, .index = index, .keep_alive = owner}, found.fresh[index]);
  }
  unit->set_path("");
  return owner;
}

}  // namespace fsdp::detail

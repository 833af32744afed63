#include "runtime/adopt.h"

#include <fsdp/annotations.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "compat/leaves.h"
#include "compat/module.h"
#include "compat/storage.h"
#include "runtime/meeting.h"
#include "runtime/records.h"
#include "runtime/trap.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

using Found = Survey::Found;

// For a tensor that stays whole: moves it to the device and gives it rank 0's values.
void replicate(Meeting& meeting, const at::Tensor& tensor) {
  await_if_deferred(tensor);
  const at::Tensor moved = tensor.to(meeting.memory().device());
  if (moved.layout() == at::kStrided) {
    const at::Tensor dense = moved.contiguous();
    meeting.broadcast(dense);
    tensor.set_data(dense);
  } else {
    tensor.set_data(moved);
  }
}

// Backward frees each weight's gradient at once. glibc would hand that memory back, and the next
// would fault it in again. But it keeps twice the largest block that it has seen freed, up to a
// limit, unless the program has chosen otherwise. The block is never touched.
void let_the_heap_keep(std::int64_t bytes) {
  constexpr std::int64_t kLargestThatCounts = 31'000'000;
  void* const volatile block = ::operator new(std::min(bytes, kLargestThatCounts));
  ::operator delete(block);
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

std::shared_ptr<const void> together(const std::shared_ptr<const void>& owner,
                                     const at::Tensor& tensor) {
  return std::make_shared<const std::pair<std::shared_ptr<const void>, at::Tensor>>(owner, tensor);
}

[[noreturn]] void refuse_misuse(compat::LeafMisuse misuse, const std::string& name, int rank) {
  if (misuse == compat::LeafMisuse::GradOfHandle) {
    fail_on(rank,
            "the gradient of '{}' is on its shard in parameters(), not on the module's member "
            "tensor. If an optimizer asked for it, build the optimizer after fully_shard, or call "
            "fsdp::rebind_optimizer.",
            name);
  }
  if (misuse == compat::LeafMisuse::GradForShard) {
    fail_on(rank,
            "torch::autograd::grad was given the shard of '{}'. Call fsdp::grad for the mean over "
            "ranks, or pass fsdp::whole_parameter(p) for the gradient of this rank's batch alone.",
            name);
  }
  fail_on(rank,
          "a custom autograd function was given the shard of '{}', so its gradient would not be "
          "reduced. Pass it fsdp::whole_parameter(p), or the module's member tensor.",
          name);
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
    as_shard.keep_alive = together(managed.keep_alive, handle);
    const at::Tensor shard = managed_tensor(
        std::move(as_shard), unit.flat_shard->at(unit.rows(managed.index).shard_offset),
        unit.shard_sizes(managed.index));
    parameter.shard = WeakTensor(shard);
    compat::link_leaves(
        handle, shard,
        [unit = managed.unit, index = managed.index, rank = managed.engine->rank()](
            compat::LeafMisuse misuse) { refuse_misuse(misuse, unit->name_of(index), rank); });
    for (at::Tensor* const entry : found.entries) {
      *entry = shard;
    }
  } else {
    Managed whole = managed;
    whole.keep_alive = together(managed.keep_alive, handle.detach());
    handle.set_data(managed_tensor(std::move(whole), handle.data_ptr(), parameter.sizes));
  }
  watch_gradient(handle, std::move(managed));
}

// A tie to an earlier unit gets that unit's shard, and the units below learn their names.
void link_earlier_units(const std::vector<Found>& taken) {
  std::unordered_map<Unit*, std::vector<std::string>> names;
  for (const Found& found : taken) {
    const Managed managed = *find_parameter(found.tensor());
    const at::Tensor shard = managed.parameter().shard.lock();
    std::vector<std::string>& unit_names = names[managed.unit.get()];
    unit_names.resize(managed.unit->size());
    unit_names[managed.index] = found.name;
    for (at::Tensor* const entry : found.entries) {
      *entry = shard.defined() ? shard : *entry;
    }
  }
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): any order gives the same.
  for (auto& [unit, unit_names] : names) {
    if (std::ranges::none_of(unit_names,
                             &std::string::empty)) {  // Else it is only tied to from here.
      unit->rename(std::move(unit_names));
    }
  }
}

std::shared_ptr<UnitOwner> make_unit(Meeting& meeting, const std::shared_ptr<Engine>& engine,
                                     std::string type, const std::vector<Found>& found,
                                     const UnitOptions& options) {
  std::vector<Parameter> parameters;
  for (const Found& fresh : found) {
    if (fresh.replicated) {
      replicate(meeting, fresh.tensor());
    }
    parameters.push_back({.name = fresh.name,
                          .sizes = fresh.tensor().sizes().vec(),
                          .dtype = fresh.tensor().scalar_type(),
                          .replicated = fresh.replicated});
  }
  const auto unit = meeting.add_unit(std::move(type), std::move(parameters), options.mesh,
                                     options.reshard_after_forward);
  auto owner = std::make_shared<UnitOwner>(engine, unit);
  unit->owner = owner;
  fill_shard(meeting, *unit, found);
  if (engine->device().is_cpu()) {
    let_the_heap_keep(unit->layout().full_bytes());
  }
  for (std::size_t index = 0; index < unit->size(); ++index) {
    hook({.engine = engine, .unit = unit, .index = index, .keep_alive = owner}, found[index]);
  }
  unit->explain_absence();
  return owner;
}

void mark(torch::nn::Module& module, const std::string& path) {
  compat::reread_parameters(module);
  annotations::set_mark(module, annotations::kManagedModule);
  annotations::set_mark(module, annotations::kUseOrigParams);
  const auto record = make_record(module);
  record->path = path;
  record->boundary.clear();
  if (const auto owner = record->own_unit.lock()) {
    owner->unit().set_path(path);
    owner->unit().explain_absence();
  }
  std::unordered_set<const UnitOwner*> seen{nullptr};
  const auto include = [&](const std::weak_ptr<UnitOwner>& unit) {
    if (seen.insert(unit.lock().get()).second) {
      record->boundary.push_back(unit);
    }
  };
  for (const at::Tensor& parameter : module.parameters(/*recurse=*/false)) {
    if (const Managed* const managed = find_parameter(parameter)) {
      include(managed->unit->owner);
    }
  }
  for (const auto& child : module.children()) {
    if (const auto below = find_record(*child); below && !below->is_root) {
      std::ranges::for_each(below->boundary, include);
    }
  }
}

}  // namespace

std::string UnitOptions::describe() const {
  const bool smaller_group = mesh.shards_after_forward < mesh.shards;
  return fmt::format("\na mesh of {} x {} with reshard_after_forward = {}", mesh.copies,
                     mesh.shards,
                     smaller_group ? fmt::to_string(mesh.shards_after_forward)
                                   : fmt::to_string(reshard_after_forward));
}

void adopt(const std::shared_ptr<Engine>& engine, const Roots& roots, const UnitOptions& options) {
  install_trap();
  const Survey found = survey(roots, {}, engine->rank());
  Meeting meeting(*engine, "calling fully_shard" + found.description + options.describe());
  for (const at::Tensor& buffer : found.buffers) {
    replicate(meeting, buffer);
  }
  link_earlier_units(found.taken);
  std::string type;
  for (const Root& root : roots) {
    type += (type.empty() ? "" : " + ") + root.module->name();
  }
  const auto owner =
      found.fresh.empty() ? nullptr : make_unit(meeting, engine, type, found.fresh, options);
  for_each_module(roots, {}, mark);
  for (const Root& root : roots) {
    const auto record = make_record(*root.module);
    record->is_root = true;
    record->own_unit = owner;
  }
}

}  // namespace fsdp::detail

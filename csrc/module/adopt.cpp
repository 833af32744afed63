#include "module/adopt.h"

#include <ATen/ops/empty.h>
#include <fsdp/annotations.h>

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "compat/leaves.h"
#include "compat/storage.h"
#include "dispatch/rebinding.h"
#include "dispatch/trap.h"
#include "engine/meeting.h"
#include "engine/relayout.h"
#include "module/records.h"
#include "support/align.h"
#include "support/fail.h"
#include "support/hash.h"
#include "tape/tape.h"

namespace fsdp::detail {
namespace {

using Found = ModuleScan::Found;

// Moves a buffer to the device and gives it rank 0's values.
void replicate(Meeting& meeting, const at::Tensor& tensor) {
  if (tensor.is_meta()) {  // `to_empty` will replace it.
    return;
  }
  wait_for_values(tensor);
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

// Empty if no parameter is still in a file. Ranks that give the same may each read their own rows.
Message fingerprint_files(const std::vector<Found>& parameters) {
  std::vector<std::uint64_t> fingerprints;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (const auto stored = Tape::stored_values_of(parameters[index].tensor())) {
      fingerprints.insert(fingerprints.end(), {index, stored->fingerprint});
    }
  }
  return fingerprints.empty() ? Message()
                              : Message{static_cast<std::int64_t>(stable_hash(fingerprints))};
}

// The values are rank 0's, or for a slice those of the first rank that has it. They travel
// together, so that a unit takes one collective.
void take_values(Meeting& meeting, const Unit& unit, const std::vector<Found>& parameters) {
  const bool have_same_files = meeting.payloads().are_alike();
  std::vector<std::pair<std::size_t, std::int64_t>> offsets;
  const auto built = [&](std::size_t index) -> const Outline& { return unit[index].as_built(); };
  std::int64_t bytes = 0;
  for (std::size_t index = 0; index < unit.size(); ++index) {
    if (const auto stored = Tape::stored_values_of(parameters[index].tensor());
        stored && have_same_files) {
      Box box = unit.stored().box(index);
      const bool is_direct = !unit[index].decoded && box.depth() == 1;
      const at::Tensor rows =
          is_direct ? unit.stored().shard_in(*unit.flat_shard, index)
                    : at::empty(built(index).with_rows(box.sizes[0]), built(index).dtype);
      stored->read(std::exchange(box.origin[0], 0), rows);
      unit.store(index, box.in(rows));
    } else if (!unit[index].lacks_values) {
      wait_for_values(parameters[index].tensor());
      offsets.emplace_back(index, bytes);
      bytes += round_up(built(index).whole_bytes(), kAlignment);
    }
  }
  const std::shared_ptr<Buffer> all = meeting.memory().allocate(bytes);
  all->bytes().zero_();
  for (const auto& [index, offset] : offsets) {
    all->view(offset, built(index).dtype, built(index).sizes).copy_(parameters[index].tensor());
  }
  if (bytes > 0) {
    meeting.broadcast(*unit.groups().peers, all->bytes());
  }
  for (const auto& [index, offset] : offsets) {
    const at::Tensor whole = all->view(offset, built(index).dtype, built(index).sizes);
    unit.store(index, unit.stored().box(index).in(whole));
  }
}

// A parameter with no values gets NaN, for whatever reads it without an operator.
void fill_shard(Meeting& meeting, Unit& unit, const std::vector<Found>& parameters) {
  const Form& form = unit.stored();
  unit.flat_shard =
      meeting.memory().allocate(form.layout().shard_bytes(), Use::Shards, unit.place());
  unit.exact().flat_shard = unit.flat_shard;
  unit.flat_shard->bytes().zero_();
  for (std::size_t index = 0; index < unit.size(); ++index) {
    if (unit[index].lacks_values && c10::isFloatingType(unit[index].dtype)) {
      form.shard_in(*unit.flat_shard, index).fill_(std::numeric_limits<double>::quiet_NaN());
    }
  }
  take_values(meeting, unit, parameters);
}

// A view or `detach()` from before would keep the old values for ever, where in one process it
// follows the training. Make it throw instead.
void revoke_aliases(const c10::Storage& old, const Parameter& parameter) {
  if (std::cmp_equal(old.nbytes(), parameter.as_built().whole_bytes()) && old.resizable() &&
      !old.device().is_meta()) {
    Tape::forget(old);
    compat::revoke(
        *old.unsafeGetStorageImpl(),
        fmt::format("libfsdp: this tensor shared its memory with parameter '{}' before "
                    "fully_shard, and no longer follows it. Take the view afterwards, or "
                    "clone() it if you want a copy.",
                    parameter.name));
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
            "tensor. If an optimizer asked for it, build the optimizer after fully_shard from "
            "entries of parameters(), or call fsdp::rebind_optimizer.",
            name);
  }
  fail_on(rank,
          "torch::autograd::grad was given the shard of '{}'. Call fsdp::grad for the mean over "
          "ranks, or pass fsdp::whole_parameter(p) for the gradient of this rank's batch alone.",
          name);
}

at::Tensor make_exact_handle(Managed managed, const at::Tensor& original) {
  managed.unit = managed.unit->exact_unit;
  at::Tensor exact = new_handle(managed);
  compat::share_version(exact, original);
  (*managed.unit)[managed.index].handle = WeakTensor(exact);
  return exact;
}

void take_gradient(const Managed& handle, const at::Tensor& gradient) {
  handle.engine->backward().take_gradient(*handle.unit, handle.index, gradient);
}

// The original tensor becomes the handle if a member may hold it, and else the shard.
void hook(Managed managed, const Found& found) {
  Unit& unit = *managed.unit;
  Parameter& parameter = unit[managed.index];
  const at::Tensor original = found.tensor();   // NOLINT(performance-*): the entry is overwritten.
  const c10::Storage old = original.storage();  // NOLINT(performance-*): `set_data` replaces it.
  at::Tensor handle = new_handle(managed);
  const auto take_over = [&](at::Tensor& data) {
    compat::rebind(original, data);
    data = original;
  };
  if (found.has_member) {
    take_over(handle);
  }

  Managed as_shard = managed;
  as_shard.role = Role::Shard;
  as_shard.keep_alive = together(managed.keep_alive, handle);
  if (unit.exact_unit) {
    as_shard.keep_alive = together(as_shard.keep_alive, make_exact_handle(managed, original));
  }
  at::Tensor shard =
      sharded_over(std::move(as_shard), unit.flat_shard, unit.rows(managed.index).shard_offset);
  if (found.has_member) {
    shard = compat::with_own_set_data(shard, &assign);
  } else {
    take_over(shard);
  }
  compat::share_version(found.has_member ? shard : handle, original);
  revoke_aliases(old, parameter);
  parameter.handle = WeakTensor(handle);
  parameter.shard = unit.exact()[managed.index].shard = WeakTensor(shard);

  compat::link_leaves(
      handle, shard, original,
      [unit = managed.unit, index = managed.index, rank = managed.engine->rank()](
          compat::LeafMisuse misuse) { refuse_misuse(misuse, unit->name_of(index), rank); },
      [managed](const at::Tensor& gradient) {
        if (managed.unit->is_sliced()) {
          fail("a custom function was given the shard of slice '{}'. Give it the member tensor.",
               managed.name());
        }
        take_gradient(managed, gradient);
      });
  for (at::Tensor* const entry : found.entries) {
    *entry = shard;
  }
  watch_gradient(handle, std::move(managed), &take_gradient);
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
      unit->rename(unit_names);
    }
  }
}

std::shared_ptr<UnitOwner> make_unit(Meeting& meeting, const std::shared_ptr<Engine>& engine,
                                     std::string type, const std::vector<Found>& found,
                                     const UnitOptions& options) {
  std::vector<Parameter> parameters;
  for (const Found& fresh : found) {
    Parameter& parameter = parameters.emplace_back(Parameter{fresh.outline(options), fresh.name});
    parameter.starts_frozen = !fresh.tensor().requires_grad();
    parameter.recipe = Tape::recipe_of(fresh.tensor());
    parameter.lacks_values = parameter.recipe || fresh.tensor().is_meta();
  }
  const auto unit = meeting.add_unit(std::move(type), std::move(parameters), options);
  auto owner = std::make_shared<UnitOwner>(engine, unit);
  unit->owner = unit->exact().owner = owner;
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
  annotations::set_mark(module, annotations::kManagedModule);
  annotations::set_mark(module, annotations::kUseOrigParams);
  const auto record = make_record(module);
  record->path = path;
  record->boundary.clear();
  for (const auto& unit : record->own_units) {
    if (const auto owner = unit.lock()) {
      owner->unit().set_path(path);
      owner->unit().explain_absence();
    }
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

void adopt(const std::shared_ptr<Engine>& engine, const Roots& roots, UnitOptions options) {
  install_trap();
  // A second call on a module takes what it has gained, and leaves its old buffers as they are.
  const torch::nn::Module& first = *roots.front().module;
  const bool is_again = annotations::is_managed(first);
  auto own_units = is_again ? find_record(first)->own_units : decltype(ModuleRecord::own_units)();
  std::erase_if(own_units, [](const auto& unit) { return unit.expired(); });
  const auto earlier = own_units.empty() ? nullptr : own_units.front().lock();
  Ignored settled;
  for_each_module(is_again ? roots : Roots(), {}, [&](const auto& module, const auto& /*path*/) {
    for (const at::Tensor& buffer : module.buffers(/*recurse=*/false)) {
      if (annotations::is_managed(module)) {
        settled.insert(buffer.unsafeGetTensorImpl());
      }
    }
  });
  if (earlier) {
    remove_dead_parameters(*earlier);
  }
  const ModuleScan found = scan_modules(roots, settled, engine->rank());
  std::string purpose = "calling fully_shard" + found.description + options.describe();
  for (const Found& fresh : found.fresh) {
    if (const std::int64_t dim = fresh.outline(options).shard_dim; dim != 0) {
      purpose += fmt::format("\n'{}' sharded along dim {}", fresh.name, dim);
    }
  }
  Meeting meeting(*engine, purpose, fingerprint_files(found.fresh));
  for (const at::Tensor& buffer : found.buffers) {
    replicate(meeting, buffer);
  }
  link_earlier_units(found.taken);
  options.has_inner_units = !found.taken.empty() && !earlier;
  std::string type;
  for (const Root& root : roots) {
    type += (type.empty() ? "" : " + ") + root.module->name();
  }
  std::vector<std::shared_ptr<UnitOwner>> owners;
  for (const UnitSpec& spec : split_into_units(found.fresh, options, engine->rank())) {
    Unit& unit = owners
                     .emplace_back(make_unit(meeting, engine, type + spec.suffix, spec.parameters,
                                             spec.options))
                     ->unit();
    if (earlier) {
      unit.change_settings().divide_factor = earlier->unit().settings().divide_factor;
      unit.change_settings().hook = earlier->unit().settings().hook;
      unit.set_path(roots.front().path);
    } else {
      own_units.emplace_back(owners.back());
    }
  }
  for_each_module(roots, {}, mark);
  for (const Root& root : roots) {
    const auto record = make_record(*root.module);
    record->own_units = own_units;
    if (!std::exchange(record->is_root, true)) {
      record->precision = options.precision;
    }
  }
}

}  // namespace fsdp::detail

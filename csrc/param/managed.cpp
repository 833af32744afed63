#include "param/managed.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <typeinfo>
#include <utility>

#include "compat/autograd.h"
#include "compat/dispatch.h"
#include "compat/leaves.h"
#include "support/fail.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

class ManagedStorage final : public compat::BorrowedStorage {
 public:
  ManagedStorage(Managed managed, std::int64_t bytes, c10::Device device)
      : BorrowedStorage(nullptr, bytes, device), managed(std::move(managed)) {
    arm();
  }

  // The unit's weak reference delays the destructor, so ownership must end here.
  void release_resources() override {
    BorrowedStorage::release_resources();
    const Managed released = std::move(managed);
  }

  Managed managed;
};

class GradientWatcher final : public compat::GradientHook {
 public:
  GradientWatcher(Managed managed, TakeGradient take) : managed_(std::move(managed)), take_(take) {}

  void operator()(const at::Tensor& leaf) override {
    const at::Tensor gradient = std::move(leaf.mutable_grad());
    take_(managed_, gradient);
  }

  [[nodiscard]] const Managed& managed() const { return managed_; }

 private:
  Managed managed_;
  TakeGradient take_;
};

// A tensor has room for one hook, so the mark also runs the one that it has displaced.
struct IgnoredMark final : compat::GradientHook {
  explicit IgnoredMark(std::unique_ptr<compat::GradientHook> hook) : displaced(std::move(hook)) {}

  void operator()(const at::Tensor& leaf) override {
    if (displaced) {
      (*displaced)(leaf);
    }
  }

  std::unique_ptr<compat::GradientHook> displaced;
};

struct SliceMark final : compat::GradientHook {
  explicit SliceMark(Slice slice) : slice(std::move(slice)) {}
  void operator()(const at::Tensor& /*leaf*/) override {}

  Slice slice;
};

ManagedStorage* managed_storage_of(const at::TensorBase& tensor) {
  if (!compat::is_keyed(tensor) || !tensor.has_storage()) {
    return nullptr;
  }
  // Every trapped operator asks this of each operand, and `dynamic_cast` is several times slower.
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  return typeid(storage) == typeid(ManagedStorage)
             ? &static_cast<ManagedStorage&>(storage)  // NOLINT(*-downcast)
             : nullptr;
}

void enlist(const at::Tensor& tensor, const Managed& managed) {
  const std::scoped_lock lock(managed.unit->holdings->mutex);
  auto& storages = managed.unit->holdings->by_parameter[managed.index];
  std::erase_if(storages, [](const auto& storage) { return storage.expired(); });
  storages.push_back(tensor.storage().getWeakStorageImpl());
}

at::Tensor sharded_tensor(Managed managed, at::IntArrayRef sizes) {
  static const std::string message = interpreter().reword(fmt::format(
      "libfsdp: the memory of a shard, of its gradient or of a tensor computed from them was read "
      "directly, but this rank has only some rows. {} fsdp::local_tensor, or a copy of the whole "
      "from fsdp::full_tensor.",
      by_language("Take those from",
                  "Call the unit's module itself if this is its forward. Else take the rows from "
                  "to_local() or")));
  const at::ScalarType dtype = managed.contents.rows.scalar_type();
  const c10::Device device = managed.contents.rows.device();
  auto storage = c10::make_intrusive<ManagedStorage>(
      std::move(managed), c10::multiply_integers(sizes) * c10::elementSize(dtype), device);
  storage->set_absence_message(message);
  const Managed& kept = storage->managed;
  at::Tensor tensor =
      compat::tensor_over(c10::Storage(std::move(storage)), 0, dtype, sizes, /*keyed=*/true);
  if (!kept.contents.is_consumed) {
    enlist(tensor, kept);
  }
  return tensor;
}

}  // namespace

std::string Managed::describe() const {
  const char* const prefix = role == Role::Derived ? "a tensor computed from " : "";
  return fmt::format("{}parameter '{}'", role == Role::Gradient ? "the gradient of " : prefix,
                     name());
}

c10::Device Managed::rows_device() const {
  return unit->is_offloaded() ? at::kCPU : unit->device();
}

std::uint64_t Managed::identity() const {
  return hash_together(role, contents.history.with_factors(), contents.local_uses,
                       contents.rows.scalar_type());
}

at::Tensor new_handle(Managed managed) {
  const at::ScalarType dtype = managed.unit->gathered().dtype(managed.index);
  Parameter& parameter = (*managed.unit)[managed.index];
  const at::IntArrayRef sizes = managed.unit->gathered().sizes(managed.index);
  const c10::Device device = managed.unit->device();
  auto storage = c10::make_intrusive<ManagedStorage>(
      std::move(managed), c10::multiply_integers(sizes) * c10::elementSize(dtype), device);
  storage->add_users(-1);
  parameter.handle_storage = c10::weak_intrusive_ptr<c10::StorageImpl>(storage);
  return compat::tensor_over(c10::Storage(storage), 0, dtype, sizes, /*keyed=*/true);
}

at::Tensor rows_over(const Managed& managed, const std::shared_ptr<Buffer>& buffer,
                     std::int64_t offset) {
  const Parameter& parameter = managed.parameter();
  const auto release = [](void* owner) { delete static_cast<std::shared_ptr<Buffer>*>(owner); };
  const c10::Storage memory(c10::Storage::use_byte_size_t(),
                            parameter.own_rows * parameter.extent().row_bytes,
                            c10::DataPtr(buffer->at(offset), new std::shared_ptr(buffer), release,
                                         managed.rows_device()));
  return compat::tensor_over(memory, 0, parameter.dtype, parameter.own_sizes);
}

at::Tensor sharded_over(Managed managed, const std::shared_ptr<Buffer>& buffer,
                        std::int64_t offset) {
  managed.contents.rows = rows_over(managed, buffer, offset);
  const Parameter& parameter = managed.parameter();
  return sharded_tensor(std::move(managed), parameter.whole_sizes);
}

at::Tensor derived_tensor(const Managed& source, at::Tensor rows, History history,
                          const at::Tensor& pattern) {
  at::Tensor tensor =
      sharded_tensor({.role = Role::Derived,
                      .engine = source.engine,
                      .unit = source.unit,
                      .index = source.index,
                      .contents = {.rows = std::move(rows), .history = std::move(history)}},
                     pattern.defined() ? pattern.sizes() : source.parameter().whole_sizes);
  if (pattern.defined() && !pattern.is_contiguous()) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(pattern.sizes(), pattern.strides());
  }
  return tensor;
}

at::Tensor consumed_gradient(const Managed& shard) {
  const Parameter& parameter = shard.parameter();
  const at::Tensor one = at::empty({1}, at::device(shard.rows_device()).dtype(parameter.dtype));
  return sharded_tensor(
      {.role = Role::Gradient,
       .engine = shard.engine,
       .unit = shard.unit,
       .index = shard.index,
       .contents = {.rows = one.expand(parameter.own_sizes), .is_consumed = true}},
      parameter.whole_sizes);
}

bool is_consumed(const at::Tensor& gradient) {
  const Managed* const managed = find_sharded(gradient);
  return managed != nullptr && managed->contents.is_consumed;
}

void refuse_if_consumed(const at::Tensor& gradient, std::string_view what) {
  if (is_consumed(gradient)) {
    const Managed& managed = *find_sharded(gradient);
    fail_on(managed.unit->groups().world->rank(),
            "{} needs {}, but backward has stepped the optimizer and freed it. Clipping by the "
            "global norm, a GradScaler and a step of your own can't follow {}.",
            what, managed.describe(), by_language("fsdp::StepInBackward", "step_in_backward"));
  }
}

void restore_as_zeros(const at::Tensor& gradient) {
  const Managed& managed = *find_sharded(gradient);
  managed.contents = {.rows = managed.contents.rows.new_zeros(managed.contents.rows.sizes())};
  enlist(gradient, managed);
}

void detach_views(const at::Tensor& shard) {
  const c10::Storage old = shard.storage();  // NOLINT(performance-*): it is replaced.
  Managed& managed = managed_storage_of(shard)->managed;
  shard.unsafeGetTensorImpl()->set_storage_keep_dtype(
      sharded_tensor(managed, shard.sizes()).storage());
  managed.role = Role::Derived;
  managed.keep_alive.reset();
  if (old.use_count() > 1) {
    managed.contents.rows = managed.contents.rows.clone();
  }
}

Tensors holdings_of(const Unit& unit, std::size_t index) {
  Tensors all;
  const std::scoped_lock lock(unit.holdings->mutex);
  for (const auto& weak : unit.holdings->by_parameter[index]) {
    if (auto storage = weak.lock()) {
      all.push_back(compat::tensor_over(std::move(storage), 0, at::kByte, {0}, /*keyed=*/true));
    }
  }
  return all;
}

void transfer(const at::Tensor& holding, std::shared_ptr<Unit> unit) {
  Managed& managed = managed_storage_of(holding)->managed;
  {
    const std::scoped_lock lock(managed.unit->holdings->mutex);
    std::erase(managed.unit->holdings->by_parameter[managed.index],
               holding.storage().getWeakStorageImpl());
  }
  managed.unit = std::move(unit);
  managed.role = Role::Derived;
  managed.keep_alive.reset();
  enlist(holding, managed);
}

at::Tensor find_rows(const Unit& unit, std::size_t index, std::uint64_t identity) {
  Tensors found;
  for (const at::Tensor& holding : holdings_of(unit, index)) {
    if (const Managed& each = *find_sharded(holding); each.identity() == identity) {
      found.push_back(each.contents.rows);
    }
  }
  // Two may have one history and differ, if the program has filled their rows itself.
  const auto differ = [](const at::Tensor& a, const at::Tensor& b) {
    return digest_of(a) != digest_of(b);
  };
  return found.empty() || std::ranges::adjacent_find(found, differ) != found.end() ? at::Tensor()
                                                                                   : found.front();
}

void watch_gradient(const at::Tensor& leaf, Managed managed, TakeGradient take) {
  compat::take_over_hooks(leaf);
  compat::set_gradient_hook(leaf, std::make_unique<GradientWatcher>(std::move(managed), take));
}

void ignore(const at::Tensor& parameter) {
  const compat::GradientHook* const hook = compat::gradient_hook(parameter);
  if (!is_ignored(parameter) && dynamic_cast<const GradientWatcher*>(hook) == nullptr) {
    compat::set_gradient_hook(parameter,
                              std::make_unique<IgnoredMark>(compat::take_gradient_hook(parameter)));
  }
}

bool is_ignored(const at::Tensor& parameter) {
  return dynamic_cast<const IgnoredMark*>(compat::gradient_hook(parameter)) != nullptr;
}

void mark_as_slice(const at::Tensor& parameter, Slice slice) {
  compat::set_gradient_hook(parameter, std::make_unique<SliceMark>(std::move(slice)));
}

const Slice* find_slice(const at::Tensor& parameter) {
  const auto* const mark = dynamic_cast<const SliceMark*>(compat::gradient_hook(parameter));
  return mark == nullptr ? nullptr : &mark->slice;
}

const Managed* find_by_storage(const at::TensorBase& tensor) {
  const ManagedStorage* const storage = managed_storage_of(tensor);
  return storage == nullptr ? nullptr : &storage->managed;
}

const Managed* find_sharded(const at::TensorBase& tensor) {
  const Managed* const managed = find_by_storage(tensor);
  return managed != nullptr && managed->is_sharded() ? managed : nullptr;
}

compat::BorrowedStorage& storage_of(const at::TensorBase& tensor) {
  return *managed_storage_of(tensor);
}

const Managed* find_parameter(const at::Tensor& tensor) {
  if (const auto* const hook =
          dynamic_cast<const GradientWatcher*>(compat::gradient_hook(tensor))) {
    return &hook->managed();
  }
  const Managed* const managed = find_by_storage(tensor);
  return managed != nullptr && managed->role != Role::Derived ? managed : nullptr;
}

void check_attached(const Unit& unit, std::size_t index, int rank) {
  const Parameter& parameter = unit[index];
  const auto is_attached = [&](const WeakTensor& weak, Role role) {
    const at::Tensor tensor = weak.lock();
    if (!tensor.defined()) {
      return true;
    }
    ManagedStorage* const storage = managed_storage_of(tensor);
    if (storage == nullptr || storage->is_displaced()) {
      return false;
    }
    const Managed& managed = storage->managed;
    const at::IntArrayRef sizes =
        role == Role::Handle ? managed.unit->gathered().sizes(index) : parameter.whole_sizes;
    return managed.unit->flat_shard == unit.flat_shard && managed.index == index &&
           managed.role == role && tensor.sizes() == sizes && tensor.is_contiguous();
  };
  if (!is_attached(parameter.handle, Role::Handle) || !is_attached(parameter.shard, Role::Shard)) {
    fail_on(rank,
            "parameter '{}' was given other memory after fully_shard, by set_data on the member "
            "tensor or by share_memory_, so training would no longer reach it. Call set_data on "
            "its entry of parameters(). Give another process a plain copy, made with "
            "fsdp::refresh_copy.",
            unit.name_of(index));
  }
}

}  // namespace fsdp::detail

#include "runtime/managed.h"

#include <c10/util/accumulate.h>

#include <typeinfo>
#include <utility>

#include "compat/autograd.h"
#include "compat/dispatch.h"
#include "compat/leaves.h"
#include "compat/storage.h"
#include "runtime/engine.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

class ManagedStorage final : public compat::BorrowedStorage {
 public:
  ManagedStorage(Managed managed, void* data, std::int64_t bytes, c10::Device device)
      : BorrowedStorage(data, bytes, device), managed_(std::move(managed)) {}

  // The unit's weak reference delays the destructor, so ownership must end here.
  void release_resources() override {
    BorrowedStorage::release_resources();
    const Managed released = std::move(managed_);
  }

  [[nodiscard]] const Managed& managed() const { return managed_; }

 private:
  Managed managed_;
};

class GradientWatcher final : public compat::GradientHook {
 public:
  GradientWatcher(Managed managed, std::shared_ptr<at::Tensor> set_aside)
      : managed_(std::move(managed)), set_aside_(std::move(set_aside)) {}

  void operator()(const at::Tensor& leaf) override {
    const at::Tensor gradient = std::exchange(leaf.mutable_grad(), std::move(*set_aside_));
    managed_.engine->take_gradient(*managed_.unit, managed_.index, gradient);
  }

  [[nodiscard]] const Managed& managed() const { return managed_; }

 private:
  Managed managed_;
  std::shared_ptr<at::Tensor> set_aside_;
};

struct IgnoredMark final : compat::GradientHook {
  void operator()(const at::Tensor& /*leaf*/) override {}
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

// A replicated parameter is its own shard, and autograd must not add one rank's gradient to the
// reduced one. So that steps aside for a moment.
std::function<void()> setting_aside(const at::Tensor& leaf,
                                    const std::shared_ptr<at::Tensor>& set_aside) {
  return [weak = WeakTensor(leaf), set_aside] {
    if (const at::Tensor self = weak.lock(); compat::expects_gradient(self)) {
      *set_aside = std::move(self.mutable_grad());
    }
  };
}

}  // namespace

std::string Managed::describe() const {
  const char* const prefix = role == Role::Derived ? "a tensor computed from " : "";
  return fmt::format("{}parameter '{}'", role == Role::Gradient ? "the gradient of " : prefix,
                     name());
}

c10::Device Managed::rows_device() const {
  return unit->is_offloaded() && !parameter().replicated ? at::kCPU : engine->device();
}

UnitOwner::~UnitOwner() {
  if (unit_->twin) {
    engine_->drop(*unit_->twin);
  }
  engine_->drop(*unit_);
}

at::Tensor managed_tensor(Managed managed, void* data, at::IntArrayRef sizes) {
  const at::ScalarType dtype = managed.role == Role::Handle
                                   ? managed.unit->gathered().dtype(managed.index)
                                   : managed.parameter().dtype;
  const auto bytes = c10::multiply_integers(sizes) * static_cast<int>(c10::elementSize(dtype));
  const c10::Device device =
      managed.is_partial() ? managed.rows_device() : managed.engine->device();
  auto storage = c10::make_intrusive<ManagedStorage>(std::move(managed), data, bytes, device);
  at::Tensor tensor = compat::tensor_over(c10::Storage(storage), 0, dtype, sizes, /*keyed=*/true);
  storage->point_at(data);
  return tensor;
}

void mark_as_derived(const at::Tensor& tensor, const Managed& source, bool scrambled) {
  if (!tensor.has_storage()) {
    return;
  }
  Managed managed{.role = Role::Derived,
                  .engine = source.engine,
                  .unit = source.unit,
                  .index = source.index,
                  .keep_alive = nullptr,
                  .scrambled = scrambled};
  const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
  compat::move_into(tensor, c10::make_intrusive<ManagedStorage>(std::move(managed), nullptr, bytes,
                                                                tensor.device()));
  compat::add_key(tensor);
}

void watch_gradient(const at::Tensor& leaf, Managed managed) {
  auto set_aside = std::make_shared<at::Tensor>();
  compat::take_over_hooks(
      leaf, managed.role == Role::Replicated ? setting_aside(leaf, set_aside) : nullptr);
  compat::set_gradient_hook(
      leaf, std::make_unique<GradientWatcher>(std::move(managed), std::move(set_aside)));
}

void ignore(const at::Tensor& parameter) {
  if (compat::gradient_hook(parameter) == nullptr) {
    compat::set_gradient_hook(parameter, std::make_unique<IgnoredMark>());
  }
}

bool is_ignored(const at::Tensor& parameter) {
  return dynamic_cast<const IgnoredMark*>(compat::gradient_hook(parameter)) != nullptr;
}

const Managed* find_by_storage(const at::TensorBase& tensor) {
  const ManagedStorage* const storage = managed_storage_of(tensor);
  return storage == nullptr ? nullptr : &storage->managed();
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
    const Managed& managed = storage->managed();
    return managed.unit->flat_shard == unit.flat_shard && managed.index == index &&
           managed.role == role && (role == Role::Shard || tensor.sizes() == parameter.sizes);
  };
  if (!parameter.replicated &&
      !(is_attached(parameter.handle, Role::Handle) && is_attached(parameter.shard, Role::Shard))) {
    fail_on(rank,
            "parameter '{}' was given other memory or another shape after fully_shard, by "
            "set_data, to(), torch::load or share_memory_, so training would no longer reach it. "
            "Do that before fully_shard, or write to it with copy_. Give another process a plain "
            "copy, made with fsdp::refresh_copy.",
            unit.name_of(index));
  }
}

}  // namespace fsdp::detail

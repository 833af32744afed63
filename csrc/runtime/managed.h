#pragma once

// From a tensor to the parameter behind it.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "runtime/unit.h"

namespace fsdp::detail {

class Engine;

enum class Role : std::uint8_t { Handle, Shard, Gradient, Replicated };

struct Managed {
  Role role = Role::Handle;
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Unit> unit;
  std::size_t index = 0;
  /// The UnitOwner, for a shard also its handle, and for a gradient only its Buffer.
  std::shared_ptr<const void> keep_alive;

  [[nodiscard]] const Parameter& parameter() const { return (*unit)[index]; }
  /// Whether the tensor holds only this rank's rows.
  [[nodiscard]] bool is_partial() const { return role != Role::Handle && !parameter().replicated; }
  [[nodiscard]] std::string name() const { return unit->name_of(index); }
};

/// Held by a unit's handles and shards. When the last of them goes, the engine frees the unit.
class UnitOwner {
 public:
  UnitOwner(std::shared_ptr<Engine> engine, std::shared_ptr<Unit> unit)
      : engine_(std::move(engine)), unit_(std::move(unit)) {}
  ~UnitOwner();
  UnitOwner(const UnitOwner&) = delete;
  UnitOwner& operator=(const UnitOwner&) = delete;

  [[nodiscard]] Engine& engine() const { return *engine_; }
  [[nodiscard]] Unit& unit() const { return *unit_; }

 private:
  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Unit> unit_;
};

/// A keyed tensor with a storage of its own over `data`, which is null for a new handle.
at::Tensor managed_tensor(Managed managed, void* data, at::IntArrayRef sizes);

/// Sends the leaf's gradients to the engine.
void watch_gradient(const at::Tensor& leaf, Managed managed);

/// Marks a parameter that no unit is to take.
void ignore(const at::Tensor& parameter);
bool is_ignored(const at::Tensor& parameter);

/// What a handle, shard or gradient, or a view of one, belongs to. Null for any other tensor.
const Managed* find_by_storage(const at::TensorBase& tensor);

/// The same for an entry of a module's `parameters()`, which may also be replicated.
const Managed* find_parameter(const at::Tensor& tensor);

/// Throws if `set_data` has moved the parameter's handle or shard out of the unit's memory.
void check_attached(const Unit& unit, std::size_t index, int rank);

}  // namespace fsdp::detail

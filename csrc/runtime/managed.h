#pragma once

// From a tensor to the parameter behind it.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "runtime/unit.h"

namespace fsdp::detail {

class Engine;

enum class Role : std::uint8_t {
  Handle,
  Shard,
  Gradient,
  Replicated,
  Derived,  ///< Computed element by element from a shard or its gradient, as optimizer state is.
};

struct Managed {
  Role role = Role::Handle;
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Unit> unit;
  std::size_t index = 0;
  /// The UnitOwner, for a shard also its handles, and for a gradient only its Buffer.
  std::shared_ptr<const void> keep_alive;
  /// It is derived from a view, so its elements are no longer in the order of the rows.
  bool scrambled = false;

  [[nodiscard]] const Parameter& parameter() const { return (*unit)[index]; }
  /// Whether the tensor holds only this rank's rows.
  [[nodiscard]] bool is_partial() const { return role != Role::Handle && !parameter().replicated; }
  /// Whether those differ from the whole. On a mesh of copies alone only a zero-dim one's shape
  /// does.
  [[nodiscard]] bool is_split() const {
    return is_partial() && (unit->layout().ranks() > 1 || parameter().sizes.empty());
  }
  /// Whether what is computed from it must be known as partial. A shard with all rows is the whole,
  /// but what is written to it must be alike in every copy.
  [[nodiscard]] bool is_tracked() const {
    return is_split() || (is_partial() && unit->groups().world->size() > 1);
  }
  /// Where the parameter's shard and gradient lie.
  [[nodiscard]] c10::Device rows_device() const;
  [[nodiscard]] std::string name() const { return unit->name_of(index); }
  /// Such as "the gradient of parameter 'fc.weight'".
  [[nodiscard]] std::string describe() const;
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

/// Makes a new tensor, which shares its memory with no other, a partial one that is cut as
/// `source`.
void mark_as_derived(const at::Tensor& tensor, const Managed& source, bool scrambled = false);

/// Sends the leaf's gradients to the engine.
void watch_gradient(const at::Tensor& leaf, Managed managed);

/// Marks a parameter that no unit is to take.
void ignore(const at::Tensor& parameter);
bool is_ignored(const at::Tensor& parameter);

/// What a tensor of any role, or a view of one, belongs to. Null for any other tensor.
const Managed* find_by_storage(const at::TensorBase& tensor);

/// The same for an entry of a module's `parameters()`, which may also be replicated. Null for a
/// derived tensor.
const Managed* find_parameter(const at::Tensor& tensor);

/// Throws if the program has moved the parameter's handle or shard out of the unit's memory.
void check_attached(const Unit& unit, std::size_t index, int rank);

}  // namespace fsdp::detail

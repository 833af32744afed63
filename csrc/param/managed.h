#pragma once

// From a tensor to the parameter behind it. A handle, a shard, a gradient and what is computed from
// them each have a storage of our own, which knows the parameter and the tensor's role.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "compat/storage.h"
#include "param/history.h"
#include "param/unit.h"

namespace fsdp::detail {

// The layers above define these two. Here they are only kept alive.
class Engine;
struct Formula;

/// All but the first are *sharded*: they have the whole shape, a storage with no memory behind it,
/// and this rank's rows on the side.
enum class Role : std::uint8_t {
  Handle,
  Shard,
  Gradient,
  Derived,  ///< Computed element by element from a shard or its gradient, as optimizer state is.
};

/// What a sharded tensor and all its views hold.
struct Contents {
  at::Tensor rows{};  ///< Plain and contiguous.
  History history{};
  /// How often the program has been given the rows, with which it may have done anything.
  std::int64_t local_uses = 0;
  std::shared_ptr<const Formula> formula{};
  bool is_consumed =
      false;  ///< See `consumed_gradient`. The rows then have no memory of their own.
};

struct Managed {
  Role role = Role::Handle;
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Unit> unit;
  std::size_t index = 0;
  /// The UnitOwner, for a shard also its handles, and for a gradient only its Buffer.
  std::shared_ptr<const void> keep_alive{};
  mutable Contents contents{};

  [[nodiscard]] const Parameter& parameter() const { return (*unit)[index]; }
  [[nodiscard]] ParameterId place() const { return {unit->id(), index}; }
  [[nodiscard]] bool is_sharded() const { return role != Role::Handle; }
  /// Whether other ranks have other rows of it, which they don't on a mesh of copies alone.
  [[nodiscard]] bool is_split() const { return is_sharded() && unit->groups().holders->size() > 1; }
  /// Whether it is a shard whose handle has all of its elements, and so can stand in for it.
  [[nodiscard]] bool has_whole_handle() const { return role == Role::Shard && !unit->is_sliced(); }
  /// Where the parameter's shard and gradient lie.
  [[nodiscard]] c10::Device rows_device() const;
  [[nodiscard]] std::string name() const { return unit->name_of(index); }
  /// Such as "the gradient of parameter 'fc.weight'".
  [[nodiscard]] std::string describe() const;
  /// Equal on two ranks only if their rows belong to one and the same tensor.
  [[nodiscard]] std::uint64_t identity() const;
};

/// A handle, which has no memory until its unit is gathered.
at::Tensor new_handle(Managed managed);

/// This rank's rows of a shard or a gradient, at that offset in the buffer, which they keep alive.
at::Tensor rows_over(const Managed& managed, const std::shared_ptr<Buffer>& buffer,
                     std::int64_t offset);

/// The shard or the gradient that has such rows.
at::Tensor sharded_over(Managed managed, const std::shared_ptr<Buffer>& buffer,
                        std::int64_t offset);

/// A derived tensor of the parameter's shape, or else of a dense pattern's. It takes over the rows.
at::Tensor derived_tensor(const Managed& source, at::Tensor rows, History history,
                          const at::Tensor& pattern = {});

/// What `.grad` is once backward has stepped the shard. With no `.grad` at all, clipping would
/// silently do nothing. Only zeroing it is allowed, which `restore_as_zeros` then does.
at::Tensor consumed_gradient(const Managed& shard);
bool is_consumed(const at::Tensor& gradient);
void refuse_if_consumed(const at::Tensor& gradient, std::string_view what);
void restore_as_zeros(const at::Tensor& gradient);

/// Gives the shard a storage of its own. Its views keep the old one, with a copy of the rows.
void detach_views(const at::Tensor& shard);

/// An empty view of each sharded storage that names the parameter, oldest first.
Tensors holdings_of(const Unit& unit, std::size_t index);

/// Makes one of those a derived tensor of the same parameter in another unit.
void transfer(const at::Tensor& holding, std::shared_ptr<Unit> unit);

/// This rank's rows of a parameter's sharded tensor with that identity. Undefined if there is none.
at::Tensor find_rows(const Unit& unit, std::size_t index, std::uint64_t identity);

using TakeGradient = void (*)(const Managed& handle, const at::Tensor& gradient);

/// Sends the handle's gradients to that function, in place of its `.grad`.
void watch_gradient(const at::Tensor& leaf, Managed managed, TakeGradient take);

/// Marks a parameter that no unit is to take.
void ignore(const at::Tensor& parameter);
bool is_ignored(const at::Tensor& parameter);

/// Says that a parameter is this rank's part of a larger one.
struct Slice {
  Grid along;
  std::int64_t dim = 0;
  std::string axes;  ///< Their names, for messages.
  const Engine* engine = nullptr;
  std::vector<std::int64_t> sizes;
  /// Set if it was cut from the whole. A write would then take it for the whole.
  std::optional<std::int64_t> version{};
};

void mark_as_slice(const at::Tensor& parameter, Slice slice);
/// Null once a unit has taken the parameter.
const Slice* find_slice(const at::Tensor& parameter);

/// What a tensor of any role, or a view of one, belongs to. Null for any other tensor.
const Managed* find_by_storage(const at::TensorBase& tensor);

/// The same, but null for a handle too.
const Managed* find_sharded(const at::TensorBase& tensor);

/// The storage of a tensor that `find_by_storage` knows.
compat::BorrowedStorage& storage_of(const at::TensorBase& tensor);

/// The same as `find_by_storage`, but null for a derived tensor. It also knows a handle that has
/// been given other memory.
const Managed* find_parameter(const at::Tensor& tensor);

/// Throws if the program has moved the parameter's handle or shard out of the unit's memory.
void check_attached(const Unit& unit, std::size_t index, int rank);

}  // namespace fsdp::detail

#pragma once

// A *unit* is the parameters that one `fully_shard` call took. Each has a *handle*, the full-shape
// tensor that the model computes with, and a *shard*, this rank's rows, which the optimizer
// updates.

#include <ATen/core/Tensor.h>
#include <fsdp/comm_hook.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/groups.h"
#include "layout/layout.h"
#include "runtime/memory.h"
#include "schedule/event.h"

namespace fsdp::detail {

class UnitOwner;

/// The model owns its tensors, and they own the unit. So the unit refers to them weakly.
class WeakTensor {
 public:
  WeakTensor() = default;
  explicit WeakTensor(const at::Tensor& tensor) : impl_(tensor.getIntrusivePtr()) {}

  /// Undefined if the tensor is gone.
  [[nodiscard]] at::Tensor lock() const { return at::Tensor(impl_.lock()); }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> impl_{
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>()};
};

struct Parameter {
  std::string name;
  std::vector<std::int64_t> sizes;
  at::ScalarType dtype = at::kFloat;

  /// The model reaches it only through `parameters_`, so it has to stay whole. Handle and shard are
  /// then one tensor, and it takes no room in the layout.
  bool replicated = false;

  bool syncs_batch_norm = false;

  // Set by the unit: how many rows this rank has, and a digest of the shape and of every rank's.
  std::int64_t own_rows = 0;
  std::uint64_t cut = 0;

  WeakTensor handle{};
  WeakTensor shard{};
  /// Views and saved tensors can keep it after the handle is gone.
  c10::weak_intrusive_ptr<c10::StorageImpl> handle_storage{c10::intrusive_ptr<c10::StorageImpl>()};

  /// The shard's `.grad` while part of its sum is still to be reduced.
  std::optional<WeakTensor> unreduced_gradient{};

  [[nodiscard]] Extent extent() const;
};

/// How a unit's gradients are reduced.
struct ReduceSettings {
  bool sync = true;
  bool all_reduce = true;
  double divide_factor = 1;
  CommHook hook{};
};

class Unit {
 public:
  Unit(UnitId id, std::string type, std::vector<Parameter> parameters, const UnitGroups& groups);

  [[nodiscard]] UnitId id() const { return id_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] const UnitGroups& groups() const { return groups_; }
  [[nodiscard]] std::size_t size() const { return parameters_.size(); }
  [[nodiscard]] const Parameter& operator[](std::size_t index) const { return parameters_[index]; }
  [[nodiscard]] Parameter& operator[](std::size_t index) { return parameters_[index]; }

  /// For messages. Names grow as `fully_shard` reaches the unit's ancestors.
  [[nodiscard]] std::string label() const;
  [[nodiscard]] const std::string& name_of(std::size_t index) const {
    return parameters_[index].name;
  }
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const std::string& type() const { return type_; }
  void rename(std::vector<std::string> names);
  void set_path(std::string path) { path_ = std::move(path); }

  /// Sets what the handles throw when their memory is read while there is none.
  void explain_absence() const;

  /// This rank's rows of a parameter, and the shape of its shard.
  [[nodiscard]] Rows rows(std::size_t index) const { return layout_.rows(index, rank_); }
  [[nodiscard]] std::vector<std::int64_t> shard_sizes(std::size_t index) const;

  // Views of a buffer in the full layout: a parameter, this rank's rows of it, every segment, and
  // this rank's piece of every segment.
  [[nodiscard]] at::Tensor whole_in(const Buffer& full, std::size_t index) const;
  [[nodiscard]] at::Tensor own_rows_in(const Buffer& full, std::size_t index) const;
  [[nodiscard]] Tensors segments_in(const Buffer& full) const;
  [[nodiscard]] Tensors own_pieces_in(const Buffer& full) const;

  /// The same in a buffer that is laid out as a flat shard.
  [[nodiscard]] at::Tensor shard_in(const Buffer& flat_shard, std::size_t index) const;
  [[nodiscard]] Tensors pieces_in(const Buffer& flat_shard) const;

  /// Points the handles into a buffer in the full layout, or at nothing.
  void bind(const Buffer* full) const;

  /// What backward asks of the scheduler when the unit's gradients are in: nothing under `no_sync`.
  [[nodiscard]] std::optional<Need> reduction() const;

  ReduceSettings settings;
  std::weak_ptr<UnitOwner> owner;

  /// Null once this rank has dropped the model.
  std::shared_ptr<Buffer> flat_shard;

  /// A rank that has dropped its part, once all know of it. Nothing can be gathered after that.
  std::optional<int> dropped_by;

 private:
  UnitId id_;
  std::string type_;
  std::string path_;
  std::vector<Parameter> parameters_;
  UnitGroups groups_;
  int rank_;  // Among the ranks that hold one copy.
  Layout layout_;
};

}  // namespace fsdp::detail

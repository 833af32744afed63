#pragma once

// A *unit* is the parameters that one `fully_shard` call took. Each has a *handle*, which the model
// computes with and which is gathered for that, and a *shard*, which the optimizer updates and
// which keeps only this rank's rows. Both have the whole shape, except that the handle of a *slice*
// has only the part that this rank computes with, such as its experts.
//
// Under a `param_dtype`, the handles are rounded. Whatever reads or writes a parameter as a whole,
// outside the model's own computation, then goes to the unit's *exact unit*: a second unit over the
// same shards, which gathers them as they are and has no gradients. The same goes for a codec.

#include <ATen/core/Tensor.h>
#include <fsdp/comm_hook.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/transport/groups.h"
#include "param/form.h"
#include "schedule/residency.h"

namespace fsdp::detail {

class Recipe;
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

/// A unit, and the index of a parameter in it.
using ParameterId = std::pair<UnitId, std::size_t>;

struct Parameter : Outline {
  std::string name{};

  /// It was deferred or on the meta device, and has been neither initialized nor loaded since.
  bool lacks_values = false;
  std::shared_ptr<const Recipe> recipe{};  ///< For those values, if it was deferred.

  bool syncs_batch_norm = false;
  bool starts_frozen = false;     ///< At `fully_shard`, and so on every rank.
  bool has_had_gradient = false;  ///< On any rank, in any backward.

  /// An optimizer of a `StepInBackward` scope holds it.
  bool steps_in_backward = false;
  /// In such a scope, all ranks have said that this backward has no more gradients for it.
  bool is_final = false;

  /// The backward before which autograd last recorded arithmetic on its rounded values alone.
  std::int64_t rounded_before_pass = -1;

  // Set by the unit.
  std::vector<std::int64_t> whole_sizes{};  ///< Of its shard, which stands for all slices.
  Box all{};                                ///< The whole, in the dimensions along which it is cut.
  Box own{};                                ///< What this rank stores of the whole.
  std::int64_t own_rows = 0;                ///< In the layout.
  std::vector<std::int64_t> own_sizes{};
  std::uint64_t cut = 0;  ///< A digest of what every rank stores.

  /// From Python: the `DeviceMesh` and placements with which its sharded tensors pose as DTensors.
  std::shared_ptr<void> distribution{};

  WeakTensor handle{};
  WeakTensor shard{};
  /// Views and saved tensors can keep it after the handle is gone.
  c10::weak_intrusive_ptr<c10::StorageImpl> handle_storage{c10::intrusive_ptr<c10::StorageImpl>()};

  /// The shard's `.grad` while part of its sum is still to be reduced.
  std::optional<WeakTensor> unreduced_gradient{};

  /// Whether a tensor like this can be cut as the parameter is: it has the same shape, or is what a
  /// codec makes of that, as 8-bit state is.
  [[nodiscard]] bool can_cut(at::IntArrayRef other_sizes, at::ScalarType other_dtype) const;

  void note_values() {
    lacks_values = false;
    recipe.reset();
  }
};

struct UnitOptions {
  MeshShape mesh;
  bool reshard_after_forward = true;
  MixedPrecisionPolicy precision{};
  Place place = Place::Device;  ///< Of the shards and their gradients.
  bool has_inner_units = false;
  Cuts cuts = Cuts::Flat;
  std::function<std::int64_t(const at::Tensor&)> shard_dim{};
  std::optional<int> data_ranks{};  ///< See `Unit::divisor`.

  /// A line for a meeting's purpose.
  [[nodiscard]] std::string describe() const;

  /// What the scheduler starts from, for a unit of that many bytes when gathered.
  [[nodiscard]] UnitPlan plan(std::int64_t bytes) const {
    return {.bytes = bytes,
            .has_inner_units = has_inner_units,
            .reshard_after_forward = reshard_after_forward};
  }
};

/// How a unit's gradients are reduced.
struct ReduceSettings {
  bool sync = true;
  bool all_reduce = true;
  std::optional<double> divide_factor{};  ///< By default the number of ranks.
  CommHook hook{};
  bool early = false;  ///< In a `StepInBackward` scope, `.grad` doesn't wait for backward's end.
};

class Unit {
 public:
  Unit(UnitId id, std::string type, std::vector<Parameter> parameters, UnitGroups groups,
       c10::Device device, const UnitOptions& options);

  /// Makes `exact_unit`.
  void add_exact_unit(UnitId id);

  /// Gives the parameters, and the exact unit's, other shapes or dtypes. The caller moves their
  /// values.
  void lay_out(const std::vector<Outline>& outlines);

  /// The exact unit if there is one, or else this.
  [[nodiscard]] Unit& exact() { return exact_unit ? *exact_unit : *this; }
  /// For an exact unit, the unit that it belongs to. Only while the model lives.
  [[nodiscard]] Unit& primary() { return primary_ != nullptr ? *primary_ : *this; }
  [[nodiscard]] bool is_exact() const { return primary_ != nullptr; }

  [[nodiscard]] UnitId id() const { return id_; }
  [[nodiscard]] const Form& stored() const { return forms_.stored; }
  [[nodiscard]] const Form& gathered() const { return forms_.gathered; }
  [[nodiscard]] const Form& reduced() const { return forms_.reduced; }
  /// Null unless its gathers send encoded rows.
  [[nodiscard]] const PackedForm* sent() const { return forms_.sent ? &*forms_.sent : nullptr; }
  /// Whether the handles have other values than the shards.
  [[nodiscard]] bool is_converted() const { return gathered().is_cast() || forms_.sent; }
  [[nodiscard]] const MixedPrecisionPolicy& precision() const { return precision_; }
  [[nodiscard]] const Layout& layout() const { return stored().layout(); }
  [[nodiscard]] std::optional<at::ScalarType> param_dtype() const { return precision_.param_dtype; }
  /// Where the unit is gathered and computes.
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] Cuts cuts() const { return cuts_; }
  [[nodiscard]] Place place() const { return place_; }
  [[nodiscard]] bool is_offloaded() const { return place_ != Place::Device; }
  [[nodiscard]] const UnitGroups& groups() const { return groups_; }
  [[nodiscard]] std::size_t size() const { return parameters_.size(); }
  [[nodiscard]] const Parameter& operator[](std::size_t index) const { return parameters_[index]; }
  [[nodiscard]] Parameter& operator[](std::size_t index) { return parameters_[index]; }

  /// For messages. Names grow as `fully_shard` reaches the unit's ancestors.
  [[nodiscard]] const std::string& label() const { return label_; }
  [[nodiscard]] const std::string& name_of(std::size_t index) const {
    return parameters_[index].name;
  }
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const std::string& type() const { return type_; }
  void rename(const std::vector<std::string>& names);
  void set_path(const std::string& path);

  /// Sets what the handles throw when their memory is read while there is none.
  void explain_absence() const;

  /// This rank's rows of a parameter.
  [[nodiscard]] Rows rows(std::size_t index) const { return stored().rows(index); }

  [[nodiscard]] bool is_sliced() const { return groups_.slices->size() > 1; }
  [[nodiscard]] bool has_blocks() const;
  /// What one of the mesh's holders stores of the whole parameter.
  [[nodiscard]] Box part_of(std::size_t index, int holder) const;

  /// Gives this rank's rows of a parameter these values, which have its shape as it was built.
  void store(std::size_t index, const at::Tensor& rows) const;
  /// Takes any rows of a parameter as it is stored, and returns them as it was built.
  [[nodiscard]] at::Tensor decoded(std::size_t index, const at::Tensor& stored_rows) const;

  /// Throws if the parameter has no values yet.
  void require_values(std::size_t index) const;

  /// Points the handles into a buffer in the full layout, or at nothing.
  void bind(const Buffer* full) const;
  /// Counts those who may use all the handles' raw pointers.
  void add_users(int count) const;

  [[nodiscard]] bool follows_dtensors() const { return data_ranks_.has_value(); }
  /// What the ranks' summed gradients are divided by, given how many ranks count.
  [[nodiscard]] double divisor(int ranks) const;

  /// What backward asks of the scheduler when the unit's gradients are in: nothing under `no_sync`.
  [[nodiscard]] std::optional<Need> reduction() const;

  /// The storages of the sharded tensors that exist, oldest first. Another rank may ask for this
  /// one's rows of them, and they follow when the unit is laid out again.
  struct Holdings {
    std::mutex mutex;
    std::vector<std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>>> by_parameter;
  };
  std::shared_ptr<Holdings> holdings = std::make_shared<Holdings>();

  [[nodiscard]] const ReduceSettings& settings() const { return settings_; }
  ReduceSettings& change_settings();
  /// Counts those changes in all units, so that what follows from them need not be found again.
  static std::int64_t settings_version();

  std::weak_ptr<UnitOwner> owner;
  std::shared_ptr<Unit> exact_unit;

  std::shared_ptr<Buffer> flat_shard;

  /// This rank's model is gone. It keeps its rows for the others, on the host, until theirs are.
  bool is_dropped = false;
  /// How many ranks have said so at a vote.
  int drops = 0;

 private:
  Forms choose_forms();
  void note_rows();
  void gather_as_stored();

  UnitId id_;
  std::string type_;
  std::string path_;
  std::string label_;
  std::vector<Parameter> parameters_;
  UnitGroups groups_;
  c10::Device device_;
  MixedPrecisionPolicy precision_;
  Place place_;
  Cuts cuts_;
  std::optional<int> data_ranks_;
  Forms forms_;
  ReduceSettings settings_;
  Unit* primary_ = nullptr;
};

}  // namespace fsdp::detail

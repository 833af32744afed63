#include "param/unit.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "codecs/coding.h"
#include "compat/storage.h"
#include "param/blocks.h"
#include "support/fail.h"
#include "support/hash.h"
#include "support/interpreter.h"

namespace fsdp::detail {
namespace {

std::atomic<std::int64_t>& changes_of_settings() {
  static std::atomic<std::int64_t> count = 0;
  return count;
}

std::string name_or_none(std::optional<at::ScalarType> dtype) {
  return dtype ? c10::toString(*dtype) : "none";
}

std::string name_or_none(const CodecPtr& codec) {
  return codec ? codec->name() : "none";
}

template <typename Function>
void for_each_handle_storage(const std::vector<Parameter>& parameters, Function function) {
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (const auto storage = parameters[index].handle_storage.lock()) {
      function(static_cast<compat::BorrowedStorage&>(*storage), index);  // NOLINT(*-downcast)
    }
  }
}

}  // namespace

bool Parameter::can_cut(at::IntArrayRef other_sizes, at::ScalarType other_dtype) const {
  const std::size_t kept = other_sizes.size() - 1;
  return other_sizes == whole_sizes ||
         (other_dtype == at::kByte && other_sizes.size() > all.depth() &&
          kept < whole_sizes.size() &&
          other_sizes.slice(0, kept) == at::IntArrayRef(whole_sizes).slice(0, kept));
}

std::string UnitOptions::describe() const {
  const bool smaller_group = mesh.shards_after_forward < mesh.shards.size();
  return fmt::format(
      "\na mesh of {} x {} with reshard_after_forward = {}\nparam_dtype {} and reduce_dtype {}\n{}"
      "\nparam_codec {}, reduce_codec {} and frozen_codec {}\nthe layout {}",
      mesh.copies.size(), mesh.shards.describe(),
      smaller_group ? fmt::to_string(mesh.shards_after_forward)
                    : fmt::to_string(reshard_after_forward),
      name_or_none(precision.param_dtype), name_or_none(precision.reduce_dtype),
      place == Place::Device ? "no offload" : "CPU offload", name_or_none(precision.param_codec),
      name_or_none(precision.reduce_codec), name_or_none(precision.frozen_codec),
      cuts == Cuts::Flat ? "flat" : "dtensor");
}

Unit::Unit(UnitId id, std::string type, std::vector<Parameter> parameters, UnitGroups groups,
           c10::Device device, const UnitOptions& options)
    : id_(id),
      type_(std::move(type)),
      label_("unit " + type_),
      parameters_(std::move(parameters)),
      groups_(std::move(groups)),
      device_(device),
      precision_(options.precision),
      place_(options.place),
      cuts_(options.cuts),
      data_ranks_(options.data_ranks),
      forms_(choose_forms()) {
  note_rows();
  holdings->by_parameter.resize(size());
}

Forms Unit::choose_forms() {
  for (Parameter& parameter : parameters_) {
    choose_blocks(parameter, groups_.shards->size(), precision_, cuts_);
  }
  return make_forms(std::vector<Outline>(parameters_.begin(), parameters_.end()), precision_,
                    groups_.shards->size(), groups_.shards->rank(), cuts_);
}

bool Unit::has_blocks() const {
  return std::ranges::any_of(parameters_, [](const Parameter& p) { return !p.blocks.empty(); });
}

Box Unit::part_of(std::size_t index, int holder) const {
  const Parameter& parameter = parameters_[index];
  const MeshShape& mesh = groups_.mesh;
  const int rank = mesh.rank_of(0, holder);
  Box box = box_of(parameter, layout().rows(index, mesh.shards.index_of(rank)));
  if (is_sliced()) {
    const std::int64_t dim = parameter.slice_dim;
    while (std::ssize(box.sizes) <= dim) {
      box.origin.push_back(0);
      box.sizes.push_back(parameter.sizes[box.depth()]);
    }
    box.origin[dim] += mesh.slices.index_of(rank) * parameter.sizes[dim];
  }
  return box;
}

void Unit::note_rows() {
  const MeshShape& mesh = groups_.mesh;
  const std::uint64_t grids = stable_hash(mesh.shards.describe() + "/" + mesh.slices.describe());
  for (std::size_t index = 0; index < size(); ++index) {
    Parameter& parameter = parameters_[index];
    parameter.whole_sizes = parameter.sizes;
    if (is_sliced()) {
      parameter.whole_sizes[parameter.slice_dim] *= mesh.slices.size();
    }
    parameter.own = parameter.all = part_of(index, groups_.holders->rank());
    for (std::size_t dim = 0; dim < parameter.all.depth(); ++dim) {
      parameter.all.origin[dim] = 0;
      parameter.all.sizes[dim] = parameter.sizes.empty() ? 1 : parameter.whole_sizes[dim];
    }
    parameter.own_rows = rows(index).count;
    parameter.own_sizes = stored().shard_sizes(index);

    std::vector<std::int64_t> counts(layout().ranks());
    for (int rank = 0; rank < layout().ranks(); ++rank) {
      counts[rank] = layout().rows(index, rank).count;
    }
    parameter.cut = hash_together(stable_hash(counts), grids, parameter.slice_dim,
                                  stable_hash(parameter.blocks), stable_hash(parameter.all.sizes));
  }
}

void Unit::lay_out(const std::vector<Outline>& outlines) {
  for (std::size_t index = 0; index < size(); ++index) {
    static_cast<Outline&>(parameters_[index]) = outlines[index];
  }
  forms_ = choose_forms();
  note_rows();
  if (exact_unit) {
    exact_unit->lay_out(outlines);
    exact_unit->gather_as_stored();
  }
}

void Unit::gather_as_stored() {
  forms_.gathered = stored();
  forms_.sent.reset();
}

void Unit::add_exact_unit(UnitId id) {
  exact_unit = std::make_shared<Unit>(*this);
  exact_unit->id_ = id;
  exact_unit->primary_ = this;
  exact_unit->gather_as_stored();
  exact_unit->groups_.after_forward = nullptr;
  std::ranges::for_each(exact_unit->parameters_, &Parameter::note_values);  // Ours are asked.
}

// Under DTensor's parallelism a rank's gradient is complete for its batch, and not one term of a
// sum along the other axes. The peers along those all have the same, which must count once.
double Unit::divisor(int ranks) const {
  if (!data_ranks_) {
    return settings_.divide_factor.value_or(ranks);
  }
  const double data = *data_ranks_;
  return settings_.divide_factor.value_or(data * ranks / groups_.world->size()) *
         groups_.peers->size() / data;
}

ReduceSettings& Unit::change_settings() {
  ++changes_of_settings();
  return settings_;
}

std::int64_t Unit::settings_version() {
  return changes_of_settings();
}

std::optional<Need> Unit::reduction() const {
  if (!settings_.sync) {
    return std::nullopt;
  }
  // A hook does the whole reduction, so it has no second half to leave for later.
  const bool is_partial = !settings_.all_reduce && !settings_.hook && groups_.copies->size() > 1;
  return is_partial ? Need::Scatter : Need::Reduce;
}

void Unit::rename(const std::vector<std::string>& names) {
  for (std::size_t index = 0; index < names.size(); ++index) {
    parameters_[index].name = exact()[index].name = names[index];
  }
}

void Unit::set_path(const std::string& path) {
  path_ = exact().path_ = path;
  label_ = exact().label_ =
      path.empty() ? "unit " + type_ : fmt::format("unit '{}' ({})", path, type_);
}

void Unit::explain_absence() const {
  const auto explain = [&](compat::BorrowedStorage& storage, std::size_t index) {
    storage.set_absence_message(interpreter().reword(fmt::format(
        "libfsdp, rank {}: the memory of parameter '{}' was read directly while {} is sharded. {}",
        groups_.world->rank(), name_of(index), label(),
        by_language("Call the module through fsdp::call, or unshard() the unit first.",
                    "Call the unit's module itself and not its forward, clone() the tensor, or "
                    "unshard() the unit first. To save it, call fsdp::save_checkpoint or "
                    "fsdp::full_state_dict."))));
  };
  for_each_handle_storage(parameters_, explain);
  if (exact_unit) {
    for_each_handle_storage(exact_unit->parameters_, explain);
  }
}

void Unit::store(std::size_t index, const at::Tensor& rows) const {
  const at::Tensor own = stored().shard_in(*flat_shard, index);
  if (parameters_[index].decoded) {
    encode_rows(*precision_.frozen_codec, rows, own);
  } else {
    own.copy_(rows);
  }
}

at::Tensor Unit::decoded(std::size_t index, const at::Tensor& stored_rows) const {
  const std::shared_ptr<const Outline>& built = parameters_[index].decoded;
  if (!built) {
    return stored_rows;
  }
  const at::Tensor& bytes = stored_rows;
  at::Tensor rows = at::empty(built->with_rows(bytes.size(0)), bytes.options().dtype(built->dtype));
  decode_rows(*precision_.frozen_codec, bytes, rows);
  return rows;
}

void Unit::require_values(std::size_t index) const {
  if (const Parameter& parameter = parameters_[index]; parameter.lacks_values) {
    fail_on(groups_.world->rank(), "parameter '{}' has no values yet: {}", parameter.name,
            parameter.recipe ? "it was built under fsdp::DeferredInit. Call fsdp::materialize, or "
                               "load it from a checkpoint."
                             : "it was built on the meta device. Load it from a checkpoint, or "
                               "initialize it, in Python after to_empty().");
  }
}

void Unit::bind(const Buffer* full) const {
  for_each_handle_storage(parameters_, [&](compat::BorrowedStorage& storage, std::size_t index) {
    storage.point_at(full == nullptr ? nullptr : full->at(gathered().layout().full_offset(index)));
  });
}

void Unit::add_users(int count) const {
  for_each_handle_storage(parameters_, [&](compat::BorrowedStorage& storage,
                                           std::size_t /*index*/) { storage.add_users(count); });
}

}  // namespace fsdp::detail

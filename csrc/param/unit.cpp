#include "param/unit.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "codecs/coding.h"
#include "compat/storage.h"
#include "support/fail.h"
#include "support/hash.h"
#include "support/interpreter.h"

namespace fsdp::detail {
namespace {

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

std::string UnitOptions::describe() const {
  const bool smaller_group = mesh.shards_after_forward < mesh.shards;
  return fmt::format(
      "\na mesh of {} x {} with reshard_after_forward = {}\nparam_dtype {} and reduce_dtype {}\n{}"
      "\nparam_codec {}, reduce_codec {} and frozen_codec {}\nthe layout {}",
      mesh.copies, mesh.shards,
      smaller_group ? fmt::to_string(mesh.shards_after_forward)
                    : fmt::to_string(reshard_after_forward),
      name_or_none(precision.param_dtype), name_or_none(precision.reduce_dtype),
      place == Place::Device ? "no offload" : "CPU offload", name_or_none(precision.param_codec),
      name_or_none(precision.reduce_codec), name_or_none(precision.frozen_codec),
      cuts == Cuts::Flat ? "flat" : "dtensor");
}

Unit::Unit(UnitId id, std::string type, std::vector<Parameter> parameters, const UnitGroups& groups,
           c10::Device device, const UnitOptions& options)
    : id_(id),
      type_(std::move(type)),
      label_("unit " + type_),
      parameters_(std::move(parameters)),
      groups_(groups),
      device_(device),
      forms_(make_forms(std::vector<Outline>(parameters_.begin(), parameters_.end()),
                        options.precision, groups.shards->size(), groups.shards->rank(),
                        options.cuts)),
      precision_(options.precision),
      place_(options.place),
      cuts_(options.cuts) {
  note_rows();
  holdings->by_parameter.resize(size());
}

void Unit::note_rows() {
  for (std::size_t index = 0; index < size(); ++index) {
    std::vector<std::int64_t> numbers;
    numbers.reserve(layout().ranks() + 1);
    for (int rank = 0; rank < layout().ranks(); ++rank) {
      numbers.push_back(layout().rows(index, rank).count);
    }
    numbers.push_back(layout().ranks());
    parameters_[index].cut = stable_hash(numbers);
    parameters_[index].own_rows = rows(index).count;
    parameters_[index].own_sizes = stored().shard_sizes(index);
  }
}

void Unit::lay_out(const std::vector<Outline>& outlines) {
  for (std::size_t index = 0; index < size(); ++index) {
    static_cast<Outline&>(parameters_[index]) = outlines[index];
  }
  forms_ = make_forms(outlines, precision_, groups_.shards->size(), groups_.shards->rank(), cuts_);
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

std::optional<Need> Unit::reduction() const {
  if (!settings.sync) {
    return std::nullopt;
  }
  // A hook does the whole reduction, so it has no second half to leave for later.
  const bool is_partial = !settings.all_reduce && !settings.hook && groups_.copies->size() > 1;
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

at::Tensor Unit::decoded(std::size_t index, const at::Tensor& rows) const {
  const std::shared_ptr<const Outline>& built = parameters_[index].decoded;
  if (!built) {
    return rows;
  }
  const at::Tensor values =
      at::empty(built->with_rows(rows.size(0)), rows.options().dtype(built->dtype));
  decode_rows(*precision_.frozen_codec, rows, values);
  return values;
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

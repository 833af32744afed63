#include "runtime/unit.h"

#include <c10/util/accumulate.h>
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "compat/storage.h"
#include "support/hash.h"
#include "support/host.h"

namespace fsdp::detail {
namespace {

std::vector<Extent> extents_of(const std::vector<Parameter>& parameters) {
  std::vector<Extent> extents(parameters.size());
  std::ranges::transform(parameters, extents.begin(), &Parameter::extent);
  return extents;
}

at::Tensor segment_view(const Buffer& buffer, const Segment& segment, std::int64_t offset,
                        std::int64_t pieces) {
  const auto dtype = static_cast<at::ScalarType>(segment.dtype);
  const auto element = static_cast<std::int64_t>(c10::elementSize(dtype));
  return buffer.view(offset, dtype, {pieces * segment.piece_bytes / element});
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

Extent Parameter::extent() const {
  if (replicated) {
    return {};
  }
  const auto row = at::IntArrayRef(sizes).slice(sizes.empty() ? 0 : 1);
  return {.rows = sizes.empty() ? 1 : sizes[0],
          .row_bytes = c10::multiply_integers(row) * static_cast<int>(c10::elementSize(dtype)),
          .dtype = static_cast<int>(dtype)};
}

Unit::Unit(UnitId id, std::string type, std::vector<Parameter> parameters, const UnitGroups& groups)
    : settings{.divide_factor = static_cast<double>(groups.world->size())},
      id_(id),
      type_(std::move(type)),
      parameters_(std::move(parameters)),
      groups_(groups),
      rank_(groups.shards->rank()),
      layout_(extents_of(parameters_), groups.shards->size()) {
  for (std::size_t index = 0; index < size(); ++index) {
    std::vector<std::int64_t> numbers = parameters_[index].sizes;
    for (int rank = 0; rank < layout_.ranks(); ++rank) {
      numbers.push_back(layout_.rows(index, rank).count);
    }
    numbers.push_back(layout_.ranks());
    parameters_[index].cut = stable_hash(numbers);
    parameters_[index].own_rows = rows(index).count;
  }
}

std::optional<Need> Unit::reduction() const {
  if (!settings.sync) {
    return std::nullopt;
  }
  // A hook does the whole reduction, so it has no second half to put off.
  const bool put_off = !settings.all_reduce && !settings.hook && groups_.copies->size() > 1;
  return put_off ? Need::Scatter : Need::Reduce;
}

std::string Unit::label() const {
  return path_.empty() ? fmt::format("unit {}", type_)
                       : fmt::format("unit '{}' ({})", path_, type_);
}

void Unit::rename(std::vector<std::string> names) {
  for (std::size_t index = 0; index < names.size(); ++index) {
    parameters_[index].name = std::move(names[index]);
  }
}

void Unit::explain_absence() const {
  for_each_handle_storage(parameters_, [&](compat::BorrowedStorage& storage, std::size_t index) {
    storage.set_absence_message(host().reword(fmt::format(
        "libfsdp, rank {}: the memory of parameter '{}' was read directly while {} is sharded. "
        "Call the module through fsdp::call, or unshard() the unit first.",
        groups_.world->rank(), name_of(index), label())));
  });
}

std::vector<std::int64_t> Unit::shard_sizes(std::size_t index) const {
  std::vector<std::int64_t> sizes = parameters_[index].sizes;
  if (!parameters_[index].replicated) {
    sizes.resize(std::max<std::size_t>(sizes.size(), 1));
    sizes[0] = rows(index).count;
  }
  return sizes;
}

at::Tensor Unit::whole_in(const Buffer& full, std::size_t index) const {
  return full.view(layout_.full_offset(index), parameters_[index].dtype, parameters_[index].sizes);
}

at::Tensor Unit::own_rows_in(const Buffer& full, std::size_t index) const {
  const Parameter& parameter = parameters_[index];
  return full.view(layout_.full_offset(index) + (rows(index).first * parameter.extent().row_bytes),
                   parameter.dtype, shard_sizes(index));
}

Tensors Unit::segments_in(const Buffer& full) const {
  Tensors views;
  for (const Segment& segment : layout_.segments()) {
    views.push_back(segment_view(full, segment, segment.full_offset, layout_.ranks()));
  }
  return views;
}

Tensors Unit::own_pieces_in(const Buffer& full) const {
  Tensors views;
  for (const Segment& segment : layout_.segments()) {
    views.push_back(
        segment_view(full, segment, segment.full_offset + (rank_ * segment.piece_bytes), 1));
  }
  return views;
}

at::Tensor Unit::shard_in(const Buffer& flat_shard, std::size_t index) const {
  return flat_shard.view(rows(index).shard_offset, parameters_[index].dtype, shard_sizes(index));
}

Tensors Unit::pieces_in(const Buffer& flat_shard) const {
  Tensors views;
  for (const Segment& segment : layout_.segments()) {
    views.push_back(segment_view(flat_shard, segment, segment.shard_offset, 1));
  }
  return views;
}

void Unit::bind(const Buffer* full) const {
  for_each_handle_storage(parameters_, [&](compat::BorrowedStorage& storage, std::size_t index) {
    storage.point_at(full == nullptr ? nullptr : full->at(layout_.full_offset(index)));
  });
}

}  // namespace fsdp::detail

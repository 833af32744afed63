#include "param/form.h"

#include <algorithm>
#include <utility>

#include "codecs/coding.h"
#include "param/blocks.h"

namespace fsdp::detail {
namespace {

std::int64_t width_of(at::ScalarType dtype) {
  return static_cast<std::int64_t>(c10::elementSize(dtype));
}

}  // namespace

at::ScalarType cast_dtype(at::ScalarType stored, std::optional<at::ScalarType> cast) {
  return c10::isFloatingType(stored) && width_of(stored) > 1 ? cast.value_or(stored) : stored;
}

Form::Form(std::span<const Outline> outlines, Layout layout, std::optional<at::ScalarType> cast,
           int rank)
    : outlines_(outlines.begin(), outlines.end()),
      layout_(std::move(layout)),
      cast_(cast),
      is_cast_(std::ranges::any_of(
          outlines,
          [&](const Outline& each) { return cast_dtype(each.dtype, cast) != each.dtype; })),
      rank_(rank) {}

at::ScalarType Form::dtype(std::size_t index) const {
  return cast_dtype(outlines_[index].dtype, cast_);
}

std::vector<std::int64_t> Form::shard_sizes(std::size_t index) const {
  return box(index).shape_in(sizes(index));
}

Box Form::box(std::size_t index) const {
  return box_of(outlines_[index], rows(index));
}

at::Tensor Form::view(const Buffer& buffer, const Segment& segment, std::int64_t offset,
                      std::int64_t pieces) const {
  const at::ScalarType dtype = cast_dtype(static_cast<at::ScalarType>(segment.dtype), cast_);
  return buffer.view(offset, dtype, {pieces * segment.piece_bytes / width_of(dtype)});
}

at::Tensor Form::whole_in(const Buffer& full, std::size_t index) const {
  return full.view(layout_.full_offset(index), dtype(index), outlines_[index].sizes);
}

at::Tensor Form::own_rows_in(const Buffer& full, std::size_t index) const {
  const Outline& outline = outlines_[index];
  const std::int64_t row_bytes =
      outline.extent().row_bytes / width_of(outline.dtype) * width_of(dtype(index));
  return full.view(layout_.full_offset(index) + (rows(index).first * row_bytes), dtype(index),
                   shard_sizes(index));
}

Tensors Form::segments_in(const Buffer& full) const {
  Tensors views;
  for (const Segment& segment : layout_.segments()) {
    views.push_back(view(full, segment, segment.full_offset, layout_.ranks()));
  }
  return views;
}

Tensors Form::own_pieces_in(const Buffer& full) const {
  Tensors views;
  for (const Segment& segment : layout_.segments()) {
    views.push_back(view(full, segment, segment.full_offset + (rank_ * segment.piece_bytes), 1));
  }
  return views;
}

at::Tensor Form::shard_in(const Buffer& flat_shard, std::size_t index) const {
  return flat_shard.view(rows(index).shard_offset, dtype(index), shard_sizes(index));
}

Tensors Form::pieces_in(const Buffer& flat_shard) const {
  Tensors views;
  for (const Segment& segment : layout_.segments()) {
    views.push_back(view(flat_shard, segment, segment.shard_offset, 1));
  }
  return views;
}

namespace {

// The cuts are made for the narrowest form, so that all three are aligned.
Forms cast_forms(std::span<const Outline> outlines, const MixedPrecisionPolicy& policy, int ranks,
                 int rank, Cuts cuts) {
  const auto reduce_dtype = policy.reduce_dtype ? policy.reduce_dtype : policy.param_dtype;
  const auto narrowest = [&](at::ScalarType stored) {
    return std::min({width_of(stored), width_of(cast_dtype(stored, policy.param_dtype)),
                     width_of(cast_dtype(stored, reduce_dtype))});
  };
  std::vector<Extent> extents;
  for (const Outline& outline : outlines) {
    extents.emplace_back(outline.extent()).row_bytes /=
        width_of(outline.dtype) / narrowest(outline.dtype);
  }
  const bool has_blocks =
      std::ranges::any_of(outlines, [](const Outline& each) { return !each.blocks.empty(); });
  const Layout narrow(extents, ranks, has_blocks ? Cuts::Chunks : cuts);
  const auto form = [&](std::optional<at::ScalarType> cast) {
    const auto factor = [&](int dtype) {
      const auto stored = static_cast<at::ScalarType>(dtype);
      return width_of(cast_dtype(stored, cast)) / narrowest(stored);
    };
    return Form(outlines, narrow.widened(factor), cast, rank);
  };
  return {form(std::nullopt), form(policy.param_dtype), form(reduce_dtype)};
}

}  // namespace

Forms make_forms(std::span<const Outline> outlines, const MixedPrecisionPolicy& policy, int ranks,
                 int rank, Cuts cuts) {
  Forms forms = cast_forms(outlines, policy, ranks, rank, cuts);
  std::vector<Outline> as_built;
  std::vector<PackedForm::Entry> entries;
  for (const Outline& outline : outlines) {
    const Outline& built = as_built.emplace_back(outline.as_built());
    const CodecPtr& codec = outline.decoded ? policy.frozen_codec : policy.param_codec;
    entries.push_back({.width = row_width(built.sizes),
                       .dtype = cast_dtype(built.dtype, policy.param_dtype),
                       .codec = is_encodable(built.sizes, built.dtype) ? codec : nullptr});
  }
  if (std::ranges::any_of(entries, [](const auto& entry) { return !!entry.codec; })) {
    forms.gathered = cast_forms(as_built, policy, ranks, rank, cuts).gathered;
    forms.sent.emplace(forms.stored.layout(), std::move(entries), rank);
  }
  return forms;
}

void copy_pieces(const Tensors& to, const Tensors& from) {
  for (std::size_t i = 0; i < to.size(); ++i) {
    to[i].copy_(from[i], /*non_blocking=*/true);
  }
}

}  // namespace fsdp::detail

#include "collectives/packed_gradients.h"

#include <algorithm>
#include <set>

#include "codecs/coding.h"

namespace fsdp::detail {

std::shared_ptr<const PackedGradients> PackedGradients::of(const Unit& unit,
                                                           std::vector<bool> trains) {
  // A unit that is all frozen is not reduced. Once it is, that may be for any parameter.
  if (std::ranges::count(trains, true) == 0) {
    trains.flip();
  }
  const CodecPtr& codec = unit.precision().reduce_codec;
  std::vector<Outline> outlines;
  std::vector<Extent> extents;
  std::vector<PackedForm::Entry> entries;
  std::set<at::ScalarType> dtypes;
  bool leaves_out = false;
  for (std::size_t i = 0; i < unit.size(); ++i) {
    const at::ScalarType dtype = unit.reduced().dtype(i);
    const bool can_train = c10::isFloatingType(dtype) || c10::isComplexType(dtype);
    const bool is_empty = unit[i].whole_bytes() == 0;
    const bool is_sent = trains[i] && can_train && !is_empty;
    leaves_out |= !is_sent && !is_empty && (can_train || unit[i].decoded);
    outlines.push_back({is_sent || is_empty ? unit[i].sizes : std::vector<std::int64_t>{0}, dtype});
    extents.push_back(outlines.back().extent());
    entries.push_back({.width = is_sent ? row_width(unit[i].sizes) : 0,
                       .dtype = dtype,
                       .codec = is_encodable(unit[i].sizes, dtype) ? codec : nullptr});
    if (is_sent) {
      dtypes.insert(dtype);
    }
  }
  if (dtypes.empty() || unit.has_blocks() || (!codec && (!leaves_out || dtypes.size() > 1))) {
    return nullptr;
  }
  return std::make_shared<PackedGradients>(PackedGradients{
      .input = Form(outlines, Layout(extents, 1), std::nullopt, 0),
      .sent = PackedForm(unit.layout(), std::move(entries), unit.groups().shards->rank()),
      .has_all = !leaves_out,
      .dtype = codec ? std::nullopt : std::optional(*dtypes.begin())});
}

}  // namespace fsdp::detail

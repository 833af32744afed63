#include "engine/agreement/shard_writes.h"

#include <fmt/format.h>

#include "param/rows.h"

namespace fsdp::detail {

void ShardWrites::hand_out(const at::Tensor& rows, bool may_hold_copies) {
  ++epoch_;
  rows.unsafeGetTensorImpl()->set_version_counter(local_version_);
  is_handed_out_ |= may_hold_copies;
}

ShardWrites::LocalWrite ShardWrites::take_local_write() {
  const bool was_handed_out = std::exchange(is_handed_out_, false);
  const std::uint32_t version = local_version_.current_version();
  if (std::exchange(followed_version_, version) != version) {
    return LocalWrite::Seen;
  }
  return was_handed_out ? LocalWrite::Possible : LocalWrite::None;
}

void ShardWrites::note_release(bool for_a_write) {
  rewrites_ += for_a_write ? 1 : 0;
  ++epoch_;
  is_handed_out_ = false;
}

std::string ShardWrites::describe_difference(const UnitRegistry& units, ControlChannel& channel,
                                             bool all_meet) {
  const auto [place, other] = log_.first_difference(channel, all_meet);
  for (const auto& [id, unit] : units.all()) {  // So that a load makes all well again.
    for (std::size_t index = 0; index < unit->size(); ++index) {
      set_history((*unit)[index].shard.lock(), 0);
    }
  }
  const std::shared_ptr<Unit> unit = units.find(place.first);
  return fmt::format(
      "rank 0 and rank {} have not updated {} alike, so its rows are no longer those of one model. "
      "Every rank must take the same steps with the same numbers: a learning rate, a factor on a "
      "gradient or the decision to step can't depend on a rank's own loss or batch. Pass such a "
      "value through fsdp::mean_over_ranks.",
      other, unit ? fmt::format("parameter '{}'", unit->name_of(place.second)) : "a parameter");
}

}  // namespace fsdp::detail

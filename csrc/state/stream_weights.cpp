#include <fsdp/stream_weights.h>

#include <deque>
#include <map>

#include "engine/meeting.h"
#include "state/model_state.h"
#include "support/fail.h"

namespace fsdp {
namespace detail {

struct WholeUnit {  // NOLINT(misc-use-internal-linkage): a member of a class that is not.
  std::shared_ptr<AsyncResult> result = std::make_shared<AsyncResult>();
  Tensors parameters;
};

namespace {

// Each rank casts its piece into its own place in the result, so the all-gather runs in place and
// sends the narrower dtype. The layout is the stored one, counted in elements.
WholeUnit start_gathering(Meeting& meeting, const Unit& unit, std::optional<at::ScalarType> cast,
                          Recycler& buffers) {
  const Layout& layout = unit.layout();
  const Tensors stored = unit.stored().pieces_in(*unit.flat_shard);
  Transport& shards = *unit.groups().shards;
  std::vector<std::int64_t> offsets{0};
  for (const at::Tensor& piece : stored) {
    const auto width =
        static_cast<std::int64_t>(c10::elementSize(cast_dtype(piece.scalar_type(), cast)));
    offsets.push_back(offsets.back() + round_up(piece.numel() * shards.size() * width, kAlignment));
  }
  WholeUnit whole;
  whole.result->output = buffers.take(meeting.memory(), {offsets.back(), Use::Gathered});
  const Buffer& buffer = *whole.result->output;
  Tensors segments;
  Tensors pieces;
  for (std::size_t i = 0; i < stored.size(); ++i) {
    const std::int64_t count = stored[i].numel();
    segments.push_back(buffer.view(offsets[i], cast_dtype(stored[i].scalar_type(), cast),
                                   {count * shards.size()}));
    pieces.push_back(segments.back().narrow(0, shards.rank() * count, count).copy_(stored[i]));
  }
  meeting.start_async(whole.result, [&](Transport& /*world*/) {
    return shards.is_local() ? Pending() : shards.all_gather(segments, pieces);
  });
  for (std::size_t index = 0; index < unit.size(); ++index) {
    const at::ScalarType dtype = cast_dtype(unit[index].dtype, cast);
    std::int64_t offset = 0;
    if (unit[index].whole_bytes() > 0) {
      const std::size_t segment = layout.segment_of(index);
      const std::int64_t before =
          layout.full_offset(index) - layout.segments()[segment].full_offset;
      offset = offsets[segment] +
               (before / stored[segment].element_size() * segments[segment].element_size());
    }
    whole.parameters.push_back(buffer.view(offset, dtype, unit[index].sizes));
  }
  return whole;
}

}  // namespace
}  // namespace detail

class WeightStream::State {
 public:
  State(const torch::nn::Module& module, const StreamOptions& options)
      : model_(detail::sharded_model_state(module, "stream_weights")), dtype_(options.dtype) {
    if (dtype_ && !c10::isFloatingType(*dtype_)) {
      detail::fail_on(model_.engine->rank(),
                      "stream_weights got the dtype {}; expected a floating-point one",
                      c10::toString(*dtype_));
    }
    const detail::Meeting agreed(
        *model_.engine,
        fmt::format("calling stream_weights\nthe dtype {}{}",
                    dtype_ ? c10::toString(*dtype_) : "of each tensor", model_.description));
    std::map<const detail::Unit*, std::size_t> places;
    for (const Key& key : model_.keys) {
      const detail::Unit* const unit = model_.items[key.second].unit;
      if (unit == nullptr || unit->is_sliced() || unit->has_blocks()) {
        singles_.push_back(key);
        continue;
      }
      if (places.try_emplace(unit, units_.size()).second) {
        units_.emplace_back();
      }
      units_[places.at(unit)].push_back(key);
    }
  }

  // The next unit starts at a unit's second weight. At its first, the caller still holds the last
  // weight of the unit before.
  std::optional<Weight> next() {
    if (!coming_ && !units_.empty()) {
      const detail::Unit& unit = *model_.items[units_.front().front().second].unit;
      detail::Meeting meeting(*model_.engine, "streaming the weights of " + unit.label());
      coming_ = detail::start_gathering(meeting, unit, dtype_, buffers_);
    }
    if (ready_.empty() && coming_) {
      model_.engine->async_queue().finish(*coming_->result);
      for (const auto& [name, item] : units_.front()) {
        const detail::Item& each = model_.items[item];
        const at::Tensor whole = each.unit->decoded(each.index, coming_->parameters[each.index]);
        ready_.emplace_back(name, whole.to(detail::cast_dtype(whole.scalar_type(), dtype_)));
      }
      units_.pop_front();
      coming_.reset();
    } else if (ready_.empty() && !singles_.empty()) {
      const detail::Item& item = model_.items[singles_.front().second];
      const at::Tensor own = item.is_cut()
                                 ? item.unit->decoded(item.index, full_tensor(item.tensor))
                                 : item.local.detach();
      ready_.emplace_back(
          singles_.front().first,
          own.to(model_.engine->device(), detail::cast_dtype(own.scalar_type(), dtype_),
                 /*non_blocking=*/false, /*copy=*/true));
      singles_.pop_front();
    }
    if (ready_.empty()) {
      buffers_ = {};
      return std::nullopt;
    }
    Weight weight = std::move(ready_.front());
    ready_.pop_front();
    return weight;
  }

 private:
  using Key = std::pair<std::string, std::size_t>;

  detail::ModelState model_;
  std::optional<at::ScalarType> dtype_;
  std::deque<std::vector<Key>> units_;       // The keys of each unit that is not ready yet.
  std::deque<Key> singles_;                  // Those in no unit, or not cut into rows of one.
  std::optional<detail::WholeUnit> coming_;  // The first of those units.
  std::deque<Weight> ready_;
  detail::Recycler buffers_;
};

WeightStream::WeightStream(ModuleRef module, const StreamOptions& options)
    : state_(std::make_shared<State>(*module, options)) {}

std::optional<WeightStream::Weight> WeightStream::next() {
  return state_->next();
}

}  // namespace fsdp

// The engine and this rank's rows: comparing writes to them, and gathering them for others.

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "runtime/engine.h"
#include "runtime/managed.h"
#include "runtime/shard_ops/rows.h"
#include "support/fail.h"

namespace fsdp::detail {

std::pair<std::uint64_t, std::uint64_t> Engine::digest_writes(bool meets) {
  if (!coordinator_.may_hold_copies()) {  // Whatever is gathered from here on has those writes.
    followed_writes_ = local_writes_.current_version();
  }
  return write_log_.digests(meets);
}

std::optional<std::string> Engine::settle_writes(bool differ, bool all_meet) {
  if (!differ) {
    write_log_.clear(all_meet);
    return std::nullopt;
  }
  ControlChannel channel = coordinator_.control();
  const auto [place, other] = write_log_.first_difference(channel, all_meet);
  for (const auto& [id, unit] : units_) {  // So that a load makes all well again.
    for (std::size_t index = 0; index < unit->size(); ++index) {
      set_history((*unit)[index].shard.lock(), 0);
    }
  }
  const auto unit = units_.find(place.first);
  return fmt::format(
      "rank 0 and rank {} have not updated {} alike, so its rows are no longer those of one model. "
      "Every rank must take the same steps with the same numbers: a learning rate, a factor on a "
      "gradient or the decision to step can't depend on a rank's own loss or batch. Pass such a "
      "value through fsdp::mean_over_ranks.{}",
      other,
      unit == units_.end() ? "a parameter"
                           : fmt::format("parameter '{}'", unit->second->name_of(place.second)),
      joining_.is_open() ? " A rank at the end of fsdp::join has not made the same writes, or with "
                           "another learning rate."
                         : "");
}

void Engine::hand_out(const at::Tensor& rows) {
  const Entry entry(*this);
  ++epoch_;
  rows.unsafeGetTensorImpl()->set_version_counter(local_writes_);
  may_write_locally_ |= coordinator_.may_hold_copies();
  communicate([&] { memory_.ledger().order.finish_uploads(); });
}

// A kernel that writes through the raw pointer leaves no trace. But every rank must run it, while
// one may read alone.
// NOLINTNEXTLINE(misc-no-recursion): it clears both signs first.
void Engine::follow_local_writes() {
  const bool has_written = local_writes_.current_version() != followed_writes_;
  if (!(has_written || may_write_locally_) || !coordinator_.may_hold_copies() || !lent_.empty()) {
    return;
  }
  may_write_locally_ = false;
  followed_writes_ = local_writes_.current_version();
  if (has_written) {
    meet(kWritingShards);
  } else if (!propose(kWritingShards)) {
    return;
  }
  release_copies(Occasion::Write);
  resume_calls();
}

void Engine::stop_watching(const Unit& unit) {
  const std::scoped_lock lock(mutex_);
  gatherer_.stop_watching(unit);
}

void Engine::check_raw_writes(bool waits, bool open) {
  if (const auto unit = communicate([&] { return gatherer_.take_lost_write(waits, open); })) {
    fail_on(rank(),
            "the gathered copy of {} was changed through a raw pointer, and that write can't reach "
            "the shards. Write with an operator such as copy_, or inside an fsdp::FullParameters "
            "scope.",
            *unit);
  }
}

bool Engine::propose(const std::string& purpose, const Message& request) {
  const bool is_unanimous = !attend(purpose, request, /*proposes=*/true).declined;
  meetings_ += is_unanimous ? 1 : 0;
  return is_unanimous;
}

// A sum of bytes, of which all but one are zero. An all-gather would need room for the largest
// piece on every rank.
at::Tensor Engine::gather_rows(const RowRequest& request, const Unit& unit,
                               const at::Tensor& rows) {
  const std::int64_t size = (request.span.end - request.span.first) * request.row_bytes;
  at::Tensor bytes = at::zeros({size}, at::TensorOptions(device()).dtype(at::kByte));
  const auto [own, all] = common_rows(unit, request.index, rows, request.span, bytes);
  all.copy_(own);
  communicate([&] { unit.groups().shards->all_reduce({bytes}, c10d::ReduceOp::SUM).wait(); });
  return bytes;
}

void Engine::serve(const Message& request, bool is_own) {
  const RowRequest wanted{static_cast<UnitId>(request[0]),
                          static_cast<std::size_t>(request[1]),
                          static_cast<std::uint64_t>(request[2]),
                          {request[3], request[4]},
                          request[5]};
  const auto unit = units_.find(wanted.unit);
  const at::Tensor rows =
      unit == units_.end() ? at::Tensor() : find_rows(*unit->second, wanted.index, wanted.identity);
  ControlChannel channel = coordinator_.control();
  if (std::ranges::count(channel.exchange({rows.defined() ? 1 : 0}), Message{0}) == 0) {
    perform_hooked([&] { reducer_.land(); });
    const at::Tensor bytes = gather_rows(wanted, *unit->second, rows);
    served_ = is_own ? bytes : served_;
  }
}

}  // namespace fsdp::detail

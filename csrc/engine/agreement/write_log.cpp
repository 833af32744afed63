#include "engine/agreement/write_log.h"

#include <map>

#include "support/hash.h"

namespace fsdp::detail {

void WriteLog::note(ParameterId parameter, std::uint64_t digest) {
  const std::scoped_lock lock(mutex_);
  merge_if_long();
  Entries& writes = current().writes;
  if (writes.empty() || writes.back().first != parameter) {
    writes.emplace_back(parameter, 0);
  }
  writes.back().second += digest | 1U;
}

void WriteLog::note_factors(ParameterId parameter, const History::Factors& factors) {
  for (const auto& factor : factors) {
    const std::scoped_lock lock(mutex_);
    current().factors.emplace_back(parameter, factor);
  }
}

// Sums, since the order of writes to different parameters doesn't matter.
std::pair<std::uint64_t, std::uint64_t> WriteLog::digests(bool meets) {
  const std::scoped_lock lock(mutex_);
  if (meets) {
    for (const auto& [place, factor] : std::exchange(notes_.factors, {})) {
      factors_.emplace_back(place, factor->get());
    }
  }
  const auto sum = [](const Entries& entries) {
    std::uint64_t total = 0;
    for (const auto& [place, digest] : entries) {
      total += hash_together(place.first, place.second) * digest;
    }
    return total;
  };
  return {sum(notes_.writes), sum(factors_)};
}

std::pair<ParameterId, int> WriteLog::first_difference(ControlChannel& channel, bool all_meet) {
  const std::scoped_lock lock(mutex_);
  Message own;
  for (const Entries& entries : {notes_.writes, all_meet ? factors_ : Entries()}) {
    for (const auto& [place, digest] : entries) {
      own.insert(own.end(), {place.first, static_cast<std::int64_t>(place.second),
                             static_cast<std::int64_t>(digest)});
    }
  }
  const std::vector<Message> all = channel.exchange(own);
  std::map<ParameterId, std::vector<std::uint64_t>> sums;
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    for (std::size_t i = 0; i < all[rank].size(); i += 3) {
      const ParameterId place(all[rank][i], all[rank][i + 1]);
      sums.try_emplace(place, all.size()).first->second[rank] += all[rank][i + 2];
    }
  }
  for (const auto& [place, by_rank] : sums) {
    for (int rank = 1; rank < std::ssize(by_rank); ++rank) {
      if (by_rank[rank] != by_rank[0]) {
        return {place, rank};
      }
    }
  }
  throw std::logic_error("libfsdp: equal writes have different digests");
}

void WriteLog::keep_for_later(bool may_ask_device) {
  const std::scoped_lock lock(mutex_);
  auto factor = notes_.factors.begin();
  for (; may_ask_device && factor != notes_.factors.end() && factor->second->is_ready(); ++factor) {
    factors_.emplace_back(factor->first, factor->second->get());
  }
  notes_.factors.erase(notes_.factors.begin(), factor);
  merge_if_long();
}

// Sums lose nothing that the ranks compare.
void WriteLog::merge_if_long() {
  constexpr std::size_t kShort = 65'536;
  if (notes_.writes.size() + factors_.size() < std::max(merge_at_, kShort)) {
    return;
  }
  for (Entries* const entries : {&notes_.writes, &factors_}) {
    std::map<ParameterId, std::uint64_t> sums;
    for (const auto& [place, digest] : *entries) {
      sums[place] += digest;
    }
    entries->assign(sums.begin(), sums.end());
  }
  merge_at_ = 8 * (notes_.writes.size() + factors_.size());
}

void WriteLog::postpone() {
  const std::scoped_lock lock(mutex_);
  if (!postponed_) {
    postponed_.emplace();
  }
}

void WriteLog::resume() {
  const std::scoped_lock lock(mutex_);
  const Notes late = std::exchange(postponed_, std::nullopt).value_or(Notes());
  notes_.writes.insert(notes_.writes.end(), late.writes.begin(), late.writes.end());
  notes_.factors.insert(notes_.factors.end(), late.factors.begin(), late.factors.end());
}

void WriteLog::clear(bool all_meet) {
  const std::scoped_lock lock(mutex_);
  notes_.writes.clear();
  if (all_meet) {
    factors_.clear();
    notes_.factors.clear();
  }
}

}  // namespace fsdp::detail

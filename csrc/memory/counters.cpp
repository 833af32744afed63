#include "memory/counters.h"

#include <algorithm>

namespace fsdp::detail {

void Gauge::add(std::int64_t amount) {
  const std::int64_t now = now_ += amount;
  if (amount > 0) {
    peak_ = std::max(peak_, now);
  }
}

MemoryReport MemoryCounters::report() const {
  const auto read = [&](std::int64_t (Gauge::*figure)() const) {
    const auto of = [&](Use use) { return (by_use.at(static_cast<std::size_t>(use)).*figure)(); };
    return MemoryUse{.shards = of(Use::Shards),
                     .gradients = of(Use::Gradients),
                     .gathered = of(Use::Gathered),
                     .pool = of(Use::Pool),
                     .total = (live.*figure)(),
                     .offloaded = (host.*figure)()};
  };
  return {.current = read(&Gauge::now), .peak = read(&Gauge::peak)};
}

void MemoryCounters::reset_peaks() {
  std::ranges::for_each(by_use, &Gauge::reset_peak);
  host.reset_peak();
  live.reset_peak();
  resident.reset_peak();
}

CountedBytes::CountedBytes(MemoryCounters& counters, const Request& request)
    : counters_(&counters), request_(request) {
  count(request_.bytes);
}

CountedBytes::~CountedBytes() {
  count(-request_.bytes);
}

void CountedBytes::move_to(Use use) {
  counters_->of(request_.use).add(-request_.bytes);
  request_.use = use;
  counters_->of(use).add(request_.bytes);
}

void CountedBytes::count(std::int64_t bytes) {
  counters_->of(request_.use).add(bytes);
  counters_->host.add(request_.place == Place::Device ? 0 : bytes);
  counters_->live.add(bytes);
}

}  // namespace fsdp::detail

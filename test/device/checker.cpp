#include "device/checker.h"

#include <c10/util/hash.h>
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <iostream>
#include <utility>

#include "device/allocator.h"

namespace fsdp::sim {
namespace {

std::uint64_t& entry(Clock& clock, std::size_t timeline) {
  clock.resize(std::max(clock.size(), timeline + 1));
  return clock[timeline];
}

void merge(Clock& into, const Clock& other) {
  into.resize(std::max(into.size(), other.size()));
  for (std::size_t i = 0; i < other.size(); ++i) {
    into[i] = std::max(into[i], other[i]);
  }
}

}  // namespace

Span span_of(const at::Tensor& tensor, bool written) {
  if (!tensor.has_storage() || tensor.numel() == 0) {
    return {};
  }
  std::int64_t last = 0;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  const auto* const first = static_cast<const char*>(tensor.const_data_ptr());
  return {first, first + ((last + 1) * tensor.element_size()), written};
}

Checker& Checker::instance() {
  static auto* const checker = new Checker;  // Tensors outlive statics.
  return *checker;
}

std::size_t Checker::timeline_of(c10::Stream stream) {
  const auto [known, is_new] = streams_.emplace(stream, timelines_.size());
  if (is_new) {
    timelines_.push_back({.name = c10::str(stream)});
  }
  // Whatever the stream is given next comes after all that the host has done.
  merge(timelines_[known->second].clock, timelines_[kHost].clock);
  return known->second;
}

Checker::Allocation* Checker::find(const void* data) {
  const auto* const address = static_cast<const char*>(data);
  const auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) {
    return nullptr;
  }
  auto& [begin, allocation] = *std::prev(after);
  return address < begin + allocation.bytes ? &allocation : nullptr;
}

void Checker::log_work(std::size_t timeline, const std::string& name, std::span<const Span> spans) {
  const std::uint64_t time = ++entry(timelines_[timeline].clock, timeline);
  for (const Span& span : spans) {
    work_digest_ = c10::get_hash(work_digest_, name, std::bit_cast<std::uintptr_t>(span.begin));
    if (Allocation* const allocation = find(span.begin)) {
      log(*allocation, {span, timeline, time, name});
    } else if (is_on_device(span.begin)) {
      add_fault(name + " uses memory that has been freed");
    }
  }
}

void Checker::log(Allocation& allocation, const Access& access) {
  Clock& clock = timelines_[access.timeline].clock;
  const auto is_earlier = [&](const Access& other) {
    return other.time <= entry(clock, other.timeline);
  };
  const auto describe = [&](const Access& each) {
    return fmt::format("{} {} on {}", each.name, each.span.written ? "writes" : "reads",
                       timelines_[each.timeline].name);
  };
  const Span& span = access.span;
  for (const Access& other : allocation.accesses) {
    if (other.span.begin < span.end && span.begin < other.span.end &&
        (other.span.written || span.written) && !is_earlier(other)) {
      add_fault(fmt::format("unordered: {}, and {}", describe(other), describe(access)));
    }
  }
  // Whatever is ordered after this access is also after those that it covers.
  std::erase_if(allocation.accesses, [&](const Access& other) {
    return span.begin <= other.span.begin && other.span.end <= span.end &&
           (span.written || !other.span.written) && is_earlier(other);
  });
  allocation.accesses.push_back(access);
}

void Checker::launch(c10::Stream stream, const std::string& name, std::span<const Span> spans) {
  std::unique_lock lock(mutex_);
  const std::size_t timeline = timeline_of(stream);
  log_work(timeline, name, spans);
  ++timelines_[timeline].kernels;
  ++counters_.kernels;
  for (const Span& span : spans) {
    counters_.kernel_bytes += span.end - span.begin;
  }
  progress_.wait(lock, [&] { return is_finished(timelines_[timeline].clock); });
}

Clock Checker::launch_collective(c10::Stream stream, const std::string& name,
                                 std::span<const Span> spans) {
  const std::scoped_lock lock(mutex_);
  const std::size_t timeline = timeline_of(stream);
  timelines_[timeline].finished = timelines_[timeline].finished.value_or(0);
  log_work(timeline, name, spans);
  return timelines_[timeline].clock;
}

void Checker::await_start(c10::Stream stream, Clock end) {
  std::unique_lock lock(mutex_);
  --entry(end, streams_.at(stream));
  progress_.wait(lock, [&] { return is_finished(end); });
}

void Checker::finish(c10::Stream stream) {
  const std::scoped_lock lock(mutex_);
  std::optional<std::uint64_t>& finished = timelines_[streams_.at(stream)].finished;
  finished = finished.value_or(0) + 1;
  progress_.notify_all();
}

void Checker::run_on_host(const std::string& name, std::span<const Span> spans) {
  const std::scoped_lock lock(mutex_);
  log_work(kHost, name, spans);
}

Clock Checker::record(c10::Stream stream) {
  const std::scoped_lock lock(mutex_);
  const std::size_t timeline = timeline_of(stream);
  return timelines_[timeline].clock;
}

Clock Checker::record_all() {
  const std::scoped_lock lock(mutex_);
  Clock all;
  for (const Timeline& timeline : timelines_) {
    merge(all, timeline.clock);
  }
  return all;
}

void Checker::wait(c10::Stream waiter, const Clock& event) {
  const std::scoped_lock lock(mutex_);
  const std::size_t timeline = timeline_of(waiter);
  merge(timelines_[timeline].clock, event);
}

void Checker::wait_on_host(const Clock& event, const std::string& name) {
  await(event);
  const std::scoped_lock lock(mutex_);
  if (host_waits_forbidden_) {
    add_fault("the host waits for the device in " + name);
  }
  merge(timelines_[kHost].clock, event);
}

bool Checker::is_finished(const Clock& event) const {
  for (std::size_t i = 0; i < event.size(); ++i) {
    if (timelines_[i].finished.value_or(event[i]) < event[i]) {
      return false;
    }
  }
  return true;
}

void Checker::await(const Clock& event) {
  std::unique_lock lock(mutex_);
  progress_.wait(lock, [&] { return is_finished(event); });
}

bool Checker::has_happened(const Clock& event) {
  const std::scoped_lock lock(mutex_);
  if (!is_finished(event)) {
    return false;
  }
  merge(timelines_[kHost].clock, event);
  return true;
}

void Checker::note_allocated(const void* data, std::size_t bytes,
                             std::optional<c10::Stream> stream) {
  const std::scoped_lock lock(mutex_);
  const auto* const begin = static_cast<const char*>(data);
  const std::size_t timeline = stream ? timeline_of(*stream) : kHost;
  Allocation& allocation = allocations_[begin] = {.bytes = bytes, .timeline = timeline};
  // The stream may not be done with what the memory held before.
  const std::uint64_t now = entry(timelines_[timeline].clock, timeline);
  log(allocation, {{begin, begin + bytes, true}, timeline, now, "an earlier owner"});
}

void Checker::record_stream(const void* data, c10::Stream stream) {
  const std::scoped_lock lock(mutex_);
  if (Allocation* const allocation = find(data)) {
    allocation->recorded.push_back(timeline_of(stream));
  }
}

Clock Checker::note_freed(const void* data) {
  const std::scoped_lock lock(mutex_);
  const auto* const begin = static_cast<const char*>(data);
  Allocation allocation = std::move(allocations_.extract(begin).mapped());
  Clock last_uses;
  for (const Access& access : allocation.accesses) {
    std::uint64_t& time = entry(last_uses, access.timeline);
    time = std::max(time, access.time);
  }
  // The allocator of pinned memory records the stream of every copy.
  if (allocation.timeline != kHost) {
    std::erase_if(allocation.accesses, [&](const Access& access) {
      return std::ranges::count(allocation.recorded, access.timeline) > 0;
    });
    merge(timelines_[allocation.timeline].clock, timelines_[kHost].clock);
    log(allocation, {{begin, begin + allocation.bytes, true}, allocation.timeline, 0, "a free"});
  }
  return last_uses;
}

bool Checker::is_pinned(const void* data) {
  const std::scoped_lock lock(mutex_);
  const Allocation* const allocation = find(data);
  return allocation != nullptr && allocation->timeline == kHost;
}

void Checker::fault(const std::string& text) {
  const std::scoped_lock lock(mutex_);
  add_fault(text);
}

void Checker::add_fault(const std::string& text) {
  if (faults_.empty()) {  // At once, in case the race goes on to crash the process.
    std::cerr << "checker: " + text + "\n";
  }
  faults_.push_back(text);
}

std::vector<std::string> Checker::take_faults() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(faults_, {});
}

void Checker::forbid_host_waits(bool forbid) {
  const std::scoped_lock lock(mutex_);
  host_waits_forbidden_ = forbid;
}

std::int64_t Checker::kernels_on(c10::Stream stream) {
  const std::scoped_lock lock(mutex_);
  const std::size_t timeline = timeline_of(stream);
  return timelines_[timeline].kernels;
}

void Checker::count_exposed_collective() {
  const std::scoped_lock lock(mutex_);
  ++counters_.exposed_collectives;
}

void Checker::count_registered(std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  counters_.registered_bytes += bytes;
}

std::uint64_t Checker::take_work_digest() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(work_digest_, 0);
}

Counters Checker::counters() {
  const std::scoped_lock lock(mutex_);
  return counters_;
}

}  // namespace fsdp::sim

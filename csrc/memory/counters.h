#pragma once

// Counts bytes by what they are for and where they lie.

#include <fsdp/stats.h>

#include <array>
#include <atomic>
#include <cstdint>

namespace fsdp::detail {

/// A figure and its peak. It may fall on any thread, but rises only under the engine's lock.
class Gauge {
 public:
  void add(std::int64_t amount);
  void reset_peak() { peak_ = now(); }
  [[nodiscard]] std::int64_t now() const { return now_; }
  [[nodiscard]] std::int64_t peak() const { return peak_; }

 private:
  std::atomic<std::int64_t> now_ = 0;
  std::int64_t peak_ = 0;
};

enum class Use : std::uint8_t { Shards, Gradients, Gathered, Pool };

/// The last two are for offloaded units, also where the device is the CPU.
enum class Place : std::uint8_t { Device, Host, Pinned };

struct Request {
  std::int64_t bytes = 0;
  Use use = Use::Pool;
  Place place = Place::Device;
};

struct MemoryCounters {
  std::array<Gauge, 4> by_use;
  Gauge host;
  Gauge live;
  Gauge resident;  ///< Gathered units, whether or not they take memory of their own.
  std::int64_t allocations = 0;

  Gauge& of(Use use) { return by_use.at(static_cast<std::size_t>(use)); }
  [[nodiscard]] MemoryReport report() const;
  void reset_peaks();
};

/// Counts the bytes while it lives.
class CountedBytes {
 public:
  CountedBytes(MemoryCounters& counters, const Request& request);
  ~CountedBytes();
  CountedBytes(const CountedBytes&) = delete;
  CountedBytes& operator=(const CountedBytes&) = delete;

  [[nodiscard]] const Request& request() const { return request_; }
  void move_to(Use use);

 private:
  void count(std::int64_t bytes);

  MemoryCounters* counters_;
  Request request_;
};

}  // namespace fsdp::detail

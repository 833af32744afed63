#pragma once

// Finds what would be a race on a GPU.
//
// Each stream has a vector clock, and so has the host. Every kernel, collective and free is logged
// against the bytes that it touches. Two accesses to the same bytes, one of them a write, are a
// fault unless waits order them.
//
// A kernel really runs at once, on the calling thread, but only after the collectives that its
// stream has waited for. Those run on their backend's thread.

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "device/device.h"

namespace fsdp::sim {

/// For the host and then for each stream, how much of its work is known to have come before.
using Clock = std::vector<std::uint64_t>;

struct Span {
  const char* begin = nullptr;
  const char* end = nullptr;
  bool written = false;
};

/// From the tensor's first element to its last.
Span span_of(const at::Tensor& tensor, bool written);

/// Any thread may call it.
class Checker {
 public:
  static Checker& instance();

  /// Logs a kernel, and returns when it may run.
  void launch(c10::Stream stream, const std::string& name, std::span<const Span> spans);

  /// Logs a collective on a backend's stream, and returns the event at its end. The backend's
  /// thread then runs it between `await_start` and `finish`.
  Clock launch_collective(c10::Stream stream, const std::string& name, std::span<const Span> spans);
  void await_start(c10::Stream stream, Clock end);
  void finish(c10::Stream stream);

  /// Logs what the host does to pinned memory.
  void run_on_host(const std::string& name, std::span<const Span> spans);

  Clock record(c10::Stream stream);
  Clock record_all();
  void wait(c10::Stream waiter, const Clock& event);
  void wait_on_host(const Clock& event, const std::string& name);

  /// Blocks until the collectives before the event have really run. It orders nothing.
  void await(const Clock& event);
  [[nodiscard]] bool has_happened(const Clock& event);

  /// Without a stream, the memory is pinned.
  void note_allocated(const void* data, std::size_t bytes, std::optional<c10::Stream> stream);

  /// The allocator will not reuse the memory around `data` before that stream is done with it.
  void record_stream(const void* data, c10::Stream stream);

  /// It counts as a write on the allocating stream, which may get the memory again at once. Returns
  /// the event to await before that.
  Clock note_freed(const void* data);

  [[nodiscard]] bool is_pinned(const void* data);

  void fault(const std::string& text);
  std::vector<std::string> take_faults();
  void forbid_host_waits(bool forbid);

  [[nodiscard]] std::int64_t kernels_on(c10::Stream stream);
  void count_exposed_collective();
  void count_registered(std::int64_t bytes);
  [[nodiscard]] Counters counters();
  std::uint64_t take_work_digest();

 private:
  static constexpr std::size_t kHost = 0;

  struct Timeline {
    std::string name;
    Clock clock{};
    std::int64_t kernels = 0;
    std::optional<std::uint64_t> finished{};  // For a backend's stream.
  };

  struct Access {
    Span span;
    std::size_t timeline = kHost;
    std::uint64_t time = 0;
    std::string name;
  };

  struct Allocation {
    std::size_t bytes = 0;
    std::size_t timeline = kHost;
    std::vector<std::size_t> recorded{};
    std::vector<Access> accesses{};
  };

  // These need the lock.
  std::size_t timeline_of(c10::Stream stream);
  Allocation* find(const void* data);
  void log_work(std::size_t timeline, const std::string& name, std::span<const Span> spans);
  void log(Allocation& allocation, const Access& access);
  [[nodiscard]] bool is_finished(const Clock& event) const;
  void add_fault(const std::string& text);

  std::mutex mutex_;
  std::condition_variable progress_;
  std::vector<Timeline> timelines_{{.name = "the host"}};
  std::unordered_map<c10::Stream, std::size_t> streams_;
  std::map<const char*, Allocation> allocations_;
  std::vector<std::string> faults_;
  bool host_waits_forbidden_ = false;
  Counters counters_;
  std::uint64_t work_digest_ = 0;
};

}  // namespace fsdp::sim

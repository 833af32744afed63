#pragma once

// Treats the CPU as a device with streams, and finds what would be a race on one.
//
// Work really runs at once, on the calling thread. Each stream has a vector clock, and each
// operator, collective and free is logged against the bytes that it touches. Two accesses to the
// same bytes, one of them a write, are a fault unless waits order them. Offloaded memory is the
// host's, which works on it at once. Only a copy stream reaches it later, and no collective may.

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "comm/streams.h"

namespace fsdp::test {

class Checker final : public detail::Streams {
 public:
  static constexpr std::size_t kStreams = 19;
  /// The last three are the two copy streams, and the host's own work on offloaded memory.
  static constexpr int kFirstCopyStream = kStreams - 3;
  static constexpr int kHost = kStreams - 1;
  /// Programs use the streams below this one, and each backend takes one of the rest.
  static constexpr int kFirstBackendStream = 4;

  using Clock = std::array<std::uint64_t, kStreams>;
  using Tensors = std::vector<at::Tensor>;

  /// While one lives, the thread works on the stream, and its operators are logged.
  class On {
   public:
    explicit On(int stream);
    ~On();
    On(const On&) = delete;
    On& operator=(const On&) = delete;

   private:
    int before_;
    c10::impl::ForceDispatchKeyGuard restore_keys_;
  };

  /// While one lives, the thread's operators are not logged.
  class Unlogged {
   public:
    Unlogged();

   private:
    c10::impl::ExcludeDispatchKeyGuard guard_;
  };

  static const std::shared_ptr<Checker>& instance();

  c10::Stream current() override;
  void wait(c10::Stream waiter, c10::Stream other) override;
  void wait(int waiter, int other);
  c10::Stream copy_stream(detail::Direction direction) override;
  std::shared_ptr<detail::Mark> run_on(c10::Stream stream,
                                       const std::function<void()>& work) override;
  at::Tensor host_bytes(std::int64_t count, bool pinned) override;
  [[nodiscard]] static int current_stream();

  /// Logs one piece of work. Returns the event at its end.
  Clock launch(int stream, const std::string& name, const Tensors& reads, const Tensors& writes,
               bool collective);
  void wait_for(const Clock& event);
  void wait_on_host(const Clock& event);

  void allocated(const void* data, std::size_t bytes);
  /// Counts as a write on the allocating stream, which the caching allocator would give it to.
  void freed(const void* data);

  /// While set, anything that makes the host wait for the device is a fault.
  void forbid_host_waits(bool forbid);
  void host_waits(const std::string& name);

  /// Runs once, when the next operator on a handle, shard or gradient has left the engine's lock
  /// but is not yet on its stream.
  std::function<void()> before_next_operator;

  std::vector<std::string> take_faults();

 private:
  struct Access {
    const char* begin = nullptr;
    const char* end = nullptr;
    bool write = false;
    int stream = 0;
    std::uint64_t time = 0;
    std::string name;
  };

  struct Allocation {
    std::size_t bytes = 0;
    int stream = 0;
    bool engines = false;  // A collective, or a handle, shard or gradient, has touched it.
    std::vector<Access> accesses;
    bool on_host = false;
  };

  void log(Allocation& allocation, const Access& access);
  void fault(const std::string& text);

  std::mutex mutex_;
  std::array<Clock, kStreams> clocks_{};
  std::map<const char*, Allocation> allocations_;
  std::vector<std::string> faults_;
  bool host_waits_forbidden_ = false;
};

}  // namespace fsdp::test

#pragma once

// Knows where the other ranks are, so that a failure can name its cause.
//
// A thread in each rank sends its neighbours a *report* five times a second. It uses links of its
// own, since the groups that it must explain are the ones that are stuck. When a rank is gone, or a
// wait outlasts the timeout, the watch *trips*: it breaks this rank's waits, which then throw.

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "comm/health/gossip.h"
#include "comm/health/links.h"
#include "comm/health/process_events.h"
#include "comm/health/shared_report.h"

namespace fsdp::detail {

/// Any thread may call it.
class Watch final : private ProcessListener {
 public:
  using Duration = std::chrono::milliseconds;

  /// Returns every rank's text, by rank.
  using Exchange = std::function<std::vector<std::string>(const std::string& own)>;

  /// Every rank makes one at the same time. `remote` is any other host of the job, or empty.
  Watch(int rank, int size, Duration timeout, const std::string& remote, const Exchange& exchange);
  ~Watch() override;
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  /// The watch's thread calls it if it trips.
  void on_trip(std::function<void()> break_waits);

  void note(std::int64_t step, std::string_view doing);

  /// A scope in which this rank may be waiting for others. The timeout starts again at each `note`.
  class Wait {
   public:
    explicit Wait(Watch* watch);
    ~Wait();
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;

   private:
    Watch* watch_;
  };

  /// This rank has finished, so it is no bad news if it tires of waiting for the others.
  void note_finished();

  /// All ranks are done with one another, so this one's exit is no news, whatever its status.
  void dismiss();

  /// Prints why it has tripped, unless the program or the user knows already.
  void tell_the_user();

  /// Tells the others that this rank has stopped, and returns why. If it was for want of them, that
  /// may take a second.
  std::string explain(const std::string& reason, bool for_want_of_peers);

 private:
  void meet_peers(int size, const std::string& remote, const Exchange& exchange);
  void run();
  void stop(Fate fate, const std::string& reason);
  void note_exit(int status) override;
  void before_fork() override;
  void after_fork(bool in_child) override;
  void count_wait(int change);

  void listen(const std::vector<int>& sockets);
  void tick(Duration elapsed);
  void send_reports(bool vital);

  // These need the lock.
  void set_fate(Fate fate, const std::string& reason);
  [[nodiscard]] bool must_trip() const;
  void print_diagnosis();

  int rank_;
  Duration timeout_;
  SharedReport shared_report_;
  std::vector<std::function<void()>> break_waits_;

  // A step takes only the second lock, and so never waits for a socket. Whoever needs both takes
  // them in this order.
  std::mutex links_mutex_;
  std::unique_ptr<Links> links_;  // Null for a lone rank.

  std::mutex mutex_;
  std::condition_variable news_;
  std::thread thread_;
  bool stopping_ = false;
  bool finished_ = false;
  int waits_ = 0;
  bool moved_ = true;  // Since the last tick.

  // Times leave out those in which this process itself stood still, as under Ctrl-Z.
  Gossip gossip_;
  Duration moved_at_{};
  std::optional<Duration> tripped_at_;
  std::optional<std::string> diagnosis_;  // From when it tripped.
  bool told_ = false;                     // Whether the program or the user has heard of a failure.
};

}  // namespace fsdp::detail

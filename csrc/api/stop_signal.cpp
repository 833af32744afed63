#include <fsdp/stop_signal.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <set>

#include "engine/meeting.h"
#include "support/fail.h"

namespace fsdp {
namespace {

// NOLINTBEGIN(*-avoid-non-const-global-variables): a handler can reach nothing else.
std::array<std::atomic<int>, NSIG> signals_received;
std::atomic<pid_t> counting_process;
// NOLINTEND(*-avoid-non-const-global-variables)

void count_signal(int signal) {
  ++signals_received[signal];
  if (::getpid() != counting_process) {  // A forked worker has inherited the handler.
    static_cast<void>(std::signal(signal, SIG_DFL));
    static_cast<void>(std::raise(signal));
  }
}

}  // namespace

class StopSignal::Handler {
 public:
  explicit Handler(int signal) : signal_(signal) {
    struct sigaction action{};
    action.sa_handler = count_signal;
    action.sa_flags = SA_RESTART;
    counting_process = ::getpid();
    count_before_ = signal > 0 && signal < NSIG ? signals_received.at(signal).load() : 0;
    if (::sigaction(signal, &action, &before_) != 0) {
      detail::fail("StopSignal can't catch signal {}", signal);
    }
  }
  ~Handler() { ::sigaction(signal_, &before_, nullptr); }
  Handler(const Handler&) = delete;
  Handler& operator=(const Handler&) = delete;

  [[nodiscard]] bool has_fired() const { return signals_received.at(signal_) != count_before_; }

 private:
  int signal_;
  int count_before_;
  struct sigaction before_{};
};

StopSignal::StopSignal(const std::vector<int>& signals, World world) : world_(std::move(world)) {
  for (const int signal : std::set(signals.begin(), signals.end())) {
    handlers_.push_back(std::make_unique<Handler>(signal));
  }
}

StopSignal::~StopSignal() = default;

bool StopSignal::requested() const {
  const bool here = std::ranges::any_of(handlers_, &Handler::has_fired);
  const detail::Meeting meeting(*world_.engine(), "asking for a stop signal", {here ? 1 : 0});
  const bool anywhere = std::ranges::count(meeting.payloads().all(), detail::Message{1}) > 0;
  world_.engine()->is_stopping = anywhere;
  return anywhere;
}

}  // namespace fsdp

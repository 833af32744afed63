// Gloo can't poll a send or a receive, and a wait that times out closes the connection. But `abort`
// only ends the present wait, which can then be taken up again. So a thread wakes the long ones.

#include "python/waits.h"

#include <csignal>
#include <map>
#include <mutex>
#include <thread>

#include "python/bindings.h"
#include "support/fail.h"

namespace fsdp::python {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kTick(200);

class Alarm {
 public:
  explicit Alarm(c10d::Work& work) : work_(&work) {
    const std::scoped_lock lock(ticker().mutex);
    ticker().waiting[work_] = Clock::now();
  }

  ~Alarm() {
    const std::scoped_lock lock(ticker().mutex);
    ticker().waiting.erase(work_);
  }
  Alarm(const Alarm&) = delete;
  Alarm& operator=(const Alarm&) = delete;

 private:
  struct Ticker {
    Ticker() { std::thread(&Ticker::run, this).detach(); }

    [[noreturn]] void run() {
      for (;; std::this_thread::sleep_for(kTick)) {
        const std::scoped_lock lock(mutex);
        for (const auto& [work, since] : waiting) {
          if (Clock::now() - since >= kTick) {
            work->abort();
          }
        }
      }
    }

    std::mutex mutex;
    std::map<c10d::Work*, Clock::time_point> waiting;
  };

  static Ticker& ticker() {
    static auto* const instance = new Ticker;  // Its thread runs until the process ends.
    return *instance;
  }

  c10d::Work* work_;
};

// A handler of the program's own may use the model, so it must not run in the middle of the engine.
// The signal stays pending either way, and Python handles it once the engine has returned.
bool has_keyboard_interrupt() {
  if (Py_IsInitialized() == 0) {
    return false;
  }
  const py::gil_scoped_acquire locked;
  if (PyOS_InterruptOccurred() == 0) {
    return false;
  }
  const py::module_ signals = py::module_::import("_signal");
  const bool by_default = signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler"));
  PyErr_SetInterrupt();
  return by_default;
}

class InterruptibleWork final : public c10d::Work {
 public:
  InterruptibleWork(c10::intrusive_ptr<c10d::Work> work, std::chrono::milliseconds timeout)
      : work_(std::move(work)), timeout_(timeout) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    detail::interpreter().block([this] {
      const Clock::time_point start = Clock::now();
      for (const Alarm alarm(*work_); !work_->wait();) {
        check_keyboard_interrupt();
        if (Clock::now() - start > timeout_) {
          throw CommError(fmt::format("timed out after {} ms", timeout_.count()));
        }
      }
    });
    return true;
  }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
  std::chrono::milliseconds timeout_;
};

}  // namespace

void check_keyboard_interrupt() {
  if (has_keyboard_interrupt()) {
    throw Error("interrupted by Ctrl-C");
  }
}

c10::intrusive_ptr<c10d::Work> interruptible_work(c10::intrusive_ptr<c10d::Work> work,
                                                  std::chrono::milliseconds timeout) {
  return c10::make_intrusive<InterruptibleWork>(std::move(work), timeout);
}

}  // namespace fsdp::python

#pragma once

// For programs that use the test device's streams.

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <future>

#include "device/device.h"
#include "engine/local/thread_rule.h"
#include "support/models.h"

namespace fsdp::test {

/// 0 is the default stream, and there are two more.
inline c10::Stream stream(int number) {
  const c10::impl::VirtualGuardImpl runtime(sim::kType);
  static const std::array streams{runtime.getDefaultStream(device()),
                                  runtime.getNewStream(device()), runtime.getNewStream(device())};
  return streams.at(number);
}

inline void order(int waiter, int other) {
  c10::Event event(sim::kType);
  event.record(stream(other));
  event.block(stream(waiter));
}

/// The engine lets that thread in, as it does autograd's.
inline void on_another_thread(int number, const std::function<void()>& work) {
  std::async(std::launch::async, [&] {
    const sim::WatchHost watched;
    const c10::StreamGuard on(stream(number));
    const detail::ThreadRule::Guest like_autograd;
    work();
  }).get();
}

/// Streams 1 and 2 start after stream 0, and stream 0 goes on after them.
inline void fork_and_join(const std::function<void()>& work) {
  order(1, 0);
  order(2, 0);
  work();
  order(0, 1);
  order(0, 2);
}

inline void require_no_faults() {
  const std::vector<std::string> faults = sim::take_faults();
  CAPTURE(faults);
  REQUIRE(faults.empty());
}

}  // namespace fsdp::test

#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <chrono>

namespace fsdp::python {

/// Throws after Ctrl-C, unless the program handles that itself.
void check_keyboard_interrupt();

/// A send or a receive of Gloo's, whose `wait` leaves the interpreter to other threads, and throws
/// on Ctrl-C.
c10::intrusive_ptr<c10d::Work> interruptible_work(c10::intrusive_ptr<c10d::Work> work,
                                                  std::chrono::milliseconds timeout);

}  // namespace fsdp::python

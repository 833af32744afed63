#include "support/interpreter.h"

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <atomic>
#include <exception>

namespace fsdp::detail {
namespace {

std::atomic<const Interpreter*>& current_host() {
  static std::atomic<const Interpreter*> current =
      new Interpreter;  // A static model may outlive a static.
  return current;
}

}  // namespace

Interpreter::Work Interpreter::interruptible(const Work& work, c10d::Backend& /*backend*/) const {
  return work;
}

bool Interpreter::is_failing() const {
  return std::uncaught_exceptions() > 0;
}

const Interpreter& interpreter() {
  return *current_host();
}

void set_interpreter(const Interpreter& interpreter) {
  current_host() = &interpreter;
}

}  // namespace fsdp::detail

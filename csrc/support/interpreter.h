#pragma once

// What the engine must do differently when an interpreter has loaded it. The defaults suit C++.

#include <c10/util/intrusive_ptr.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <string>

namespace at {
class Tensor;
}  // namespace at

namespace c10d {
class Backend;
class Work;
}  // namespace c10d

namespace fsdp::detail {

class Interpreter {
 public:
  using Work = c10::intrusive_ptr<c10d::Work>;

  /// What `.grad` of a handle means.
  enum class MemberGrad : std::uint8_t { Refused, Undefined, TheShards };

  virtual ~Interpreter() = default;

  /// Runs a function that waits for another thread, which may need the interpreter.
  virtual void block(const std::function<void()>& waits) const { waits(); }

  /// May wrap a send or a receive, so that the user can interrupt the wait for it.
  [[nodiscard]] virtual Work interruptible(const Work& work, c10d::Backend& backend) const;

  /// In a long wait. Throws if the user has asked to stop.
  virtual void check_interrupt() const {}

  /// Spells the library's names in a message as the program's language does.
  [[nodiscard]] virtual std::string reword(std::string message) const { return message; }

  [[nodiscard]] virtual MemberGrad member_grad() const { return MemberGrad::Refused; }

  /// Whether the program is in Python, where every unit is called through hooks that cast its
  /// inputs.
  [[nodiscard]] virtual bool is_python() const { return false; }

  /// If the tensor is a DTensor of PyTorch's own, puts the whole in its place and returns true.
  virtual bool gather_dtensor(at::Tensor& /*tensor*/) const { return false; }

  /// Whether an error is on its way out, and so nothing may wait for the other ranks.
  [[nodiscard]] virtual bool is_failing() const;
};

const Interpreter& interpreter();

/// For the part of a message that advises otherwise in the two languages.
inline const char* by_language(const char* cpp, const char* python) {
  return interpreter().is_python() ? python : cpp;
}

/// It must never be destroyed.
void set_interpreter(const Interpreter& interpreter);

/// A recursive mutex whose holder may call into the interpreter.
class InterpreterMutex {
 public:
  void lock() {
    if (!mutex_.try_lock()) {
      interpreter().block([this] { mutex_.lock(); });
    }
  }
  bool try_lock() { return mutex_.try_lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  std::recursive_mutex mutex_;
};

}  // namespace fsdp::detail

#pragma once

// What all parts of one engine share: this rank's groups, memory and tracer, the lock that guards
// them, and the first failure to communicate, after which the engine can't be used again.

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "comm/transport/connection.h"
#include "comm/transport/control.h"
#include "comm/transport/groups.h"
#include "compat/dispatch.h"
#include "engine/local/progress.h"
#include "engine/local/thread_rule.h"
#include "memory/memory.h"
#include "support/interpreter.h"
#include "trace/tracer.h"

namespace fsdp::detail {

class Engine;

class Context {
 public:
  /// Holds the lock, checks that the call is allowed, and puts the current stream in order. Inside
  /// it, operators bypass the trap and autograd.
  class Lock {
   public:
    /// `trains` is set for a forward with gradients.
    explicit Lock(Context& context, bool trains = false) : lock_(context.mutex_) {
      context.admit(trains);
    }

   private:
    std::unique_lock<InterpreterMutex> lock_;
    compat::PlainScope scope_;
  };

  Context(const Connection& connection, std::enable_shared_from_this<Engine>& engine);

  [[nodiscard]] int rank() const { return groups_.world().rank(); }
  [[nodiscard]] int size() const { return groups_.world().size(); }
  [[nodiscard]] Progress& progress() { return progress_; }
  [[nodiscard]] Tracer& tracer() { return tracer_; }
  [[nodiscard]] Groups& groups() { return groups_; }
  [[nodiscard]] Memory& memory() { return memory_; }
  [[nodiscard]] ControlChannel channel(int tag = kControlTag) const {
    return channel_.sibling(tag);
  }

  /// For tensors and callbacks that must keep the engine alive. The parts never call its methods.
  [[nodiscard]] std::shared_ptr<Engine> engine() const { return engine_->shared_from_this(); }

  /// One lock serves the owner's thread and autograd's. It is recursive, since freeing a tensor
  /// under it may drop a unit.
  [[nodiscard]] InterpreterMutex& mutex() { return mutex_; }

  /// The checks of a `Lock`, for a caller that holds the mutex and runs no operator.
  void admit(bool trains);

  /// After the program's kernels on the engine's memory, so that later work can wait for them.
  void leave_stream();

  void move_to_this_thread();
  [[nodiscard]] bool is_owned_by_this_thread();

  /// Runs work that involves the other ranks. If it throws, this rank is out of step for good.
  template <typename Function>
  auto communicate(const Function& function) {
    try {
      const Watch::Wait waiting(progress_.watch().get());
      return function();
    } catch (const std::exception& error) {
      give_up(error);
    }
  }

  /// The same for work that may run a comm hook, which must not use the model.
  void communicate_with_hooks(const std::function<void()>& work);

  /// The same under a `Lock`, for a destructor. A failure is left for the next call to report.
  void communicate_quietly(const std::function<void()>& work) noexcept;

  /// It returns ordered on the current stream.
  void all_reduce(Transport& among, const at::Tensor& tensor, c10d::ReduceOp::RedOpType op);

  /// Blocks the host until the current stream's collectives have ended. A vote after it fails if
  /// one of them was cut short.
  void synchronize();

  void refuse_in_backward(const char* what) const;

  /// Only a step that needs nothing of the host can go into a CUDA graph.
  void allow_capture(bool allow) { may_capture_ = allow; }
  void refuse_in_capture(const char* optimizer);
  /// If so, a replay may change the shards at any time, and the host doesn't see it.
  [[nodiscard]] bool has_been_captured() const { return has_been_captured_; }

  [[nodiscard]] bool has_failed() const { return failure_.has_value(); }

  /// If so, what the program has read from its GPU may rest on half a collective, and no error has
  /// told it.
  [[nodiscard]] bool is_aborted_unheard() const { return groups_.are_aborted() && !has_thrown_; }

 private:
  [[noreturn]] void give_up(const std::exception& error);

  std::enable_shared_from_this<Engine>* engine_;
  InterpreterMutex mutex_;
  ThreadRule threads_;
  Progress progress_;
  Tracer tracer_;
  Groups groups_;
  Memory memory_;
  ControlChannel channel_;
  bool is_in_comm_hook_ = false;
  bool may_capture_ = false;
  bool has_been_captured_ = false;
  std::optional<std::string> failure_;
  bool has_thrown_ = false;  // Whether the failure has reached the program.
};

}  // namespace fsdp::detail

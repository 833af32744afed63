#pragma once

// Shows the operators that a stretch of the program calls, through the profiler's callbacks.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <exception>

namespace fsdp::compat {

using IValues = c10::ArrayRef<c10::IValue>;

/// It sees an operator before the trap does, so the memory of a keyed argument may be absent. It
/// doesn't see the operators that another operator calls, or that it calls itself.
class OperatorObserver {
 public:
  virtual ~OperatorObserver() = default;

  /// The handle has the same address in every call on this thread.
  virtual void before(const c10::OperatorHandle& op, IValues arguments) = 0;
  /// There are no results if the operator threw.
  virtual void after(IValues results) = 0;
};

/// Observes this thread. Scopes nest, and then each sees every operator. Meanwhile a backward runs
/// on this thread too, and not on the device's.
class ObserverScope {
 public:
  explicit ObserverScope(OperatorObserver& observer);
  ~ObserverScope();
  ObserverScope(const ObserverScope&) = delete;
  ObserverScope& operator=(const ObserverScope&) = delete;

  /// Throws what the observer threw first, since LibTorch lets no exception out of a callback.
  void rethrow() const;

  /// For a result that no operator has made: the observers see it as a clone of the source.
  static void show_as_clone(const at::Tensor& source, const at::Tensor& result);

 private:
  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call);
  static void on_end(const at::RecordFunction& call, at::ObserverContext* context);

  template <typename Function>
  static void tell_all(const Function& function);

  OperatorObserver* observer_;
  ObserverScope* outer_;
  const void* outer_operator_;  // Set if this scope began inside an operator.
  at::CallbackHandle callback_ = 0;
  bool owns_callback_ = false;
  std::exception_ptr error_;
  at::RecordFunctionGuard enabled_;
  bool was_multithreaded_;
};

}  // namespace fsdp::compat

#include "compat/observer.h"

#include <c10/core/AutogradState.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

namespace fsdp::compat {
namespace {

// NOLINTBEGIN(*-avoid-non-const-global-variables): a callback gets no context of its own.
thread_local ObserverScope* innermost_scope = nullptr;
thread_local const void* observed_call = nullptr;  // The operator that is running.
// NOLINTEND(*-avoid-non-const-global-variables)

// Null for a range that the program has named for the profiler. An operator's name lies in its
// schema, so its address tells overloads apart.
const c10::OperatorHandle* operator_behind(const at::RecordFunction& call) {
  thread_local std::unordered_map<const char*, c10::OperatorHandle> operators;
  if (const auto known = operators.find(call.name()); known != operators.end()) {
    return &known->second;
  }
  const std::optional<c10::OperatorName> name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  return op ? &operators.emplace(call.name(), *op).first->second : nullptr;
}

// A boxed call shows its caller's whole stack.
IValues top_of(IValues stack, std::size_t count) {
  return stack.slice(stack.size() - std::min(count, stack.size()));
}

}  // namespace

ObserverScope::ObserverScope(OperatorObserver& observer)
    : observer_(&observer),
      outer_(std::exchange(innermost_scope, this)),
      outer_operator_(std::exchange(observed_call, nullptr)),
      was_multithreaded_(c10::AutogradState::get_tls_state().get_multithreading_enabled()) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  // Autograd replaces a thread's callbacks for each task, so an outer scope's may be gone.
  for (const auto& each : at::get_record_function_tls_().sorted_tls_callbacks_) {
    if (each.enabled_ && each.callback_.start() == &on_start) {
      callback_ = each.handle_;
      return;
    }
  }
  owns_callback_ = true;
  callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(&on_start, &on_end)
                                             .needsInputs(true)
                                             .needsOutputs(true)
                                             .scopes({at::RecordScope::FUNCTION}));
}

ObserverScope::~ObserverScope() {
  if (owns_callback_) {
    at::removeCallback(callback_);
  }
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_multithreaded_);
  innermost_scope = outer_;
  observed_call = outer_operator_;
}

void ObserverScope::rethrow() const {
  if (error_) {
    std::rethrow_exception(error_);
  }
}

template <typename Function>
void ObserverScope::tell_all(const Function& function) {
  for (ObserverScope* scope = innermost_scope; scope != nullptr;
       scope = scope->outer_operator_ == nullptr ? scope->outer_ : nullptr) {
    try {
      if (!scope->error_) {
        function(*scope->observer_);
      }
    } catch (...) {
      scope->error_ = std::current_exception();
    }
  }
}

std::unique_ptr<at::ObserverContext> ObserverScope::on_start(const at::RecordFunction& call) {
  if (innermost_scope != nullptr && observed_call == nullptr) {
    if (const c10::OperatorHandle* const op = operator_behind(call)) {
      observed_call = &call;
      // Or each operator that this one calls would have its arguments boxed, for nothing.
      at::disableCallback(innermost_scope->callback_);
      const IValues arguments = top_of(call.inputs(), call.num_inputs());
      tell_all([&](OperatorObserver& observer) { observer.before(*op, arguments); });
    }
  }
  return nullptr;
}

void ObserverScope::on_end(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  if (observed_call == &call) {
    const IValues results = top_of(call.outputs(), call.num_outputs());
    tell_all([&](OperatorObserver& observer) { observer.after(results); });
    at::reenableCallback(innermost_scope->callback_);
    observed_call = nullptr;
  }
}

void ObserverScope::show_as_clone(const at::Tensor& source, const at::Tensor& result) {
  if (innermost_scope != nullptr && observed_call == nullptr) {
    static const auto clone = c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", "");
    observed_call = &clone;
    tell_all([&](OperatorObserver& observer) {
      observer.before(clone, {c10::IValue(source), c10::IValue()});
      observer.after({c10::IValue(result)});
    });
    observed_call = nullptr;
  }
}

}  // namespace fsdp::compat

#include <fsdp/join.h>

#include <c10/util/ScopeExit.h>

#include "engine/joining.h"

namespace fsdp {

Join::Join(std::function<void()> step, const JoinOptions& options)
    : step_(std::move(step)), world_(options.world), exceptions_(std::uncaught_exceptions()) {
  detail::enter_join(*world_.engine(), options.divisor == JoinDivisor::ActiveRanks);
}

// NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): the others' steps run in here.
Join::~Join() noexcept(false) {
  detail::Engine& engine = *world_.engine();
  const auto closing = c10::make_scope_exit([&] { detail::leave_join(engine); });
  if (std::uncaught_exceptions() == exceptions_) {
    detail::serve_active_ranks(engine, step_);
  }
}

}  // namespace fsdp

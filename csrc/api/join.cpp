#include <fsdp/join.h>

#include <c10/util/ScopeExit.h>

#include "runtime/engine.h"

namespace fsdp {

Join::Join(std::function<void()> step, const JoinOptions& options)
    : step_(std::move(step)), world_(options.world), exceptions_(std::uncaught_exceptions()) {
  world_.engine()->joining().open(options.divisor == JoinDivisor::ActiveRanks);
}

// NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): the others' steps run in here.
Join::~Join() noexcept(false) {
  detail::Joining& joining = world_.engine()->joining();
  const auto closing = c10::make_scope_exit([&] { joining.close(); });
  if (std::uncaught_exceptions() == exceptions_) {
    joining.serve(step_);
  }
}

}  // namespace fsdp

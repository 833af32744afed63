#include <ATen/ops/zeros.h>
#include <fsdp/fixed_route.h>

#include <exception>
#include <utility>

#include "engine/meeting.h"
#include "support/fail.h"

namespace fsdp {

using Watching = detail::Gatherer::Watching;

// The steps that are learned stand for all later ones, so each of their calls is watched.
FixedRoute::FixedRoute(World world)
    : world_(std::move(world)), exceptions_(std::uncaught_exceptions()) {
  detail::Engine& engine = *world_.engine();
  engine.context().refuse_in_backward("fixing the route");
  std::optional<detail::VoteReplay>& replay = engine.agreement().coordinator().replay();
  if (replay || engine.agreement().join().is_open()) {
    detail::fail_on(engine.rank(), "fsdp::FixedRoute can't begin inside another, or in fsdp::join");
  }
  detail::Meeting meeting(engine, "entering fsdp::FixedRoute");
  meeting.release_copies();
  // NCCL registers memory only with a communicator that has been used.
  meeting.all_reduce(at::zeros({1}, engine.device()), c10d::ReduceOp::SUM);
  replay.emplace();
  engine.units().gatherer().set_watching(Watching::All);
  meeting.memory().start_pooling();
}

// NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): ranks that have drifted must hear of it.
FixedRoute::~FixedRoute() noexcept(false) {
  close();
  if (std::uncaught_exceptions() == exceptions_ && !world_.engine()->context().has_failed()) {
    detail::Meeting(*world_.engine(), "leaving fsdp::FixedRoute").release_copies();
  }
}

void FixedRoute::close() const noexcept {
  detail::Engine& engine = *world_.engine();
  const std::scoped_lock lock(engine.context().mutex());
  engine.agreement().coordinator().replay().reset();
  engine.units().gatherer().set_watching(Watching::Some);
  engine.context().allow_capture(false);
  if (!engine.context().has_failed()) {  // A failed collective may still write to its buffer.
    engine.context().memory().stop_pooling();
  }
}

// Each step gathers for itself, since a graph of it can't rely on what an earlier one has left.
void FixedRoute::end_step() {
  detail::Engine& engine = *world_.engine();
  detail::Meeting meeting(engine, "calling FixedRoute::end_step");
  meeting.release_copies();
  if (auto& replay = engine.agreement().coordinator().replay(); replay && !is_fixed_) {
    detail::ControlChannel channel = meeting.channel(detail::kControlTag);
    const auto obstacle = engine.context().communicate([&] { return replay->end_step(channel); });
    if (obstacle) {
      detail::fail_on(engine.rank(), "fsdp::FixedRoute needs steps that are alike, but {}",
                      *obstacle);
    }
    is_fixed_ = replay->is_fixed();
    engine.units().gatherer().set_watching(is_fixed_ ? Watching::None : Watching::All);
    engine.context().allow_capture(is_fixed_);
  }
}

}  // namespace fsdp

#include "api/world.h"

#include <c10/util/env.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <mutex>
#include <thread>

#include "comm/bootstrap/connect.h"
#include "engine/meeting.h"
#include "support/fail.h"

namespace fsdp {
namespace {

// Never destroyed: a model with static lifetime may need its engine after every static of ours.
struct DefaultWorld {
  std::mutex mutex;
  std::shared_ptr<detail::Engine> engine;
};

// A world that lasts until the process ends.
struct Lasting {
  std::shared_ptr<detail::Engine> engine;
  pid_t process = ::getpid();
};

DefaultWorld& default_world() {
  static auto* const world = new DefaultWorld;
  return *world;
}

// A rank that closed its sockets early could cut off data that a peer has yet to read, and NCCL's
// watchdog must stop before CUDA unloads. A rank that fails doesn't wait, so its peers find out at
// once.
void leave_at_exit(int status, void* argument) {
  const Lasting& world = *static_cast<const Lasting*>(argument);
  if (::getpid() != world.process) {
    return;  // A forked child shares the rank's sockets, and must not speak for it.
  }
  // The exiting thread's thread-local state, which LibTorch needs, is gone by now.
  std::thread([&] {
    detail::Engine& engine = *world.engine;
    const bool was_aborted = engine.context().is_aborted_unheard();
    const bool together = (status == 0 || engine.is_stopping) && engine.leave();
    engine.finish_trace();
    try {
      engine.context().groups().close(together);
    } catch (const std::exception& error) {
      std::cerr << "libfsdp: NCCL did not shut down cleanly: " << error.what() << '\n';
    }
    if (status == 0 && was_aborted) {  // Nobody else will say so.
      std::cerr << fmt::format(
          "libfsdp, rank {}: NCCL was aborted, so the last results that this rank read from its "
          "GPU may be wrong\n",
          engine.rank());
      std::cout.flush();
      static_cast<void>(std::fflush(nullptr));
      std::_Exit(1);
    }
  }).join();
}

std::optional<std::chrono::milliseconds> timeout_of(const InitOptions& options) {
  if (options.timeout && options.timeout->count() <= 0) {
    detail::fail("the timeout is {} ms; expected a positive one", options.timeout->count());
  }
  // A century is as good as for ever, and still fits in a clock.
  constexpr std::chrono::milliseconds kLongest = std::chrono::years(100);
  return options.timeout ? std::min(*options.timeout, kLongest)
                         : detail::read_timeout(c10::utils::get_env);
}

std::shared_ptr<detail::Engine> make_engine(detail::Connection connection,
                                            const InitOptions& options) {
  static std::atomic_flag is_taken;  // A second world would write to the same files.
  const auto by_default =
      is_taken.test_and_set() ? std::nullopt : c10::utils::get_env("FSDP_TRACE");
  connection.trace = options.trace.value_or(by_default.value_or(""));
  return std::make_shared<detail::Engine>(connection);
}

std::shared_ptr<detail::Engine> engine_on_own_group(
    const InitOptions& options, const detail::GroupIfOpen& programs_group = {}) {
  if (!options.group) {
    detail::fail("a further World needs InitOptions::group. For the default one, call init().");
  }
  detail::Connection connection = detail::adopt_groups(options.group, options.control_group,
                                                       options.device, timeout_of(options));
  connection.make_subgroup = options.make_subgroup;
  connection.programs_group = programs_group;
  connection.owns_groups = programs_group != nullptr;
  return make_engine(std::move(connection), options);
}

std::shared_ptr<detail::Engine> lasting(std::shared_ptr<detail::Engine> engine) {
  ::on_exit(leave_at_exit, new Lasting{engine});
  return engine;
}

void make_default(DefaultWorld& world, const InitOptions& options) {
  world.engine = lasting(
      options.group || options.control_group
          ? engine_on_own_group(options)
          : make_engine(detail::connect(detail::read_launch(c10::utils::get_env), options.device,
                                        timeout_of(options).value_or(detail::kDefaultTimeout)),
                        options));
}

}  // namespace

World detail::make_world(const InitOptions& options, const GroupIfOpen& programs_group,
                         bool as_default) {
  DefaultWorld& world = default_world();
  const std::scoped_lock lock(world.mutex);
  const std::shared_ptr<Engine> engine = engine_on_own_group(options, programs_group);
  if (as_default && !world.engine) {
    world.engine = engine;
  }
  return World(world.engine == engine || programs_group ? lasting(engine) : engine);
}

bool detail::has_default_world() {
  const std::scoped_lock lock(default_world().mutex);
  return default_world().engine != nullptr;
}

World::World(const InitOptions& options) : engine_(engine_on_own_group(options)) {}

int World::rank() const {
  return engine_->rank();
}

int World::size() const {
  return engine_->size();
}

c10::Device World::device() const {
  return engine_->device();
}

std::string World::backend() const {
  return engine_->context().groups().world().name();
}

void World::set_resident_budget(std::int64_t bytes) const {
  if (bytes < 0) {
    detail::fail_on(rank(), "the resident budget is {} bytes; expected 0 or more", bytes);
  }
  detail::Meeting(*engine_, fmt::format("setting the resident budget to {}", bytes))
      .set_budget(bytes);
}

void World::move_to_this_thread() const {
  engine_->context().move_to_this_thread();
}

Stats World::stats() const {
  return engine_->stats();
}

std::string World::summary() const {
  return engine_->summary();
}

void World::reset_peak_stats() const {
  engine_->reset_peak_stats();
}

World init(const InitOptions& options) {
  DefaultWorld& world = default_world();
  const std::scoped_lock lock(world.mutex);
  if (world.engine) {
    detail::fail_on(world.engine->rank(),
                    "init was given options, but the default world exists already. Call it once, "
                    "before any fully_shard.");
  }
  make_default(world, options);
  return World(world.engine);
}

World init() {
  DefaultWorld& world = default_world();
  const std::scoped_lock lock(world.mutex);
  if (!world.engine) {
    make_default(world, {});
  }
  return World(world.engine);
}

}  // namespace fsdp

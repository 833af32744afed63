#pragma once

#include <c10/core/Device.h>
#include <fsdp/stats.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fsdp {

namespace detail {
class Engine;
bool has_default_world();
}  // namespace detail

struct InitOptions {
  /// By default the GPU of the local rank, or the CPU where there is none.
  std::optional<c10::Device> device = std::nullopt;

  /// How long a rank waits for the others before it throws. By default FSDP_TIMEOUT, in seconds, or
  /// else 10 minutes. With a caller's own groups, theirs is the default and the limit.
  std::optional<std::chrono::milliseconds> timeout = std::nullopt;

  /// A c10d group of the caller's own, in place of one made from the launcher's environment.
  c10::intrusive_ptr<c10d::Backend> group = {};

  /// A CPU group of the same ranks, for their votes. Needed beside an NCCL `group`.
  c10::intrusive_ptr<c10d::Backend> control_group = {};

  /// Makes a group like `group` from some of its ranks, which all call it with the same list.
  /// Needed beside `group` for a mesh with several copies and several shards, or a smaller reshard
  /// group.
  std::function<c10::intrusive_ptr<c10d::Backend>(const std::vector<int>& ranks)> make_subgroup =
      {};

  /// A folder in which each rank writes `rank-N.json`, a trace that Perfetto opens. For the first
  /// world of a process, by default FSDP_TRACE.
  std::optional<std::filesystem::path> trace = std::nullopt;
};

/// The ranks that train together. A cheap handle: copies refer to the same world.
class World {
 public:
  /// A further world, on `options.group`. It doesn't become the default.
  explicit World(const InitOptions& options);
  explicit World(std::shared_ptr<detail::Engine> engine) : engine_(std::move(engine)) {}

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] c10::Device device() const;

  /// The c10d backend's name, or "none" for a lone CPU rank.
  [[nodiscard]] std::string backend() const;

  /// Gathered units stay resident while they fit in this many bytes, which saves gathering them
  /// again. There is always room for the unit in use and the next. Every rank must set the same,
  /// and the default is 16 MiB.
  void set_resident_budget(std::int64_t bytes) const;

  /// Only one thread may use a world and its models. This makes it the calling one, so the one
  /// before must be done with them.
  void move_to_this_thread() const;

  [[nodiscard]] Stats stats() const;

  /// One line: how long this rank has waited, for what, and how often the prefetch was in time.
  [[nodiscard]] std::string summary() const;

  /// Starts the peaks in `stats()` again from the current figures.
  void reset_peak_stats() const;

  [[nodiscard]] const std::shared_ptr<detail::Engine>& engine() const { return engine_; }

 private:
  std::shared_ptr<detail::Engine> engine_;
};

/// Joins the job that `fsdp-run`, `torchrun --no-python`, `srun` or `mpirun` started, and makes it
/// the default world until the program ends. Without a launcher there is one rank.
World init(const InitOptions& options);

/// Returns the default world, and joins it first if need be.
World init();

}  // namespace fsdp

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

/// Options for `init`, and for making a further `World`.
struct InitOptions {
  /// The device that this rank trains on. The default is the GPU of the local rank, or the CPU if
  /// there is no GPU.
  std::optional<c10::Device> device = std::nullopt;

  /// How long a rank waits for the others before it throws `CommError`. The default is the
  /// environment variable `FSDP_TIMEOUT`, in seconds, or else 10 minutes. With a `group` of your
  /// own, that group's timeout is both the default and the upper limit.
  std::optional<std::chrono::milliseconds> timeout = std::nullopt;

  /// A c10d group of your own, which nothing else should use. By default libfsdp makes one from the
  /// launcher's environment variables.
  c10::intrusive_ptr<c10d::Backend> group = {};

  /// A CPU group of the same ranks, for the small messages by which they agree on what to do next.
  /// It is required if `group` uses NCCL.
  c10::intrusive_ptr<c10d::Backend> control_group = {};

  /// Makes a group like `group` from some of its ranks, which all call it with the same list. With
  /// a `group` of your own, it is required for a mesh that both replicates and shards, and for a
  /// `reshard_after_forward` that names a smaller number of ranks.
  std::function<c10::intrusive_ptr<c10d::Backend>(const std::vector<int>& ranks)> make_subgroup =
      {};

  /// A folder in which each rank writes `rank-N.json`, a trace that Perfetto can open. For the
  /// first world of a process, the default is the environment variable `FSDP_TRACE`.
  std::optional<std::filesystem::path> trace = std::nullopt;
};

/// The ranks that train together. It is cheap to copy, and copies refer to the same world.
class World {
 public:
  /// Makes a further world on `options.group`, which is required. All its ranks must call this
  /// together. It doesn't become the default world, so pass it in `ShardOptions::world`.
  explicit World(const InitOptions& options);

  /// Internal: wraps an existing engine.
  explicit World(std::shared_ptr<detail::Engine> engine) : engine_(std::move(engine)) {}

  /// Returns this process's rank, from 0 to `size() - 1`.
  [[nodiscard]] int rank() const;

  /// Returns the number of ranks.
  [[nodiscard]] int size() const;

  /// Returns the device that this rank trains on.
  [[nodiscard]] c10::Device device() const;

  /// Returns the name of the backend, such as "nccl", "gloo", "shm" (shared memory) or "shm+gloo".
  /// It is "none" for a single rank on the CPU.
  [[nodiscard]] std::string backend() const;

  /// Sets how many bytes of gathered units may stay in memory, which saves gathering them again.
  /// The default is 16 MiB. The unit in use and the next one are kept even if they don't fit. Every
  /// rank must call it with the same number.
  void set_resident_budget(std::int64_t bytes) const;

  /// Hands the world and its models over to the calling thread. Only one thread may use them at a
  /// time, so the previous thread must be done with them.
  void move_to_this_thread() const;

  /// Returns this rank's counts of collectives, waiting time and memory. It doesn't communicate.
  [[nodiscard]] Stats stats() const;

  /// Returns one line that says how long this rank has waited, for what, and how often a prefetch
  /// started in time.
  [[nodiscard]] std::string summary() const;

  /// Resets the peaks in `stats()` and `memory_report` to the current figures.
  void reset_peak_stats() const;

  /// Internal: returns the world's implementation.
  [[nodiscard]] const std::shared_ptr<detail::Engine>& engine() const { return engine_; }

 private:
  std::shared_ptr<detail::Engine> engine_;
};

/// Connects to the other ranks that `fsdp-run`, `torchrun --no-python`, `srun` or `mpirun` started,
/// and makes them the default world until the program ends. Without a launcher there is one rank.
/// Every rank must call it. It throws `UsageError` if the default world exists already.
World init(const InitOptions& options);

/// Returns the default world. If there is none yet, it first makes one with the default options.
World init();

}  // namespace fsdp

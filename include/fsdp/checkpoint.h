#pragma once

// Saves and resumes training. A checkpoint is a folder with one safetensors file for each rank, on
// storage that all ranks can reach. Every rank must call the save and load functions, and they
// throw on every rank or on none: `CheckpointError` for a fault in a file, and `UsageError` for
// state that doesn't fit the model.

#include <ATen/core/Generator.h>
#include <fsdp/optimizer_state.h>
#include <fsdp/sampler.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

namespace fsdp {

/// The objects that a checkpoint saves and restores, each under a name of your choice. The
/// overloads that take a single module and optimizer use the name "".
struct TrainingState {
  /// The models. For a save, at least one must be sharded.
  std::map<std::string, ModuleRef> models = {};

  /// The optimizers of those models.
  std::map<std::string, std::reference_wrapper<torch::optim::Optimizer>> optimizers = {};

  /// Random-number generators of your own. The default generators need no entry: they are always
  /// saved, and are restored whenever an optimizer is.
  std::map<std::string, at::Generator> generators = {};

  /// The samplers whose position in the data is saved.
  std::map<std::string, std::reference_wrapper<Sampler>> samplers = {};
};

/// Options for `save_checkpoint` and `save_checkpoint_async`.
struct SaveOptions {
  /// The training step, which a load returns in `LoadedCheckpoint::step`.
  std::optional<std::int64_t> step = std::nullopt;

  /// Values of your own that are the same on all ranks, such as the best loss. Rank 0's are saved.
  Values values = {};

  /// Values of your own that differ between ranks. Each rank's are saved.
  Values rank_values = {};

  /// After the save, deletes all but this many of the most recently saved checkpoints of the same
  /// series. A series is the folders with one parent whose names differ only in their number, such
  /// as `step-100` and `step-200`. It must be 1 or more. By default nothing is deleted.
  std::optional<int> keep_last = std::nullopt;
};

/// What `load_checkpoint` returns: the missing and unexpected keys, and what `SaveOptions` stored.
struct LoadedCheckpoint : LoadReport {
  /// The step that was given to the save, if any.
  std::optional<std::int64_t> step;

  /// The number of ranks that wrote the checkpoint, or 0 if another library wrote it.
  int saved_ranks = 0;

  /// The saved `SaveOptions::values`. Any tensors among them are on the CPU.
  Values values;

  /// This rank's saved `SaveOptions::rank_values`. It is empty if the number of ranks has changed.
  Values rank_values;

  /// Whether `load_latest_checkpoint` has found it in the hosts' memory, and not on disk.
  bool from_memory = false;
};

namespace detail {
struct BackgroundSave;
}

/// A save that is running in the background. Destroying this object or assigning to it waits for
/// the save, as does the next save or load. If the save fails and `wait` isn't called, whichever of
/// those comes first throws the error.
class [[nodiscard]] PendingSave {
 public:
  /// Makes an object with no save, to assign one to later.
  PendingSave() = default;

  /// Internal: `save_checkpoint_async` calls it.
  explicit PendingSave(std::shared_ptr<detail::BackgroundSave> save) : save_(std::move(save)) {}
  PendingSave(PendingSave&&) noexcept = default;
  PendingSave& operator=(PendingSave&& other) noexcept(false);
  ~PendingSave() noexcept(false);

  /// Returns whether the save has ended, in success or failure. It doesn't wait or throw.
  [[nodiscard]] bool is_done() const;

  /// Waits until the checkpoint is complete. If the save failed, the first call throws the error.
  /// One rank may call it without the others.
  void wait();

 private:
  std::shared_ptr<detail::BackgroundSave> save_;
};

/// Writes a checkpoint, which is on disk when the call returns. If the save fails or is killed, the
/// folder holds either the complete old checkpoint or the complete new one. The save replaces only
/// the files of an earlier checkpoint, and throws if any other file is in the way.
void save_checkpoint(const std::filesystem::path& folder, const TrainingState& state,
                     const SaveOptions& options = {});
void save_checkpoint(const std::filesystem::path& folder, ModuleRef module,
                     const SaveOptions& options = {});
void save_checkpoint(const std::filesystem::path& folder, ModuleRef module,
                     torch::optim::Optimizer& optimizer, const SaveOptions& options = {});

/// Does the same as `save_checkpoint`, but returns once this rank's part is copied to host memory.
/// Another thread writes it while training goes on.
PendingSave save_checkpoint_async(const std::filesystem::path& folder, const TrainingState& state,
                                  const SaveOptions& options = {});
PendingSave save_checkpoint_async(const std::filesystem::path& folder, ModuleRef module,
                                  const SaveOptions& options = {});
PendingSave save_checkpoint_async(const std::filesystem::path& folder, ModuleRef module,
                                  torch::optim::Optimizer& optimizer,
                                  const SaveOptions& options = {});

/// Keeps a checkpoint in the memory of the job's hosts, for `load_latest_checkpoint` to resume from
/// after a failure. Each rank's part stays on its own host, and another thread copies it to the
/// next host while training goes on, so any one host may be lost. `parent` is the folder of the
/// job's checkpoints on disk. Each save replaces the one before, and an exit with status 0 frees
/// the memory.
PendingSave save_checkpoint_in_memory(const std::filesystem::path& parent,
                                      const TrainingState& state, const SaveOptions& options = {});
PendingSave save_checkpoint_in_memory(const std::filesystem::path& parent, ModuleRef module,
                                      torch::optim::Optimizer& optimizer,
                                      const SaveOptions& options = {});

/// Restores the given objects from a checkpoint, which may also hold others. The number of ranks,
/// the mesh and the units may differ from those of the save, and a model may be plain. Nothing
/// changes until everything that will be read has been checked.
LoadedCheckpoint load_checkpoint(const std::filesystem::path& folder, const TrainingState& state,
                                 const LoadOptions& options = {});
LoadedCheckpoint load_checkpoint(const std::filesystem::path& folder, ModuleRef module,
                                 const LoadOptions& options = {});
LoadedCheckpoint load_checkpoint(const std::filesystem::path& folder, ModuleRef module,
                                 torch::optim::Optimizer& optimizer,
                                 const LoadOptions& options = {});

/// Loads the job's checkpoint in memory, if the hosts still have all of one that was saved after
/// the `latest_checkpoint` in `parent`, and otherwise that one. It returns nothing if there is
/// neither.
std::optional<LoadedCheckpoint> load_latest_checkpoint(const std::filesystem::path& parent,
                                                       const TrainingState& state,
                                                       const LoadOptions& options = {});
std::optional<LoadedCheckpoint> load_latest_checkpoint(const std::filesystem::path& parent,
                                                       ModuleRef module,
                                                       torch::optim::Optimizer& optimizer,
                                                       const LoadOptions& options = {});

/// Returns the checkpoint in `parent` to resume from, if there is one. That is the last one saved
/// with an optimizer, or if none has an optimizer, the last one saved. One rank may call it alone.
/// It throws `CheckpointError` if a checkpoint there is unreadable, since that could be the latest.
std::optional<std::filesystem::path> latest_checkpoint(const std::filesystem::path& parent);

/// Deletes old checkpoints as `SaveOptions::keep_last` does, in the series of the latest checkpoint
/// that has a number in its name. It spares files that are not a checkpoint's own, and checkpoints
/// that a symbolic link in `parent` points to. One rank may call it alone.
void keep_last_checkpoints(const std::filesystem::path& parent, int count);

}  // namespace fsdp

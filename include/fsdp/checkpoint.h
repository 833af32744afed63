#pragma once

// A checkpoint is a folder of safetensors files, one a rank, that all ranks can reach. Every rank
// must make these calls, and they throw on every rank or on none.

#include <ATen/core/Generator.h>
#include <fsdp/optimizer_state.h>
#include <fsdp/sampler.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

namespace fsdp {

/// The objects that a checkpoint saves and restores, by name. The short forms below use the name
/// "".
struct TrainingState {
  std::map<std::string, ModuleRef> models = {};
  std::map<std::string, std::reference_wrapper<torch::optim::Optimizer>> optimizers = {};
  /// The default generators are always saved, and are restored along with any optimizer.
  std::map<std::string, at::Generator> generators = {};
  std::map<std::string, std::reference_wrapper<Sampler>> samplers = {};
};

struct SaveOptions {
  std::optional<std::int64_t> step = std::nullopt;
  Values values = {};       ///< Rank 0's are saved.
  Values rank_values = {};  ///< Each rank's own are.
  /// Once the save is done, calls `keep_last_checkpoints` on the parent folder, sparing this one.
  std::optional<int> keep_last = std::nullopt;
};

struct LoadedCheckpoint : LoadReport {
  std::optional<std::int64_t> step;
  int saved_ranks = 0;  ///< 0 for a folder that another library wrote.
  Values values;        ///< Their tensors are on the CPU.
  Values rank_values;   ///< Empty on another number of ranks.
};

namespace detail {
struct BackgroundSave;
}

/// A save that runs in the background. Dropping or replacing it waits, and throws as `wait` does.
class [[nodiscard]] PendingSave {
 public:
  PendingSave() = default;
  explicit PendingSave(std::shared_ptr<detail::BackgroundSave> save) : save_(std::move(save)) {}
  PendingSave(PendingSave&&) noexcept = default;
  PendingSave& operator=(PendingSave&& other) noexcept(false);
  ~PendingSave() noexcept(false);

  [[nodiscard]] bool is_done() const;

  /// Returns when the checkpoint is on disk, or throws why it isn't, once. A rank may call it
  /// alone.
  void wait();

 private:
  std::shared_ptr<detail::BackgroundSave> save_;
};

/// If it fails or is killed, a checkpoint that was in the folder is still whole. Other files stay.
void save_checkpoint(const std::filesystem::path& folder, const TrainingState& state,
                     const SaveOptions& options = {});
void save_checkpoint(const std::filesystem::path& folder, ModuleRef module,
                     const SaveOptions& options = {});
void save_checkpoint(const std::filesystem::path& folder, ModuleRef module,
                     torch::optim::Optimizer& optimizer, const SaveOptions& options = {});

/// Copies this rank's share to host memory, and writes it on another thread while training goes on.
PendingSave save_checkpoint_async(const std::filesystem::path& folder, const TrainingState& state,
                                  const SaveOptions& options = {});
PendingSave save_checkpoint_async(const std::filesystem::path& folder, ModuleRef module,
                                  const SaveOptions& options = {});
PendingSave save_checkpoint_async(const std::filesystem::path& folder, ModuleRef module,
                                  torch::optim::Optimizer& optimizer,
                                  const SaveOptions& options = {});

/// Loads at any world size, mesh or wrapping, or into plain models. Nothing changes until all that
/// will be read has been checked. The checkpoint may hold more objects than `state` names.
LoadedCheckpoint load_checkpoint(const std::filesystem::path& folder, const TrainingState& state,
                                 const LoadOptions& options = {});
LoadedCheckpoint load_checkpoint(const std::filesystem::path& folder, ModuleRef module,
                                 const LoadOptions& options = {});
LoadedCheckpoint load_checkpoint(const std::filesystem::path& folder, ModuleRef module,
                                 torch::optim::Optimizer& optimizer,
                                 const LoadOptions& options = {});

// Any ranks may call these two.

/// The checkpoint in `parent` with the highest step. Of equals, or if any has no step, the newest.
std::optional<std::filesystem::path> latest_checkpoint(const std::filesystem::path& parent);

/// Of the checkpoints whose names end in a digit, removes all but the `count` latest, with all
/// that is in their folders. One that a link in `parent` leads to stays.
void keep_last_checkpoints(const std::filesystem::path& parent, int count);

}  // namespace fsdp

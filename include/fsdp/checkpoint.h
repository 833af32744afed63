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
  /// Once the save is done, keeps only that many of its series: the checkpoints beside it whose
  /// names differ from its own only in the number. Those that were saved last stay.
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

/// A save that runs in the background. If it fails and `wait` isn't called, then the next save or
/// load throws, or dropping or replacing this object does, whichever comes first. All of them wait.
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

/// If it fails or is killed, the folder holds the old checkpoint or the new one, whole. It touches
/// no file that a manifest of ours doesn't list, and throws if one is in the way.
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

/// The checkpoint in `parent` to resume from: the last that was saved with an optimizer, or if none
/// was, the last that was saved.
std::optional<std::filesystem::path> latest_checkpoint(const std::filesystem::path& parent);

/// As `SaveOptions::keep_last`, for the series of the latest checkpoint that has a number. It
/// removes a checkpoint's own files, and then its folder if that is empty. One that a link in
/// `parent` leads to stays.
void keep_last_checkpoints(const std::filesystem::path& parent, int count);

}  // namespace fsdp

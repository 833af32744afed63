#pragma once

#include <fsdp/device_mesh.h>
#include <fsdp/world.h>
#include <torch/data/dataloader/stateless.h>
#include <torch/data/dataloader_options.h>
#include <torch/data/samplers/base.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace fsdp {

/// Options for `Sampler`.
struct SamplerOptions {
  /// Whether each epoch has a new random order, which depends only on `seed` and the epoch.
  bool shuffle = true;

  /// The seed for shuffling. It must be the same on every rank.
  std::uint64_t seed = 0;

  /// What to do when the ranks can't share an epoch's last samples equally. True repeats the
  /// epoch's first samples, and false drops the extra ones. Either affects fewer samples than there
  /// are ranks.
  bool pad = true;

  /// The world whose ranks share the data. The default is that of `init()`.
  std::optional<World> world = std::nullopt;

  /// In place of `world`, the axes along which the data is shared. Ranks that differ only along
  /// other axes get the same batches, as tensor and context parallelism need.
  std::optional<DeviceMesh> mesh = std::nullopt;
};

/// How far a sampler has got. It stays valid with any number of ranks and any batch size.
struct SamplerPosition {
  /// The number of samples in the dataset.
  std::uint64_t size = 0;

  /// The seed for shuffling.
  std::uint64_t seed = 0;

  /// The current epoch, counted from 0.
  std::uint64_t epoch = 0;

  /// How many samples of this epoch all ranks together have received.
  std::uint64_t samples = 0;

  /// Compares all fields.
  bool operator==(const SamplerPosition&) const = default;
};

/// Gives each rank its own part of a dataset, like PyTorch's `DistributedSampler`. All ranks get
/// the same number of batches, of the same sizes. Together, the batches of N ranks are the batch
/// that one process would get with N times the batch size. Copies of a sampler share their
/// position, so give one to the loader and keep one for checkpoints.
class Sampler final : public torch::data::samplers::Sampler<> {
 public:
  /// Makes a sampler for a dataset of `size` samples. Every rank must call it with the same
  /// arguments, or all throw `UsageError`.
  explicit Sampler(std::size_t size, const SamplerOptions& options = {});

  /// Starts the next epoch, unless nothing has been drawn since the last `reset` or `restore`. A
  /// data loader calls it when a loop begins.
  void reset(std::optional<std::size_t> new_size = std::nullopt) override;

  /// Returns the indices of this rank's next batch, or nothing at the end of the epoch.
  /// `batch_size` is the size for one rank.
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;

  /// Returns the number of samples in the dataset.
  [[nodiscard]] std::size_t size() const;

  /// Returns the epoch of the next batch, counted from 0.
  [[nodiscard]] std::uint64_t epoch() const;

  /// Returns the position after the last batch that the program received. A loader's workers draw
  /// further ahead, so this throws `UsageError` if a loader has drawn from a copy of the sampler
  /// and `follow` was not called.
  [[nodiscard]] SamplerPosition position() const;

  /// Continues from a saved position. Call it before the loop begins. It throws `UsageError` if the
  /// position is for a dataset of another size.
  void restore(const SamplerPosition& position);

  /// Tells the sampler the options of its loader, so that it knows how far ahead that draws.
  /// `fsdp::make_data_loader` calls it for you. Workers without `enforce_ordering` throw
  /// `UsageError`.
  void follow(const torch::data::DataLoaderOptions& loader);

  /// Writes `position()` to an archive, for `torch::save`.
  void save(torch::serialize::OutputArchive& archive) const override;

  /// Restores the position that `save` wrote, for `torch::load`.
  void load(torch::serialize::InputArchive& archive) override;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Replaces `torch::data::make_data_loader` for a `Sampler`, so that its position can be saved.
template <typename Dataset>
auto make_data_loader(Dataset dataset, Sampler sampler, torch::data::DataLoaderOptions options) {
  sampler.follow(options);
  return std::make_unique<torch::data::StatelessDataLoader<Dataset, Sampler>>(
      std::move(dataset), std::move(sampler), options);
}

}  // namespace fsdp

#pragma once

#include <fsdp/world.h>
#include <torch/data/dataloader/stateless.h>
#include <torch/data/dataloader_options.h>
#include <torch/data/samplers/base.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace fsdp {

struct SamplerOptions {
  /// A new order each epoch. It depends on `seed` and the epoch alone.
  bool shuffle = true;
  std::uint64_t seed = 0;
  /// Where the ranks can't share an epoch's last samples equally, it repeats its first ones. With
  /// false, it leaves out those that are over. Either way, fewer than there are ranks.
  bool pad = true;
  std::optional<World> world = std::nullopt;
};

/// Where a sampler stands. It means the same on any number of ranks, and with any batch size.
struct SamplerPosition {
  std::uint64_t size = 0;
  std::uint64_t seed = 0;
  std::uint64_t epoch = 0;
  std::uint64_t samples = 0;  ///< Of this epoch, that the ranks have had between them.

  bool operator==(const SamplerPosition&) const = default;
};

/// Gives each rank its own part of a dataset, in equally many batches of equal sizes. The ranks'
/// batches, end to end, are one process's batch of N times the size. Copies share their position,
/// so keep one, and give one to the loader.
class Sampler final : public torch::data::samplers::Sampler<> {
 public:
  /// Every rank must make it, with the same arguments.
  explicit Sampler(std::size_t size, const SamplerOptions& options = {});

  /// A loader calls it when a loop begins. It starts the next epoch, unless nothing has been drawn
  /// since the last call or since `restore`.
  void reset(std::optional<std::size_t> new_size = std::nullopt) override;

  /// `batch_size` is this rank's.
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;

  /// Of the dataset.
  [[nodiscard]] std::size_t size() const;

  /// That of the next batch, counted from 0.
  [[nodiscard]] std::uint64_t epoch() const;

  /// After the last batch that the program got. A loader with workers draws further ahead, so this
  /// throws if one has drawn from a copy and `follow` was not called.
  [[nodiscard]] SamplerPosition position() const;

  /// Call it before the loop begins. Throws if the size differs.
  void restore(const SamplerPosition& position);

  /// Tells it the options of the loader that will draw from it. `make_data_loader` below does.
  void follow(const torch::data::DataLoaderOptions& loader);

  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// `torch::data::make_data_loader`, so that the sampler knows its position.
template <typename Dataset>
auto make_data_loader(Dataset dataset, Sampler sampler, torch::data::DataLoaderOptions options) {
  sampler.follow(options);
  return std::make_unique<torch::data::StatelessDataLoader<Dataset, Sampler>>(
      std::move(dataset), std::move(sampler), options);
}

}  // namespace fsdp

#pragma once

// Helpers for two things that differ from rank to rank: random numbers and metrics.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <fsdp/device_mesh.h>
#include <fsdp/world.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace fsdp {

/// Gives each rank's default generators a different seed, so that noise and dropout differ between
/// ranks, and returns this rank's seed. Call it after the model is built. Without `seed`, it draws
/// one from the CPU generator, so an earlier `torch::manual_seed` still determines the run. It
/// doesn't communicate.
std::uint64_t seed_ranks(std::optional<std::uint64_t> seed = std::nullopt,
                         const World& world = init());

/// Gives the ranks seeds that differ along the axes of `mesh`, and agree along all others. Pass the
/// axes along which the data differs, so that ranks with the same activations drop out the same
/// ones. Every rank must call it, and all go by rank 0's `seed`.
std::uint64_t seed_ranks(const DeviceMesh& mesh, std::optional<std::uint64_t> seed = std::nullopt);

/// While it lives, the default generators' draws differ along the axes of a mesh, as dropout
/// between a column-parallel and a row-parallel layer needs. Afterwards they agree again wherever
/// they did before. Activation checkpointing repeats the same draws. It doesn't communicate.
class ForkedGenerators {
 public:
  /// Forks the generators of the CPU and of the world's device.
  explicit ForkedGenerators(const DeviceMesh& mesh);
  ~ForkedGenerators();
  ForkedGenerators(const ForkedGenerators&) = delete;
  ForkedGenerators& operator=(const ForkedGenerators&) = delete;

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> before_;
};

/// Returns the weighted mean of a value over the ranks, such as a loss weighted by each rank's
/// number of samples. A rank with weight 0 doesn't count, even if its value is NaN. Every rank must
/// call it, and all get the result. A negative weight throws `UsageError`.
double mean_over_ranks(double value, double weight = 1, const World& world = init());

/// Does the same for each element of a tensor, without making the host wait for the device. The
/// result is detached from autograd. It has the tensor's dtype, or double for an integer tensor.
at::Tensor mean_over_ranks(const at::Tensor& value, double weight = 1, const World& world = init());

}  // namespace fsdp

#pragma once

// Two things that differ from rank to rank: random draws and metrics.

#include <ATen/core/Tensor.h>
#include <fsdp/world.h>

#include <cstdint>
#include <optional>

namespace fsdp {

/// Gives each rank's default generators a seed of its own, so that noise and dropout differ. Call
/// it once the model is built. Without `seed`, it goes on from the CPU generator, so an earlier
/// `torch::manual_seed` still decides the run. Returns this rank's seed, and doesn't communicate.
std::uint64_t seed_ranks(std::optional<std::uint64_t> seed = std::nullopt,
                         const World& world = init());

/// The weighted mean over ranks, such as of a loss with each rank's number of samples. A rank with
/// the weight 0 doesn't count, even with a NaN. Every rank must call it, and gets the result.
double mean_over_ranks(double value, double weight = 1, const World& world = init());

/// The same for each element, with no history, and without making the host wait for the device. The
/// result has the value's dtype, or for integers, double.
at::Tensor mean_over_ranks(const at::Tensor& value, double weight = 1, const World& world = init());

}  // namespace fsdp

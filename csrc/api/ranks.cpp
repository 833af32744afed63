#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <fsdp/collectives.h>
#include <fsdp/ranks.h>

#include <array>
#include <cmath>
#include <mutex>

#include "support/fail.h"
#include "support/hash.h"

namespace fsdp {

std::uint64_t seed_ranks(std::optional<std::uint64_t> seed, const World& world) {
  if (!seed) {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::scoped_lock lock(generator.mutex());
    seed = generator.get<at::CPUGeneratorImpl>()->random64();
  }
  // The CPU generator keeps only the low 32 bits, so those must differ.
  const std::uint64_t own = detail::stable_hash(std::array{*seed}) + world.rank();
  at::manual_seed(own);
  return own;
}

at::Tensor mean_over_ranks(const at::Tensor& value, double weight, const World& world) {
  if (!value.defined() || value.is_complex() || !std::isfinite(weight) || weight < 0) {
    detail::fail_on(world.rank(),
                    "mean_over_ranks needs a real tensor and a finite weight of 0 or more; the "
                    "weight is {}",
                    weight);
  }
  const at::Tensor wide = value.detach().to(at::kDouble);
  // The weight goes along a dimension of its own, so that ranks with other shapes are told.
  const at::Tensor terms = weight > 0 ? wide.mul(weight) : wide.clone().zero_();
  const at::Tensor sums = collectives::all_reduce(
      at::cat({terms.unsqueeze(0), terms.new_full(terms.unsqueeze(0).sizes(), weight)}),
      collectives::ReduceOp::Sum, world);
  return sums[0].div(sums[1]).to(value.is_floating_point() ? value.scalar_type() : at::kDouble);
}

double mean_over_ranks(double value, double weight, const World& world) {
  return mean_over_ranks(at::scalar_tensor(value, at::kDouble), weight, world).item<double>();
}

}  // namespace fsdp

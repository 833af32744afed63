#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>
#include <fsdp/collectives.h>
#include <fsdp/ranks.h>

#include <array>
#include <cmath>
#include <mutex>

#include "api/device_mesh.h"
#include "compat/generator.h"
#include "engine/meeting.h"
#include "support/fail.h"
#include "support/hash.h"

namespace fsdp {

namespace {

std::uint64_t draw_seed() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

// The CPU generator keeps only the low 32 bits, so those must differ.
std::uint64_t seed_by_place(std::uint64_t seed, int place) {
  const std::uint64_t own = detail::stable_hash(std::array{seed}) + place;
  at::manual_seed(own);
  return own;
}

}  // namespace

std::uint64_t seed_ranks(std::optional<std::uint64_t> seed, const World& world) {
  return seed_by_place(seed ? *seed : draw_seed(), world.rank());
}

std::uint64_t seed_ranks(const DeviceMesh& mesh, std::optional<std::uint64_t> seed) {
  const detail::Meeting agreed(*mesh.world().engine(),
                               "calling seed_ranks\nalong " + detail::describe_mesh(mesh),
                               {static_cast<std::int64_t>(seed ? *seed : draw_seed())});
  return seed_by_place(agreed.payloads()[0].front(), mesh.rank());
}

ForkedGenerators::ForkedGenerators(const DeviceMesh& mesh) {
  const std::uint64_t key = detail::hash_together(draw_seed(), mesh.rank());
  for (const c10::Device device : {c10::Device(at::kCPU), mesh.world().device()}) {
    const at::Generator& generator = at::globalContext().defaultGenerator(device);
    if (before_.empty() || !device.is_cpu()) {
      before_.emplace_back(generator, compat::generator_state(generator));
      compat::jump(generator, key);
    }
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): each state came from its generator.
ForkedGenerators::~ForkedGenerators() {
  for (const auto& [generator, state] : before_) {
    compat::set_generator_state(generator, state);
  }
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

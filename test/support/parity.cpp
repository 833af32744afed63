#include "support/parity.h"

#include <ATen/CPUGeneratorImpl.h>

#include <unordered_set>

#include "dispatch/shard_ops/row_access.h"

namespace fsdp::test {
namespace {

at::Generator generator_for(int rank, int step) {
  return at::detail::createCPUGenerator((1000 * step) + rank + 1);
}

// Of a sharded tensor that is cut as its parameter, this rank's rows.
const detail::Managed* cut_as_parameter(const Tensor& value) {
  const detail::Managed* const managed = detail::find_sharded(value);
  return managed != nullptr && detail::is_cut_like(value, managed->parameter()) ? managed : nullptr;
}

Tensor copy_of(const Tensor& value) {
  if (const detail::Managed* const managed = cut_as_parameter(value)) {
    detail::RowAccess access;
    access.open(value, *managed, detail::Touch::Read, "a test");
    return detail::rows_of(value).clone();
  }
  if (detail::find_sharded(value) != nullptr) {
    return full_tensor(value);
  }
  return value.defined() ? value.detach().clone() : Tensor();
}

void compare(const Run::Observation& plain, const Run::Observation& sharded, double tolerance) {
  INFO("observation: " << plain.name);
  REQUIRE(sharded.name == plain.name);
  REQUIRE(sharded.value.defined() == plain.value.defined());
  if (!plain.value.defined()) {
    return;
  }
  // An offloaded shard is on the host, where the plain parameter is on the device.
  const Tensor found = sharded.value.cpu();
  Tensor expected = plain.value.to_dense().cpu();
  if (sharded.box) {
    expected = sharded.box->in(expected);
  }
  REQUIRE(sharded.value.sizes() == expected.sizes());
  REQUIRE(sharded.value.scalar_type() == expected.scalar_type());
  if (!torch::allclose(found, expected, tolerance, tolerance)) {
    FAIL("differs by " << (found - expected).abs().max().item<double>());
  }
}

}  // namespace

Tensor batch(int rank, int step, at::IntArrayRef sizes) {
  return torch::randn(sizes, generator_for(rank, step)).to(device(), /*non_blocking=*/true);
}

Tensor token_batch(int rank, int step, at::IntArrayRef sizes, std::int64_t vocabulary) {
  return torch::randint(vocabulary, sizes, generator_for(rank, step), torch::kLong)
      .to(device(), /*non_blocking=*/true);
}

std::vector<Tensor> distinct_parameters(ModuleRef module) {
  std::vector<Tensor> parameters = module->parameters();
  std::unordered_set<const void*> seen;
  std::erase_if(parameters,
                [&](const Tensor& p) { return !seen.insert(p.unsafeGetTensorImpl()).second; });
  return parameters;
}

torch::optim::SGD make_sgd(ModuleRef module) {
  // NOLINTNEXTLINE(modernize-return-braced-init-list): the constructor is explicit.
  return torch::optim::SGD(distinct_parameters(module),
                           torch::optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.01));
}

ShardedModule Run::shard(ModuleRef module, const ShardOptions& options) const {
  if (sharded_) {
    return test::shard(module, options);
  }
  module->to(world().device());
  return {};
}

void Run::shard_children(ModuleRef module, const ShardOptions& options) const {
  if (sharded_) {
    test::shard_children(module, options);
  } else {
    module->to(world().device());
  }
}

Tensor Run::mean(const PerRank& value) {
  std::vector<Tensor> values;
  each([&](int r) { return values.emplace_back(value(r)); });
  return torch::stack(values).mean(0);
}

void Run::each(const PerRank& value) {
  for (int r = 0; r < ranks(); ++r) {
    if (r == rank()) {
      observe("this rank's value", value(r));
    } else if (!sharded_) {
      value(r);
    }
  }
}

void Run::observe(const std::string& name, const Tensor& value) {
  observations_.push_back(
      {.name = name + " (" + std::to_string(observations_.size()) + ")", .value = copy_of(value)});
  if (const auto* const managed = cut_as_parameter(value)) {
    observations_.back().box = managed->parameter().own;
  }
}

void Run::observe(ModuleRef module) {
  for (const auto& item : module->named_parameters()) {
    const detail::Managed* const managed = detail::find_parameter(item.value());
    REQUIRE((managed != nullptr) == sharded_);
    for (const bool gradient : {false, true}) {
      observe((gradient ? "the gradient of " : "") + item.key(),
              gradient ? item->grad() : item.value());
    }
  }
}

void Run::clip(ModuleRef module, double max_norm, double norm_type) {
  observe("the norm", sharded_ ? clip_grad_norm(module, max_norm, norm_type).cpu()
                               : torch::tensor(torch::nn::utils::clip_grad_norm_(
                                     module->parameters(), max_norm, norm_type)));
}

void Run::train(ModuleRef module, torch::optim::Optimizer& optimizer, int steps,
                const std::function<Tensor(int, int)>& loss) {
  for (const int end = step_ + steps; step_ < end; ++step_) {
    optimizer.zero_grad();
    mean([&](int r) { return loss(r, step_); }).backward();
    optimizer.step();
    observe(module);
  }
}

void Run::train(ModuleRef module, int steps, const std::function<Tensor(int, int)>& loss) {
  torch::optim::SGD optimizer = make_sgd(module);
  train(module, optimizer, steps, loss);
}

void check_parity(const std::function<void(Run&)>& program, Precision precision) {
  const DefaultDtype dtype(precision.dtype);
  Run plain(false);
  Run sharded(true);
  for (Run* const run : {&plain, &sharded}) {
    seed(0);
    program(*run);
  }
  REQUIRE_FALSE(plain.observations().empty());
  REQUIRE(sharded.observations().size() == plain.observations().size());
  for (std::size_t i = 0; i < plain.observations().size(); ++i) {
    compare(plain.observations()[i], sharded.observations()[i], precision.tolerance);
  }
}

}  // namespace fsdp::test

#include "module/batch_norms.h"

#include <torch/nn/modules/batchnorm.h>

#include "compat/dispatch.h"
#include "dispatch/sync_batch_norm.h"
#include "module/records.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

// A module of an imported model has no type of its own, but the name of its Python class.
bool is_batch_norm(const torch::nn::Module& module) {
  return module.as<torch::nn::BatchNorm1d>() != nullptr ||
         module.as<torch::nn::BatchNorm2d>() != nullptr ||
         module.as<torch::nn::BatchNorm3d>() != nullptr ||
         (typeid(module) == typeid(torch::nn::Module) &&
          module.name().find("BatchNorm") != std::string::npos);
}

// The running mean of a BatchNorm whose weight is in no unit. Unset for any other module.
std::optional<at::Tensor> mean_that_marks(torch::nn::Module& module,
                                          const std::function<bool(const at::Tensor&)>& is_taken) {
  if (!is_batch_norm(module)) {
    return std::nullopt;
  }
  const auto parameters = module.named_parameters(/*recurse=*/false);
  if (parameters.contains("weight") && is_taken(parameters["weight"])) {
    return std::nullopt;
  }
  const auto buffers = module.named_buffers(/*recurse=*/false);
  return buffers.contains("running_mean") ? buffers["running_mean"] : at::Tensor();
}

}  // namespace

void check_synchronizable(const Roots& roots, const Ignored& ignored, int rank) {
  for_each_module(roots, ignored, [&](torch::nn::Module& module, const std::string& path) {
    const auto mean = mean_that_marks(module, [&](const at::Tensor& weight) {
      return !is_ignored(weight) && !ignored.contains(weight.unsafeGetTensorImpl());
    });
    if (mean && !mean->defined()) {
      fail_on(
          rank,
          "can't synchronize module {}: it has neither a sharded weight nor running statistics, "
          "so its calls can't be seen. Turn on affine or track_running_stats, or put it in "
          "ignored_modules.",
          describe_module(module, path));
    }
  });
}

void synchronize_batch_norms(const std::shared_ptr<Engine>& engine, const Roots& roots) {
  const compat::PlainScope plain;
  for_each_module(roots, {}, [&](torch::nn::Module& module, const std::string& path) {
    // Any of them may be the weight of a functional call.
    for (const at::Tensor& parameter : module.parameters(/*recurse=*/false)) {
      if (const Managed* const managed = find_parameter(parameter)) {
        (*managed->unit)[managed->index].syncs_batch_norm = true;
      }
    }
    if (const auto mean = mean_that_marks(module, &find_parameter)) {
      mark_running_mean(*mean, {engine, path});
    }
  });
}

}  // namespace fsdp::detail

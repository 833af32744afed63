#include "module/batch_norms.h"

#include <torch/nn/modules/batchnorm.h>

#include "compat/dispatch.h"
#include "dispatch/sync_batch_norm.h"
#include "module/records.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

// The running mean of a stock BatchNorm whose weight is in no unit. Unset for any other module.
std::optional<at::Tensor> mean_that_marks(torch::nn::Module& module,
                                          const std::function<bool(const at::Tensor&)>& is_taken) {
  std::optional<at::Tensor> mean;
  const auto look = [&](const auto* norm) {
    if (norm != nullptr && !(norm->weight.defined() && is_taken(norm->weight))) {
      mean = norm->running_mean;
    }
  };
  look(module.as<torch::nn::BatchNorm1d>());
  look(module.as<torch::nn::BatchNorm2d>());
  look(module.as<torch::nn::BatchNorm3d>());
  return mean;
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

// LibTorch tells nobody when its profiler starts or stops. See compat/interpose.h.

#include <torch/csrc/autograd/profiler_kineto.h>

#include "compat/interpose.h"
#include "compat/storage.h"

namespace torch::autograd::profiler {

void enableProfiler(const torch::profiler::impl::ProfilerConfig& config,
                    const std::set<torch::profiler::impl::ActivityType>& activities,
                    const std::unordered_set<at::RecordScope>& scopes) {
  static const auto original = fsdp::compat::original_of(&enableProfiler);
  original(config, activities, scopes);
  fsdp::compat::follow_profiler();
}

std::unique_ptr<ProfilerResult> disableProfiler() {
  static const auto original = fsdp::compat::original_of(&disableProfiler);
  std::unique_ptr<ProfilerResult> result = original();
  fsdp::compat::follow_profiler();
  return result;
}

}  // namespace torch::autograd::profiler

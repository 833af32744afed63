// LibTorch functions that give libfsdp no notice. The dynamic linker takes these definitions if
// libfsdp comes first, as its CMake target sees to, and they call LibTorch's. No weight and no file
// depends on them: they bring an error forward, save memory, or keep a profile whole.

#include <torch/csrc/autograd/profiler_kineto.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/output-archive.h>

#include "compat/interpose.h"
#include "compat/storage.h"
#include "dispatch/saving.h"
#include "state/optim/adapters.h"

// An archive is filled before its file is opened, so a gather that fails here leaves that whole.
namespace torch::serialize {

void OutputArchive::write(const std::string& key, const Tensor& tensor, bool is_buffer) {
  using Write = void (OutputArchive::*)(const std::string&, const Tensor&, bool);
  static const Write original =
      fsdp::compat::original_of(static_cast<Write>(&OutputArchive::write));
  fsdp::detail::show_for_saving(tensor);
  (this->*original)(key, tensor, is_buffer);
}

void OutputArchive::write(const std::string& key, const c10::IValue& ivalue) {
  using Write = void (OutputArchive::*)(const std::string&, const c10::IValue&);
  static const Write original =
      fsdp::compat::original_of(static_cast<Write>(&OutputArchive::write));
  ivalue.visit([](const c10::IValue& part) {
    if (part.isTensor()) {
      fsdp::detail::show_for_saving(part.toTensor());
    }
    return false;
  });
  (this->*original)(key, ivalue);
}

}  // namespace torch::serialize

namespace torch::optim {

// Every rank has just loaded the whole state.
serialize::InputArchive& operator>>(serialize::InputArchive& archive, Optimizer& optimizer) {
  using Function = serialize::InputArchive&(serialize::InputArchive&, Optimizer&);
  static const auto original = fsdp::compat::original_of<Function>(&operator>>);
  original(archive, optimizer);
  if (fsdp::detail::has_adapter(optimizer)) {
    fsdp::detail::cut_whole_state(optimizer);
  }
  return archive;
}

}  // namespace torch::optim

namespace torch::autograd::profiler {

void enableProfiler(const torch::profiler::impl::ProfilerConfig& config,
                    const std::set<torch::profiler::impl::ActivityType>& activities,
                    const std::unordered_set<at::RecordScope>& scopes) {
  static const auto original = fsdp::compat::original_of(&enableProfiler);
  fsdp::compat::follow_profiler([&] { original(config, activities, scopes); });
}

std::unique_ptr<ProfilerResult> disableProfiler() {
  static const auto original = fsdp::compat::original_of(&disableProfiler);
  std::unique_ptr<ProfilerResult> result;
  fsdp::compat::follow_profiler([&] { result = original(); });
  return result;
}

}  // namespace torch::autograd::profiler

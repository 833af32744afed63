// LibTorch functions that go wrong on a shard before they issue any operator: they compute from its
// shape, or empty the file that they would write. libfsdp's definitions come first, and call
// LibTorch's. In a program that links the two the other way round, the trap refuses what is left.

#include <fsdp/local_scope.h>
#include <torch/nn/init.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/output-archive.h>

#include "compat/interpose.h"
#include "runtime/handle_write.h"
#include "runtime/shard_ops/rows.h"
#include "runtime/trap.h"
#include "support/fail.h"

namespace {

template <auto kInitializer, typename... Arguments>
at::Tensor initialize_whole(at::Tensor tensor, const Arguments&... arguments) {
  static const auto original = fsdp::compat::original_of(kInitializer);
  const fsdp::detail::Managed* const managed = fsdp::detail::find_by_storage(tensor);
  const c10::NoGradGuard no_grad;
  const at::Tensor handle = managed != nullptr && !fsdp::LocalScope::is_active()
                                ? fsdp::detail::handle_like(tensor, *managed)
                                : at::Tensor();
  original(handle.defined() ? handle : tensor, arguments...);
  if (managed != nullptr && managed->role == fsdp::detail::Role::Replicated) {
    fsdp::detail::share_random_fill(*managed);  // Some draw into a tensor of their own.
  }
  return tensor;
}

void refuse_to_save_shards(const std::vector<at::Tensor>& parameters) {
  for (const at::Tensor& parameter : parameters) {
    if (const fsdp::detail::Managed* const managed = fsdp::detail::find_by_storage(parameter)) {
      fsdp::detail::refuse_to_save_rows(*managed);
    }
  }
}

}  // namespace

namespace torch::serialize {

// An archive is filled before its file is opened.
void OutputArchive::write(const std::string& key, const Tensor& tensor, bool is_buffer) {
  using Write = void (OutputArchive::*)(const std::string&, const Tensor&, bool);
  static const Write original =
      fsdp::compat::original_of(static_cast<Write>(&OutputArchive::write));
  refuse_to_save_shards({tensor});
  (this->*original)(key, tensor, is_buffer);
}

void OutputArchive::write(const std::string& key, const c10::IValue& ivalue) {
  using Write = void (OutputArchive::*)(const std::string&, const c10::IValue&);
  static const Write original =
      fsdp::compat::original_of(static_cast<Write>(&OutputArchive::write));
  ivalue.visit([](const c10::IValue& part) {
    if (part.isTensor()) {
      refuse_to_save_shards({part.toTensor()});
    }
    return false;
  });
  (this->*original)(key, ivalue);
}

}  // namespace torch::serialize

namespace torch::nn {
namespace init {

Tensor dirac_(Tensor tensor) {
  return initialize_whole<&dirac_>(std::move(tensor));
}

Tensor eye_(Tensor matrix) {
  return initialize_whole<&eye_>(std::move(matrix));
}

Tensor orthogonal_(Tensor tensor, double gain) {
  return initialize_whole<&orthogonal_>(std::move(tensor), gain);
}

Tensor sparse_(Tensor tensor, double sparsity, double std) {
  return initialize_whole<&sparse_>(std::move(tensor), sparsity, std);
}

Tensor kaiming_normal_(Tensor tensor, double a, FanModeType mode, NonlinearityType nonlinearity) {
  return initialize_whole<&kaiming_normal_>(std::move(tensor), a, mode, nonlinearity);
}

Tensor kaiming_uniform_(Tensor tensor, double a, FanModeType mode, NonlinearityType nonlinearity) {
  return initialize_whole<&kaiming_uniform_>(std::move(tensor), a, mode, nonlinearity);
}

Tensor xavier_normal_(Tensor tensor, double gain) {
  return initialize_whole<&xavier_normal_>(std::move(tensor), gain);
}

Tensor xavier_uniform_(Tensor tensor, double gain) {
  return initialize_whole<&xavier_uniform_>(std::move(tensor), gain);
}

}  // namespace init

serialize::OutputArchive& operator<<(serialize::OutputArchive& archive,
                                     const std::shared_ptr<Module>& module) {
  using Function = serialize::OutputArchive&(serialize::OutputArchive&, decltype(module));
  static const auto original = fsdp::compat::original_of<Function>(&operator<<);
  refuse_to_save_shards(module ? module->parameters() : std::vector<Tensor>());
  return original(archive, module);
}

}  // namespace torch::nn

namespace torch::optim {

serialize::OutputArchive& operator<<(serialize::OutputArchive& archive,
                                     const Optimizer& optimizer) {
  using Function = serialize::OutputArchive&(serialize::OutputArchive&, const Optimizer&);
  static const auto original = fsdp::compat::original_of<Function>(&operator<<);
  for (const OptimizerParamGroup& group : optimizer.param_groups()) {
    refuse_to_save_shards(group.params());
  }
  return original(archive, optimizer);
}

// It would work, but with the whole state on every rank, and a gather for each operator.
serialize::InputArchive& operator>>(serialize::InputArchive& archive, Optimizer& optimizer) {
  using Function = serialize::InputArchive&(serialize::InputArchive&, Optimizer&);
  static const auto original = fsdp::compat::original_of<Function>(&operator>>);
  for (const OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const Tensor& parameter : group.params()) {
      const fsdp::detail::Managed* const managed = fsdp::detail::find_by_storage(parameter);
      if (managed != nullptr && managed->is_partial() && managed->engine->size() > 1) {
        fsdp::detail::fail_on(managed->engine->rank(),
                              "torch::load would give every rank the whole optimizer state of {}. "
                              "On every rank, call fsdp::import_archive.",
                              managed->describe());
      }
    }
  }
  return original(archive, optimizer);
}

}  // namespace torch::optim

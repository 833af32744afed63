#include "state/checkpoint/subjects.h"

#include <ATen/Context.h>

namespace fsdp::detail {

Subjects::Subjects(const TrainingState& state, const char* caller, Intent intent) {
  if (state.models.empty()) {
    fail("{} was given no model", caller);
  }
  for (const auto& [name, module] : state.models) {
    const ModelState& model = models[name] = any_model_state(*module, caller, intent);
    for (const Item& item : model.items) {
      require_dense(item, caller);
    }
    if (engine && model.engine && model.engine != engine) {
      fail("{}: model '{}' is sharded in another world than those before it", caller, name);
    }
    engine = engine ? engine : model.engine;
    description += fmt::format("\na model '{}'{}", name, model.description);
  }
  for (const auto& [name, optimizer] : state.optimizers) {
    description += fmt::format("\nan optimizer '{}'", name);
  }
  for (const auto& [name, generator] : state.generators) {
    if (!generator.defined()) {
      fail("{}: generator '{}' is undefined", caller, name);
    }
    description += fmt::format("\na generator '{}'", name);
  }
  for (const auto& [name, sampler] : state.samplers) {
    description += fmt::format("\na sampler '{}'", name);
  }
}

OptimizerView::Models Subjects::for_optimizers() const {
  OptimizerView::Models result;
  for (const auto& [name, model] : models) {
    result[name] = &model;
  }
  return result;
}

TrainingState state_of(ModuleRef module) {
  return {.models = {{"", module}}};
}

TrainingState state_of(ModuleRef module, torch::optim::Optimizer& optimizer) {
  return {.models = {{"", module}}, .optimizers = {{"", optimizer}}};
}

std::map<std::string, at::Generator> generators_of(const TrainingState& state, c10::Device device) {
  std::map<std::string, at::Generator> generators;
  for (const c10::Device each : {c10::Device(at::kCPU), device}) {
    generators[c10::DeviceTypeName(each.type(), /*lower_case=*/true)] =
        at::globalContext().defaultGenerator(each);
  }
  for (const auto& [name, generator] : state.generators) {
    generators[std::string(kUserGenerator) + name] = generator;
  }
  return generators;
}

std::string_view bytes_in(const at::Tensor& contiguous) {
  return {static_cast<const char*>(contiguous.const_data_ptr()), contiguous.nbytes()};
}

std::string value_tensor_name(const std::string& key) {
  return "libfsdp.values." + key;
}

std::string rank_value_key(const std::string& key) {
  return "values." + key;
}

std::string generator_key(const std::string& generator) {
  return "generators." + generator;
}

}  // namespace fsdp::detail

#pragma once

#include <fsdp/checkpoint.h>

#include <map>
#include <memory>
#include <string>

#include "state/optim/optimizer_view.h"

namespace fsdp::detail {

/// The models of a TrainingState, looked through.
struct Subjects {
  /// Throws if there are none, or they are of several worlds.
  Subjects(const TrainingState& state, const char* caller, Intent intent = Intent::Read);

  [[nodiscard]] OptimizerView::Models for_optimizers() const;

  std::map<std::string, ModelState> models;
  std::shared_ptr<Engine> engine;  ///< Null if all are plain.
  std::string description;         ///< For the meeting's purpose.
};

// For the short forms.
TrainingState state_of(ModuleRef module);
TrainingState state_of(ModuleRef module, torch::optim::Optimizer& optimizer);

/// The default generators, and the state's own as `user.<name>`.
std::map<std::string, at::Generator> generators_of(const TrainingState& state, c10::Device device);

inline constexpr std::string_view kUserGenerator = "user.";

std::string_view bytes_in(const at::Tensor& contiguous);

/// The name of a tensor among the values.
std::string value_tensor_name(const std::string& key);

// For `own_tensor_name`.
std::string rank_value_key(const std::string& key);
std::string generator_key(const std::string& generator);

}  // namespace fsdp::detail

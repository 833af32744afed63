#pragma once

#include <fsdp/optimizer_adapter.h>
#include <fsdp/optimizer_state.h>

#include <map>
#include <string>
#include <vector>

#include "state/model_state.h"
#include "state/peers.h"

namespace fsdp::detail {

/// This rank's optimizer, under the names of the models' parameters. It doesn't communicate.
class OptimizerView {
 public:
  /// By their names, which go in front of the parameters'. They must outlive the view.
  using Models = std::map<std::string, const ModelState*>;

  /// Throws if the optimizer has no adapter, or holds a tensor that is not the models'.
  OptimizerView(torch::optim::Optimizer& optimizer, const Models& models);

  [[nodiscard]] const OptimizerAdapter& adapter() const { return adapter_; }
  [[nodiscard]] torch::optim::Optimizer& optimizer() const { return *optimizer_; }

  /// Any of the models' parameters, held by the optimizer or not. Null for an unknown name.
  [[nodiscard]] const Item* parameter(const std::string& name) const;

  /// The number of the group of each parameter that the optimizer holds.
  [[nodiscard]] const std::map<std::string, std::size_t>& held() const { return held_; }

  /// With no scalar fields.
  [[nodiscard]] OptimizerOutline outline() const;

  [[nodiscard]] Fields options(std::size_t group) const;
  /// Empty if the parameter has no state.
  [[nodiscard]] Fields state(const std::string& name) const;

 private:
  torch::optim::Optimizer* optimizer_;
  OptimizerAdapter adapter_;
  std::map<std::string, const Item*> parameters_;
  std::map<std::string, std::size_t> held_;
  std::vector<std::vector<std::string>> groups_;
};

/// A number as a zero-dim tensor.
at::Tensor tensor_of_field(const Field& field);

/// From `<parameter>.<field>` to its two parts.
std::pair<std::string, std::string> split_key(const std::string& key);

Json json_of(const OptimizerOutline& outline);
OptimizerOutline outline_in(const Json& json);

/// Every rank's groups as one, since a rank may leave out its empty shards. Throws on every rank if
/// they contradict each other.
OptimizerOutline merge_outlines(Peers& peers, const OptimizerOutline& own);

}  // namespace fsdp::detail

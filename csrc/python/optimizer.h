#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "python/bindings.h"
#include "state/optim/adapters.h"

namespace fsdp::python {

/// A Python optimizer's groups and state, for the length of one save or load. It never steps.
class OptimizerMirror final : public detail::DescribedOptimizer {
 public:
  using State = std::map<std::string, at::Tensor>;

  explicit OptimizerMirror(std::string type);

  /// Each parameter has a state. For a load, they are all to be empty.
  void add_group(const std::vector<at::Tensor>& parameters, const py::dict& options,
                 const std::vector<State>& states);

  /// Each group's options, and its parameters' states: None if a load has left one alone.
  [[nodiscard]] py::list groups() const;

  [[nodiscard]] detail::OptimizerAdapter adapter() const override;
  at::Tensor step(LossClosure /*closure*/) override { return {}; }

 private:
  std::string type_;
  std::shared_ptr<std::set<std::string>> fields_ = std::make_shared<std::set<std::string>>();
};

}  // namespace fsdp::python

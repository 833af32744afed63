#include "python/optimizer.h"

#include "python/values.h"
#include "support/fail.h"

namespace fsdp::python {
namespace {

struct OptionTable final : torch::optim::OptimizerOptions {
  [[nodiscard]] std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<OptionTable>(*this);
  }
  Values values;
};

struct StateTable final : torch::optim::OptimizerParamState {
  OptimizerMirror::State tensors;
  bool is_loaded = true;
};

}  // namespace

OptimizerMirror::OptimizerMirror(std::string type)
    : DescribedOptimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                         std::make_unique<OptionTable>()),
      type_(std::move(type)) {}

void OptimizerMirror::add_group(const std::vector<at::Tensor>& parameters, const py::dict& options,
                                const std::vector<State>& states) {
  auto table = std::make_unique<OptionTable>();
  table->values = values_of(options);
  param_groups_.emplace_back(parameters, std::move(table));
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    auto state = std::make_unique<StateTable>();
    state->tensors = states.at(i);
    state->is_loaded = false;
    for (const auto& [field, tensor] : state->tensors) {
      if (field.empty() || field.find('.') != std::string::npos) {
        detail::fail("field '{}' of {}'s state must have a name without a dot", field, type_);
      }
      fields_->insert(field);
    }
    state_[parameters[i].unsafeGetTensorImpl()] = std::move(state);
  }
}

py::list OptimizerMirror::groups() const {
  py::list groups;
  for (const torch::optim::OptimizerParamGroup& group : param_groups_) {
    std::vector<std::optional<State>> states;
    for (const at::Tensor& parameter : group.params()) {
      const auto found = state_.find(parameter.unsafeGetTensorImpl());
      StateTable state =
          found == state_.end() ? StateTable() : dynamic_cast<StateTable&>(*found->second);
      std::erase_if(state.tensors, [](const auto& entry) { return !entry.second.defined(); });
      states.push_back(state.is_loaded ? std::optional(state.tensors) : std::nullopt);
    }
    groups.append(
        py::make_tuple(table_of(dynamic_cast<const OptionTable&>(group.options()).values), states));
  }
  return groups;
}

detail::OptimizerAdapter OptimizerMirror::adapter() const {
  auto adapter = detail::make_adapter<OptionTable, StateTable>(
      type_, [](OptionTable& /*options*/) { return Fields(); },
      [names = fields_](StateTable& state) {
        Fields fields;
        for (const std::string& name : *names) {
          fields[name] = &state.tensors[name];
        }
        return fields;
      });
  adapter.option_table = [](torch::optim::OptimizerOptions& options) -> Values& {
    return dynamic_cast<OptionTable&>(options).values;
  };
  adapter.add_field = [names = fields_](const std::string& name) { names->insert(name); };
  return adapter;
}

void bind_optimizer(py::module_& module) {
  py::class_<OptimizerMirror>(module, "Optimizer")
      .def(py::init<std::string>())
      .def("add_group", &OptimizerMirror::add_group)
      .def("groups", &OptimizerMirror::groups);
}

}  // namespace fsdp::python

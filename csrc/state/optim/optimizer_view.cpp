#include "state/optim/optimizer_view.h"

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <unordered_map>

#include "state/files/manifest.h"
#include "state/optim/adapters.h"
#include "state/values.h"

namespace fsdp::detail {
namespace {

[[noreturn]] void refuse_stranger(const at::Tensor& tensor, std::size_t group) {
  const Managed* const managed = find_parameter(tensor);
  if (managed != nullptr && managed->role == Role::Handle) {
    fail(
        "the optimizer holds the member tensor of '{}', not its shard. Build it after fully_shard, "
        "or call fsdp::rebind_optimizer.",
        managed->name());
  }
  fail(
      "group {} of the optimizer holds {}, which is no parameter of the model. Pass every model "
      "that it trains, in a {}.",
      group,
      managed != nullptr ? "'" + managed->name() + "'" : "a " + TensorType::of(tensor).text(),
      by_language("TrainingState", "dict"));
}

c10::IValue value_of_option(const std::string& name, const Field& field) {
  return std::visit(
      [&]<typename Type>(Type* value) -> c10::IValue {
        if constexpr (std::is_same_v<Type, at::Tensor>) {
          fail("the optimizer's option '{}' is a tensor; expected a number, a pair or a bool",
               name);
        } else {
          return *value;
        }
      },
      field);
}

void require_same_settings(const OptimizerOutline& first, const OptimizerOutline& other, int rank) {
  if (first.type != other.type || first.param_groups.size() != other.param_groups.size()) {
    fail("the ranks' optimizers differ: rank 0 has {} with {} group(s), and rank {} has {} with {}",
         first.type, first.param_groups.size(), rank, other.type, other.param_groups.size());
  }
  for (std::size_t group = 0; group < first.param_groups.size(); ++group) {
    const Json ours = encode_values(first.param_groups[group].options);
    const Json theirs = encode_values(other.param_groups[group].options);
    for (const auto& [name, value] : object_in(ours)) {
      if (const Json found = theirs.value(name, Json()); found != value) {
        fail("option '{}' of the optimizer's group {} is {} on rank 0, but {} on rank {}", name,
             group, value.dump(), found.dump(), rank);
      }
    }
  }
}

}  // namespace

OptimizerView::OptimizerView(torch::optim::Optimizer& optimizer, const Models& models)
    : optimizer_(&optimizer), adapter_(adapter_for(optimizer)) {
  std::unordered_map<const c10::TensorImpl*, std::string> names;
  bool sharded = false;
  for (const auto& [prefix, model] : models) {
    sharded |= model->engine != nullptr;
    for (const Item& item : model->items) {
      const std::string name = model_tensor_name(prefix, item.name);
      if (names.emplace(item.tensor.unsafeGetTensorImpl(), name).second) {
        parameters_[name] = &item;
      }
    }
  }
  for (const auto& group : optimizer.param_groups()) {
    const std::size_t number = groups_.size();
    groups_.emplace_back();
    for (const at::Tensor& tensor : group.params()) {
      const auto name = names.find(tensor.unsafeGetTensorImpl());
      if (name == names.end()) {
        refuse_stranger(tensor, number);
      }
      if (sharded && tensor.requires_grad() && find_parameter(tensor) == nullptr &&
          !is_ignored(tensor)) {
        fail("the optimizer trains '{}', which is in no unit. Call fully_shard on its model.",
             name->second);
      }
      if (held_.emplace(name->second, number).second) {  // `parameters()` repeats a tied one.
        groups_.back().push_back(name->second);
      }
    }
  }
}

const Item* OptimizerView::parameter(const std::string& name) const {
  const auto found = parameters_.find(name);
  return found == parameters_.end() ? nullptr : found->second;
}

Fields OptimizerView::options(std::size_t group) const {
  return adapter_.options(optimizer_->param_groups()[group].options());
}

Fields OptimizerView::state(const std::string& name) const {
  const auto found = optimizer_->state().find(parameter(name)->tensor.unsafeGetTensorImpl());
  return found == optimizer_->state().end() || !found->second ? Fields()
                                                              : adapter_.state(*found->second);
}

OptimizerOutline OptimizerView::outline() const {
  OptimizerOutline outline{.type = adapter_.type, .param_groups = {}, .scalar_fields = {}};
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    Values values = adapter_.option_table
                        ? adapter_.option_table(optimizer_->param_groups()[group].options())
                        : Values();
    for (const auto& [name, field] : options(group)) {
      values[name] = value_of_option(name, field);
    }
    outline.param_groups.push_back({.params = groups_[group], .options = std::move(values)});
  }
  return outline;
}

at::Tensor tensor_of_field(const Field& field) {
  return std::visit(
      []<typename Type>(Type* value) {
        if constexpr (std::is_same_v<Type, at::Tensor>) {
          return *value;
        } else if constexpr (std::is_arithmetic_v<Type>) {
          return at::scalar_tensor(*value, c10::CppTypeToScalarType<Type>::value);
        } else {
          return at::Tensor();  // No adapter has such state.
        }
      },
      field);
}

std::pair<std::string, std::string> split_key(const std::string& key) {
  const std::size_t dot = key.rfind('.');
  return {key.substr(0, dot), dot == std::string::npos ? "" : key.substr(dot + 1)};
}

Json json_of(const OptimizerOutline& outline) {
  Json groups = Json::array();
  for (const auto& [params, options] : outline.param_groups) {
    groups.push_back({{"params", params}, {"options", encode_values(options)}});
  }
  return {{"type", outline.type},
          {"param_groups", std::move(groups)},
          {"scalar_fields", outline.scalar_fields}};
}

OptimizerOutline outline_in(const Json& json) {
  OptimizerOutline outline{.type = json.at("type").get<std::string>(),
                           .param_groups = {},
                           .scalar_fields = json.at("scalar_fields").get<std::set<std::string>>()};
  for (const Json& group : list_in(json.at("param_groups"))) {
    outline.param_groups.push_back({.params = group.at("params").get<std::vector<std::string>>(),
                                    .options = decode_values(group.at("options"))});
  }
  return outline;
}

OptimizerOutline merge_outlines(Peers& peers, const OptimizerOutline& own) {
  const auto texts = peers.distinct(json_of(own).dump());
  OptimizerOutline merged = outline_in(Json::parse(texts.front().second));
  std::map<std::string, std::size_t> group_of;
  for (OptimizerOutline::Group& group : merged.param_groups) {
    group.params.clear();
  }
  for (const auto& [rank, text] : texts) {
    const OptimizerOutline other = outline_in(Json::parse(text));
    require_same_settings(merged, other, rank);
    for (std::size_t group = 0; group < other.param_groups.size(); ++group) {
      for (const std::string& name : other.param_groups[group].params) {
        const auto [known, first] = group_of.emplace(name, group);
        if (first) {
          merged.param_groups[group].params.push_back(name);
        } else if (known->second != group) {
          fail("'{}' is in the optimizer's group {} on rank {}, but in group {} on another", name,
               group, rank, known->second);
        }
      }
    }
  }
  return merged;
}

}  // namespace fsdp::detail

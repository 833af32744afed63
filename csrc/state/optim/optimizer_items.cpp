#include "state/optim/optimizer_items.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <cstring>
#include <limits>

namespace fsdp::detail {
namespace {

using Bits = std::int64_t;

// What ranks tell each other of one field of one parameter.
struct FieldForm {
  bool scalar = false;
  TensorType type;

  [[nodiscard]] std::string text() const { return (scalar ? "a scalar " : "") + type.text(); }
  bool operator==(const FieldForm&) const = default;
};

struct OwnState {
  std::map<std::string, FieldForm> forms;
  std::map<std::string, at::Tensor> tensors;
};

FieldForm form_of(const std::string& key, const at::Tensor& tensor, bool is_number,
                  const Item& parameter) {
  FieldForm form{.scalar = is_number, .type = TensorType::of(tensor)};
  const bool dense = tensor.layout() == at::kStrided;
  if (dense && parameter.is_cut() && tensor.sizes() == parameter.local_sizes()) {
    form.type.sizes = parameter.type.sizes;
  } else if (dense && parameter.is_cut() && tensor.dim() == 0 && tensor.nbytes() <= sizeof(Bits)) {
    form.scalar = true;
  } else if (!dense || parameter.is_cut() ||
             (tensor.dim() > 0 && tensor.sizes() != parameter.type.sizes)) {
    fail(
        "the optimizer's '{}' is {}, which is neither a scalar nor dense with the shard's shape "
        "{}. "
        "Only element-wise optimizers can be right on shards.",
        key, form.type.text(), c10::str(at::IntArrayRef(parameter.local_sizes())));
  }
  return form;
}

OwnState look_at(const OptimizerView& view) {
  OwnState own;
  for (const auto& [name, group] : view.held()) {
    for (const auto& [field, slot] : view.state(name)) {
      if (const at::Tensor tensor = tensor_of_field(slot); tensor.defined()) {
        const std::string key = fmt::format("{}.{}", name, field);
        await_if_deferred(tensor);
        own.forms[key] =
            form_of(key, tensor, !std::holds_alternative<at::Tensor*>(slot), *view.parameter(name));
        own.tensors[key] = tensor;
      }
    }
  }
  return own;
}

std::map<std::string, FieldForm> merge_forms(Team& team,
                                             const std::map<std::string, FieldForm>& own) {
  Json json = Json::object();
  for (const auto& [key, form] : own) {
    json[key] = {form.scalar, static_cast<int>(form.type.dtype), form.type.sizes};
  }
  std::map<std::string, FieldForm> merged;
  for (const auto& [rank, text] : team.distinct(json.dump())) {
    const Json theirs = Json::parse(text);
    for (const auto& [key, entry] : object_in(theirs)) {
      const FieldForm form{.scalar = entry[0].get<bool>(),
                           .type = {static_cast<at::ScalarType>(entry[1].get<int>()), entry[2]}};
      if (const FieldForm& known = merged.emplace(key, form).first->second; known != form) {
        fail("the optimizer's '{}' is {} on rank {}, but {} on another", key, form.text(), rank,
             known.text());
      }
    }
  }
  return merged;
}

at::Tensor scalar_from(Bits bits, at::ScalarType dtype) {
  at::Tensor scalar = at::empty({}, dtype);
  std::memcpy(scalar.mutable_data_ptr(), &bits, scalar.nbytes());
  return scalar;
}

// The maximum of the bits and of their complement tells both the value and whether the ranks that
// have one agree.
void agree_on_scalars(Session& session, std::vector<Item>& scalars) {
  if (scalars.empty()) {
    return;
  }
  Tensors held;
  for (const Item& item : scalars) {
    if (item.local.defined()) {
      held.push_back(item.local);
    }
  }
  held = read_scalars(held);
  at::Tensor extremes =
      at::full({std::ssize(scalars), 2}, std::numeric_limits<Bits>::min(), at::kLong);
  auto next = held.begin();
  for (std::size_t i = 0; i < scalars.size(); ++i) {
    if (scalars[i].local.defined()) {
      Bits bits = 0;
      std::memcpy(&bits, next->const_data_ptr(), next->nbytes());
      ++next;
      extremes.mutable_data_ptr<Bits>()[2 * i] = bits;
      extremes.mutable_data_ptr<Bits>()[(2 * i) + 1] = -1 - bits;
    }
  }
  extremes = extremes.to(session.device());
  session.meeting().all_reduce(extremes, c10d::ReduceOp::MAX);
  extremes = extremes.cpu();
  for (std::size_t i = 0; i < scalars.size(); ++i) {
    const Bits highest = extremes.const_data_ptr<Bits>()[2 * i];
    const Bits lowest = -1 - extremes.const_data_ptr<Bits>()[(2 * i) + 1];
    Item& item = scalars[i];
    item.local = scalar_from(highest, item.type.dtype);
    if (lowest != highest) {
      fail(
          "the ranks disagree on the optimizer's '{}': it is {} on one and {} on another. Every "
          "rank must take the same steps, and a scalar can't depend on a rank's rows.",
          item.name, c10::str(scalar_from(lowest, item.type.dtype).item()),
          c10::str(item.local.item()));
    }
  }
}

}  // namespace

OptimizerItems collect_optimizer(Session& session, torch::optim::Optimizer& optimizer,
                                 const OptimizerView::Models& models) {
  std::unique_ptr<OptimizerView> view;
  OwnState own;
  OptimizerItems result;
  session.team().together([&] {
    view = std::make_unique<OptimizerView>(optimizer, models);
    result.outline = view->outline();
    own = look_at(*view);
  });
  result.outline = merge_outlines(session.team(), result.outline);
  for (const auto& [key, form] : merge_forms(session.team(), own.forms)) {
    const auto [name, field] = split_key(key);
    const Item& parameter = *view->parameter(name);
    (form.scalar ? result.scalars : result.tensors)
        .push_back({.name = key,
                    .type = form.type,
                    .local = own.tensors[key],
                    .unit = form.scalar ? nullptr : parameter.unit,
                    .index = parameter.index,
                    .field = field});
    if (form.scalar) {
      result.outline.scalar_fields.insert(field);
    }
  }
  agree_on_scalars(session, result.scalars);
  return result;
}

}  // namespace fsdp::detail

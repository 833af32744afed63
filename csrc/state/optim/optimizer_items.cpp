#include "state/optim/optimizer_items.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <cstring>
#include <limits>

#include "param/rows.h"

namespace fsdp::detail {
namespace {

using Bits = std::int64_t;

// What ranks tell each other of one field of one parameter.
struct FieldForm {
  enum class Kind : std::uint8_t { Scalar, Cut, Whole };

  Kind kind = Kind::Whole;
  TensorType type;

  [[nodiscard]] std::string text() const {
    return (kind == Kind::Scalar ? "a scalar " : "") + type.text();
  }
  bool operator==(const FieldForm&) const = default;
};

struct HeldState {
  std::map<std::string, FieldForm> forms;
  std::map<std::string, at::Tensor> tensors;
};

// State that is plain though it has the parameter's shape, as after `torch::load`, is cut here.
void add_field(HeldState& own, const std::string& key, at::Tensor tensor, bool is_number,
               const Item& parameter, bool is_stock) {
  using Kind = FieldForm::Kind;
  FieldForm form{.type = TensorType::of(tensor)};
  const Managed* const shard = find_sharded(parameter.tensor);
  if (shard != nullptr && is_cut_like(tensor, shard->parameter())) {
    form.kind = Kind::Cut;
    tensor = Item::of(key, tensor).local;
  } else if (tensor.layout() != at::kStrided || find_by_storage(tensor) != nullptr) {
    fail(
        "the optimizer's '{}' is sparse, or is sharded otherwise than its parameter. Keep a dense "
        "copy from fsdp::full_tensor.",
        key);
  } else if (is_number || (shard != nullptr && !is_stock && tensor.dim() == 0 &&
                           tensor.nbytes() <= sizeof(Bits))) {
    form.kind = Kind::Scalar;
  } else if (shard != nullptr && shard->parameter().can_cut(tensor.sizes(), tensor.scalar_type())) {
    form.kind = Kind::Cut;
    tensor = own_rows_of(tensor, *shard);
  }
  own.forms[key] = form;
  own.tensors[key] = tensor;
}

HeldState look_at(const OptimizerView& view) {
  HeldState own;
  for (const auto& [name, group] : view.held()) {
    for (const auto& [field, slot] : view.state(name)) {
      if (const at::Tensor tensor = tensor_of_field(slot); tensor.defined()) {
        wait_for_values(tensor);
        add_field(own, fmt::format("{}.{}", name, field), tensor,
                  !std::holds_alternative<at::Tensor*>(slot), *view.parameter(name),
                  view.adapter().is_stock);
      }
    }
  }
  return own;
}

std::map<std::string, FieldForm> merge_forms(Peers& peers,
                                             const std::map<std::string, FieldForm>& own) {
  Json json = Json::object();
  for (const auto& [key, form] : own) {
    json[key] = {form.kind, static_cast<int>(form.type.dtype), form.type.sizes};
  }
  std::map<std::string, FieldForm> merged;
  for (const auto& [rank, text] : peers.distinct(json.dump())) {
    const Json theirs = Json::parse(text);
    for (const auto& [key, entry] : object_in(theirs)) {
      const FieldForm form{.kind = entry[0].get<FieldForm::Kind>(),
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
  HeldState own;
  OptimizerItems result;
  session.peers().together([&] {
    view = std::make_unique<OptimizerView>(optimizer, models);
    result.outline = view->outline();
    own = look_at(*view);
  });
  result.outline = merge_outlines(session.peers(), result.outline);
  for (const auto& [key, form] : merge_forms(session.peers(), own.forms)) {
    const auto [name, field] = split_key(key);
    const Item& parameter = *view->parameter(name);
    const bool is_scalar = form.kind == FieldForm::Kind::Scalar;
    (is_scalar ? result.scalars : result.tensors)
        .push_back({.name = key,
                    .type = form.type,
                    .local = own.tensors[key],
                    .unit = form.kind == FieldForm::Kind::Cut ? parameter.unit : nullptr,
                    .index = parameter.index,
                    .field = field});
    if (is_scalar) {
      result.outline.scalar_fields.insert(field);
    }
  }
  agree_on_scalars(session, result.scalars);
  return result;
}

}  // namespace fsdp::detail

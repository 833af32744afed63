#include "state/optim/optimizer_load.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <string_view>

#include "param/rows.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

// Each returns false if the value doesn't suit the field.
bool convert(const c10::IValue& value, bool& field) {
  field = value.isBool() && value.toBool();
  return value.isBool();
}

bool convert(const c10::IValue& value, double& field) {
  const bool suits = value.isDouble() || value.isInt();
  field = suits ? value.toScalar().toDouble() : 0;
  return suits;
}

// PyTorch counts steps in floats.
bool convert(const c10::IValue& value, std::int64_t& field) {
  constexpr double kLargestExact = 0x1p53;
  const bool suits =
      value.isInt() || (value.isDouble() && std::abs(value.toDouble()) <= kLargestExact &&
                        std::trunc(value.toDouble()) == value.toDouble());
  field = suits ? value.toScalar().toLong() : 0;
  return suits;
}

bool convert(const c10::IValue& value, std::tuple<double, double>& field) {
  if (!value.isTuple() && !value.isList()) {
    return false;
  }
  const auto pair = value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef();
  return pair.size() == 2 && convert(pair[0], std::get<0>(field)) &&
         convert(pair[1], std::get<1>(field));
}

bool convert(const c10::IValue& /*value*/, at::Tensor& /*field*/) {
  return false;
}

void assign_field(const Field& field, const c10::IValue& value) {
  std::visit([&](auto* target) { convert(value, *target); }, field);
}

void require_suitable(const Field& field, const c10::IValue& value, const std::string& key) {
  const auto suits = [&]<typename Type>(Type* /*target*/) {
    Type trial{};
    return convert(value, trial);
  };
  if (!std::visit(suits, field)) {
    fail("the saved '{}' is {}, which the optimizer can't take there", key, c10::str(value));
  }
}

// PyTorch's schedulers keep these among the options, and no optimizer reads them.
bool is_for_a_scheduler(const std::string& option) {
  return std::set<std::string_view>{"initial_lr", "max_lr",        "min_lr",
                                    "swa_lr",     "base_momentum", "max_momentum"}
      .contains(option);
}

bool is_tensor_field(const Field& field) {
  return std::holds_alternative<at::Tensor*>(field);
}

// A second copy of the state might not fit.
at::Tensor reused_or_new(const Field* old, const Item& item, c10::Device device) {
  if (old != nullptr) {
    const at::Tensor& tensor = *std::get<at::Tensor*>(*old);
    const Managed* const managed = find_sharded(tensor);
    const at::Tensor& own = managed != nullptr ? managed->contents.rows : tensor;
    const auto is_unshared = [](const at::Tensor& each) {
      return each.use_count() == 1 && each.storage().use_count() == 1;
    };
    if (tensor.defined() && tensor.layout() == at::kStrided && is_unshared(tensor) &&
        is_unshared(own) && !own.is_inference() && own.is_contiguous() &&
        own.sizes() == item.local_sizes() && own.scalar_type() == item.type.dtype) {
      return own;
    }
  }
  return at::empty(item.local_sizes(), at::TensorOptions(device).dtype(item.type.dtype));
}

}  // namespace

OptimizerLoad::OptimizerLoad(Session& session, torch::optim::Optimizer& optimizer,
                             const OptimizerView::Models& models,
                             std::optional<OptimizerOutline> saved, Source& source)
    : saved_(std::move(saved)), source_(&source) {
  OptimizerOutline current;
  session.peers().together([&] {
    view_ = std::make_unique<OptimizerView>(optimizer, models);
    current = view_->outline();
  });
  for (OptimizerOutline::Group& group : current.param_groups) {
    // They are about to be replaced, so the ranks' may differ.
    present_options_.push_back(std::exchange(group.options, {}));
  }
  current = merge_outlines(session.peers(), current);
  session.peers().together([&] {
    match_groups(current);
    match_state();
  });
  // Reading may communicate, so the ranks must have come to one plan.
  if (!session.peers().agree_on(fmt::to_string(fmt::join(report_.missing, "\n")))) {
    fail("the ranks' optimizers have different options, and the saved state suits only some");
  }
  session.peers().together([&] { read_numbers(); });
}

void OptimizerLoad::match_groups(const OptimizerOutline& current) {
  const OptimizerOutline& saved = saved_ ? *saved_ : current;
  if (saved.type != current.type || saved.param_groups.size() != current.param_groups.size()) {
    fail("the saved optimizer is {} with {} group(s), and this one is {} with {}", saved.type,
         saved.param_groups.size(), current.type, current.param_groups.size());
  }
  std::map<std::string, std::size_t> saved_group_of;
  for (std::size_t group = 0; group < saved.param_groups.size(); ++group) {
    for (const std::string& name : saved.param_groups[group].params) {
      saved_group_of[name] = group;
    }
  }
  for (std::size_t group = 0; group < current.param_groups.size(); ++group) {
    if (saved_ && !view_->adapter().option_table) {
      match_options(group, saved.param_groups[group].options);
    }
    for (const std::string& name : current.param_groups[group].params) {
      const auto found = saved_group_of.find(name);
      if (found == saved_group_of.end()) {
        report_.missing.push_back(name);
      } else if (found->second != group) {
        fail("'{}' was saved in the optimizer's group {}, but is now in group {}", name,
             found->second, group);
      } else {
        plan_[name].group = group;
      }
    }
  }
}

void OptimizerLoad::match_options(std::size_t group, const Values& saved) {
  const auto key = [&](const std::string& name) {
    return fmt::format("param_groups.{}.{}", group, name);
  };
  const Fields fields = view_->options(group);
  for (const auto& [name, field] : fields) {
    if (saved.contains(name)) {
      require_suitable(field, saved.at(name), key(name));
    } else {
      report_.missing.push_back(key(name));
    }
  }
  for (const auto& [name, value] : saved) {
    if (!fields.contains(name) && !is_for_a_scheduler(name)) {
      report_.unexpected.push_back(key(name));
    }
  }
}

Item OptimizerLoad::item_for(const std::string& key, const Item& parameter, bool is_number) const {
  const TensorType& stored = source_->types().at(key);
  Item item{.name = key, .type = stored, .local = {}, .field = split_key(key).second};
  if (is_number || (saved_ ? saved_->scalar_fields.contains(item.field) : item.field == "step")) {
    item.type.sizes.clear();
  } else if (view_->adapter().is_stock) {
    item.type = parameter.type;
    item.unit = parameter.unit;
  } else if (parameter.is_cut() &&
             (*parameter.unit)[parameter.index].can_cut(stored.sizes, stored.dtype)) {
    item.unit = parameter.unit;  // Any other is whole on every rank.
  }
  item.index = parameter.index;
  return item;
}

void OptimizerLoad::match_state() {
  if (view_->adapter().add_field) {
    for (const auto& [key, type] : source_->types()) {
      view_->adapter().add_field(split_key(key).second);
    }
  }
  const auto sample = view_->adapter().new_state();
  const Fields fields = view_->adapter().state(*sample);
  for (const auto& [key, type] : source_->types()) {
    const auto [name, field] = split_key(key);
    if (!plan_.contains(name) || !fields.contains(field)) {
      report_.unexpected.push_back(key);
      continue;
    }
    const Item& parameter = *view_->parameter(name);
    Item item = item_for(key, parameter, !is_tensor_field(fields.at(field)));
    source_->require_fit(key, item);
    if (is_tensor_field(fields.at(field))) {  // Now, so that a lack of room changes nothing.
      const Fields old = view_->state(name);
      item.local =
          reused_or_new(old.empty() ? nullptr : &old.at(field), item, parameter.local.device());
    }
    plan_[name].items.push_back(item);
  }
  drop_incomplete(fields);
}

// Of another optimizer's tensors, any may be undefined for all we know.
bool OptimizerLoad::is_required(const std::string& field, const Field& slot,
                                std::size_t group) const {
  const OptimizerAdapter& adapter = view_->adapter();
  const auto option = adapter.optional.find(field);
  if (option == adapter.optional.end()) {
    return adapter.is_stock || !is_tensor_field(slot);
  }
  const Values& saved = saved_ ? saved_->param_groups[group].options : present_options_[group];
  const c10::IValue& value =
      (saved.contains(option->second) ? saved : present_options_[group]).at(option->second);
  return value.toScalar().toBool();
}

void OptimizerLoad::drop_incomplete(const Fields& fields) {
  std::erase_if(plan_, [&](const auto& entry) {
    const auto& [name, planned] = entry;
    if (planned.items.empty() && !view_->adapter().always_has_state) {
      return false;
    }
    const std::size_t before = report_.missing.size();
    for (const auto& [field, slot] : fields) {
      if (std::ranges::count(planned.items, field, &Item::field) == 0 &&
          is_required(field, slot, planned.group)) {
        report_.missing.push_back(fmt::format("{}.{}", name, field));
      }
    }
    return report_.missing.size() > before;
  });
}

void OptimizerLoad::read_numbers() {
  const auto sample = view_->adapter().new_state();
  const Fields fields = view_->adapter().state(*sample);
  std::vector<const Item*> wanted;
  Tensors fetched;
  for (const auto& [name, planned] : plan_) {
    for (const Item& item : planned.items) {
      if (!is_tensor_field(fields.at(item.field))) {
        wanted.push_back(&item);
        fetched.push_back(source_->fetch(item.name).squeeze());
      }
    }
  }
  fetched = read_scalars(fetched);
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const c10::IValue& number = numbers_[wanted[i]->name] = fetched[i].item();
    require_suitable(fields.at(wanted[i]->field), number, wanted[i]->name);
  }
}

void OptimizerLoad::replace_state(const std::string& name, const std::vector<Item>& items) const {
  const at::Tensor& parameter = view_->parameter(name)->tensor;
  auto state = view_->adapter().new_state();
  const Fields fields = view_->adapter().state(*state);
  for (const Item& item : items) {
    const Field& field = fields.at(item.field);
    if (!is_tensor_field(field)) {
      assign_field(field, numbers_.at(item.name));
      continue;
    }
    source_->read_part(item.name, item.own(), item.local);
    *std::get<at::Tensor*>(field) =
        item.is_cut()
            ? derived_tensor(*find_sharded(parameter), item.local, {stable_hash(item.name)},
                             at::empty(item.type.sizes, at::kMeta))
            : item.local;
  }
  auto& states = view_->optimizer().state();
  if (items.empty() || !view_->held().contains(name)) {
    states.erase(parameter.unsafeGetTensorImpl());
  } else {
    states[parameter.unsafeGetTensorImpl()] = std::move(state);
  }
}

void OptimizerLoad::apply() const {
  for (const auto& [name, planned] : plan_) {
    replace_state(name, planned.items);
  }
  for (std::size_t group = 0; saved_ && group < saved_->param_groups.size(); ++group) {
    const Values& saved = saved_->param_groups[group].options;
    if (view_->adapter().option_table) {
      view_->adapter().option_table(view_->optimizer().param_groups()[group].options()) = saved;
    }
    for (const auto& [name, field] : view_->options(group)) {
      if (saved.contains(name)) {
        assign_field(field, saved.at(name));
      }
    }
  }
}

}  // namespace fsdp::detail

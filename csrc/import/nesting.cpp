#include "import/nesting.h"

#include <algorithm>

namespace fsdp::detail::importing {
namespace {

// A dict lists its keys in the context, as do the outputs of `transformers`. That of a dataclass
// has two lists: its fields with values, and those that are None.
Values keys_in(const Json& spec, const Json& named_tuples) {
  const Json& context = spec.at("context");
  Json keys = context;
  if (spec.at("type") == "collections.namedtuple") {
    keys = named_tuples.value(text_in(context), Json::object()).value("field_names", Json());
  } else if (context.is_string() && text_in(context).starts_with('[')) {
    keys = parse_json(text_in(context));
  } else if (context.is_object()) {
    keys = context.value("dict_context", Json());
  }
  if (keys.is_array() && !keys.empty() && keys[0].is_array()) {
    keys = Json(keys[0]);
  }
  Values result;
  for (const Json& key : keys.is_array() ? keys : Json::array()) {
    if (key.is_string() || key.is_number_integer()) {
      result.push_back(key.is_string() ? c10::IValue(text_in(key)) : integer_in(key));
    }
  }
  return result;
}

Nesting nesting_in(const Json& spec, const Json& named_tuples) {
  const Json& type = spec.at("type");
  if (type.is_null()) {
    return {};
  }
  Nesting nesting{.keys = keys_in(spec, named_tuples)};
  for (const Json& child : list_in(spec.at("children_spec"))) {
    nesting.children.push_back(nesting_in(child, named_tuples));
  }
  if (nesting.keys.size() != nesting.children.size()) {
    nesting.keys.clear();
  }
  const bool is_dict =
      type == "builtins.dict" || (!nesting.keys.empty() && type != "collections.namedtuple");
  nesting.kind = type == "builtins.list" ? Nesting::Kind::List : Nesting::Kind::Tuple;
  if (is_dict && nesting.keys.size() == nesting.children.size()) {
    nesting.kind = Nesting::Kind::Dict;
  }
  return nesting;
}

}  // namespace

Nesting Nesting::read(const std::string& spec, const Json& named_tuples) {
  const Json versioned = parse_json(spec);
  if (versioned.at(0) != 1) {
    throw Malformed("its inputs or outputs are described in version {:.20}; expected 1",
                    versioned.at(0).dump());
  }
  return nesting_in(versioned.at(1), named_tuples);
}

std::size_t Nesting::leaf_count() const {
  std::size_t count = kind == Kind::Leaf ? 1 : 0;
  for (const Nesting& child : children) {
    count += child.leaf_count();
  }
  return count;
}

c10::IValue Nesting::build(Values::iterator& next) const {
  if (kind == Kind::Leaf) {
    return std::move(*next++);
  }
  Values elements;
  for (const Nesting& child : children) {
    elements.push_back(child.build(next));
  }
  if (kind == Kind::Tuple) {
    return c10::ivalue::Tuple::create(std::move(elements));
  }
  const bool has_tensors = std::ranges::all_of(elements, &c10::IValue::isTensor);
  const c10::TypePtr element =
      has_tensors ? c10::TypePtr(c10::TensorType::get()) : c10::AnyType::get();
  if (kind == Kind::List) {
    c10::impl::GenericList list(element);
    std::ranges::for_each(elements, [&](const c10::IValue& each) { list.push_back(each); });
    return list;
  }
  c10::impl::GenericDict dict(c10::AnyType::get(), element);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    dict.insert(keys[i], elements[i]);
  }
  return dict;
}

std::vector<std::string> Nesting::spellings_of(std::size_t child) const {
  const std::string by_position = fmt::format("[{}]", child);
  if (keys.empty()) {
    return {by_position};
  }
  if (keys[child].isInt()) {
    return {fmt::format("[{}]", keys[child].toInt())};
  }
  const std::string& key = keys[child].toStringRef();
  return {kind == Kind::Dict ? fmt::format("['{}']", key) : by_position, "." + key};
}

std::optional<Values> Nesting::split(const c10::IValue& value) const {
  if (!value.isGenericDict() && !value.isTuple() && !value.isList()) {
    return std::nullopt;
  }
  Values elements = elements_of(value);
  if (elements.size() != children.size() ||
      (value.isGenericDict() && keys.size() != elements.size())) {
    return std::nullopt;
  }
  for (std::size_t i = 0; value.isGenericDict() && i < keys.size(); ++i) {
    const c10::impl::GenericDict dict = value.toGenericDict();
    const auto found =  // NOLINTNEXTLINE(modernize-use-ranges): a Dict is no range.
        std::find_if(dict.begin(), dict.end(), [&](const auto& e) { return e.key() == keys[i]; });
    if (found == dict.end()) {
      return std::nullopt;
    }
    elements[i] = found->value();
  }
  return elements;
}

Values elements_of(const c10::IValue& result) {
  if (result.isTuple()) {
    return result.toTupleRef().elements().vec();
  }
  if (result.isList()) {
    return result.toListRef().vec();
  }
  if (!result.isGenericDict()) {
    return {result};
  }
  Values values;
  for (const auto& entry : result.toGenericDict()) {
    values.push_back(entry.value());
  }
  return values;
}

}  // namespace fsdp::detail::importing

#include "state/values.h"

#include <ATen/core/jit_type.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace fsdp::detail {
namespace {

constexpr int kMaxValueDepth = 16;

// A list's tag keeps its element type, on which `toIntVector` and the like insist.
const std::map<std::string, c10::TypePtr>& list_types() {
  static const std::map<std::string, c10::TypePtr> types{{"bools", c10::BoolType::get()},
                                                         {"ints", c10::IntType::get()},
                                                         {"floats", c10::FloatType::get()},
                                                         {"strings", c10::StringType::get()},
                                                         {"list", c10::AnyType::get()}};
  return types;
}

Json encode_string(const std::string& text) {
  try {
    Json json = text;
    static_cast<void>(json.dump());
    return json;
  } catch (const Json::type_error&) {  // It is not UTF-8.
    return {{"bytes", std::vector<std::uint8_t>(text.begin(), text.end())}};
  }
}

bool is_key(const c10::IValue& value) {
  return value.isString() || value.isInt();
}

c10::IValue dict_of(const std::vector<c10::IValue>& flat) {
  c10::impl::GenericDict dict(c10::AnyType::get(), c10::AnyType::get());
  for (std::size_t i = 0; i < flat.size(); i += 2) {
    if (i + 1 == flat.size() || !is_key(flat[i]) || !dict.insert(flat[i], flat[i + 1]).second) {
      throw Malformed("expected a dict's distinct keys, each with its value");
    }
  }
  return dict;
}

Json encode(const c10::IValue& value, const std::string& name, int depth);

Json encode_dict(const c10::impl::GenericDict& dict, const std::string& name, int depth) {
  Json flat = Json::array();
  for (const auto& entry : dict) {
    if (!is_key(entry.key())) {
      fail(
          "can't save value '{}', which has a {} as a dict's key. Expected a string or an integer.",
          name, entry.key().tagKind());
    }
    flat.push_back(encode(entry.key(), name, depth + 1));
    flat.push_back(encode(entry.value(), name, depth + 1));
  }
  return {{"dict", std::move(flat)}};
}

Json encode(const c10::IValue& value, const std::string& name, int depth) {
  if (value.isNone()) {
    return nullptr;
  }
  if (value.isBool()) {
    return value.toBool();
  }
  if (value.isInt()) {
    return value.toInt();
  }
  if (value.isDouble()) {
    const double number = value.toDouble();
    return std::isfinite(number) ? Json(number)
                                 : Json{{"float_bits", std::bit_cast<std::int64_t>(number)}};
  }
  if (value.isString()) {
    return encode_string(value.toStringRef());
  }
  if ((!value.isList() && !value.isTuple() && !value.isGenericDict()) || depth == kMaxValueDepth) {
    fail(
        "can't save value '{}', which holds a {} at depth {}. Expected None, a bool, a number, a "
        "string, or lists, tuples and dicts of those, at most {} deep.",
        name, value.tagKind(), depth, kMaxValueDepth);
  }
  if (value.isGenericDict()) {
    return encode_dict(value.toGenericDict(), name, depth);
  }
  std::string tag = value.isTuple() ? "tuple" : "list";
  for (const auto& [typed, element] : list_types()) {
    tag = value.isList() && *value.toList().elementType() == *element ? typed : tag;
  }
  Json elements = Json::array();
  for (const c10::IValue& element :
       value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef()) {
    elements.push_back(encode(element, name, depth + 1));
  }
  return {{tag, std::move(elements)}};
}

c10::IValue decode(const Json& json);

c10::IValue decode_tagged(const std::string& tag, const Json& json) {
  if (tag == "float_bits") {
    return std::bit_cast<double>(integer_in(json));
  }
  if (tag == "bytes") {
    const auto bytes = counts_in(json);
    return std::string(bytes.begin(), bytes.end());
  }
  std::vector<c10::IValue> elements;
  std::ranges::transform(list_in(json), std::back_inserter(elements), decode);
  if (tag == "dict") {
    return dict_of(elements);
  }
  if (tag == "tuple") {
    return c10::ivalue::Tuple::create(std::move(elements));
  }
  if (!list_types().contains(tag)) {
    throw Malformed("'{}' is no kind of value", tag);
  }
  c10::impl::GenericList list(list_types().at(tag));
  for (c10::IValue& element : elements) {
    if (!element.type()->isSubtypeOf(*list.elementType())) {
      throw Malformed("a list of {} holds a {}", tag, element.tagKind());
    }
    list.push_back(std::move(element));
  }
  return list;
}

c10::IValue decode(const Json& json) {
  if (json.is_null()) {
    return {};
  }
  if (json.is_boolean()) {
    return json.get<bool>();
  }
  if (json.is_number()) {
    return json.is_number_float() ? c10::IValue(json.get<double>()) : integer_in(json);
  }
  if (json.is_string()) {
    return json.get<std::string>();
  }
  if (object_in(json).size() != 1) {
    throw Malformed("expected an object with one key");
  }
  return decode_tagged(json.begin().key(), json.front());
}

}  // namespace

Json encode_values(const Values& values) {
  Json json = Json::object();
  for (const auto& [name, value] : values) {
    json[name] = encode(value, name, 0);
  }
  return json;
}

Values decode_values(const Json& json) {
  Values values;
  for (const auto& entry : object_in(json)) {
    values[entry.first] = concerning("value", entry.first, [&] { return decode(entry.second); });
  }
  return values;
}

}  // namespace fsdp::detail

#include "import/arguments.h"

#include <ATen/ScalarOps.h>

#include <algorithm>
#include <limits>

#include "compat/dispatch.h"

namespace fsdp::detail::importing {
namespace {

template <typename T>
T enumerator_in(const Json& json, const char* what, const std::map<std::int64_t, T>& known) {
  const auto found = known.find(integer_in(json));
  if (found == known.end()) {
    throw Malformed("{} number {} is not supported", what, json.dump());
  }
  return found->second;
}

// JSON has no words for these three, so they are strings.
double float_in(const Json& json) {
  if (!json.is_string()) {
    return json.get<double>();
  }
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (json == "Infinity" || json == "-Infinity") {
    return json == "Infinity" ? kInfinity : -kInfinity;
  }
  return json == "NaN" ? std::numeric_limits<double>::quiet_NaN() : json.get<double>();
}

c10::IValue constant_in(std::string_view kind, const Json& value) {
  if (kind == "as_none") {
    return {};
  }
  if (kind == "as_int") {
    return integer_in(value);
  }
  if (kind == "as_float") {
    return float_in(value);
  }
  if (kind == "as_bool") {
    return value.get<bool>();
  }
  if (kind == "as_string") {
    return text_in(value);
  }
  if (kind == "as_complex") {
    return c10::complex<double>(float_in(value.at("real")), float_in(value.at("imag")));
  }
  if (kind == "as_scalar_type") {
    return dtype_in(value);
  }
  if (kind == "as_layout") {
    return enumerator_in<c10::Layout>(
        value, "the layout", {{1, c10::kSparse}, {2, c10::kSparseCsr}, {7, c10::kStrided}});
  }
  if (kind == "as_memory_format") {
    using Format = c10::MemoryFormat;
    return enumerator_in<Format>(value, "the memory format",
                                 {{1, Format::Contiguous},
                                  {2, Format::ChannelsLast},
                                  {3, Format::ChannelsLast3d},
                                  {4, Format::Preserve}});
  }
  throw Malformed("an argument of the kind '{:.60}' is not supported", kind);
}

// The kind of a list's elements, or nothing for a kind that is no list.
std::optional<std::string_view> element_kind(std::string_view kind) {
  static const std::map<std::string_view, std::string_view> nested = {
      {"as_nested_tensors", "as_tensors"},
      {"as_int_lists", "as_ints"},
      {"as_float_lists", "as_floats"}};
  if (nested.contains(kind)) {
    return nested.at(kind);
  }
  return kind.ends_with('s') ? std::optional(kind.substr(0, kind.size() - 1)) : std::nullopt;
}

// A boxed kernel trusts the types of some operands, such as the elements of a list.
bool has_type(const c10::IValue& value, const c10::Type& expected) {
  switch (expected.kind()) {
    case c10::TypeKind::TensorType:
      return value.isTensor();
    case c10::TypeKind::IntType:
      return value.isInt();
    case c10::TypeKind::FloatType:
      return value.isDouble();
    case c10::TypeKind::BoolType:
      return value.isBool();
    case c10::TypeKind::NumberType:
      return value.isScalar();
    default:
      return value.type()->isSubtypeOf(expected);
  }
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  return optional ? optional->getElementType() : type;
}

void give_type(Argument& argument, const c10::TypePtr& type) {
  argument.type = type;
  if (argument.kind == Argument::Kind::Constant) {
    argument.constant = converted(argument.constant, *type);
  } else if (argument.kind == Argument::Kind::Device) {
    converted(c10::Device(c10::kCPU), *type);
  } else if (argument.kind == Argument::Kind::List) {
    const auto list = without_optional(type)->cast<c10::ListType>();
    if (!list) {
      throw Malformed("expected {}, found a list", type->str());
    }
    argument.type = list->getElementType();
    c10::impl::GenericList constants(argument.type);
    for (Argument& item : argument.items) {
      give_type(item, argument.type);
      if (item.kind == Argument::Kind::Constant) {
        constants.push_back(item.constant);
      }
    }
    if (constants.size() == argument.items.size()) {
      argument = {.constant = constants};
    }
  }
}

}  // namespace

std::pair<const std::string&, const Json&> variant_in(const Json& json) {
  const Json::object_t& object = object_in(json);
  if (object.size() != 1) {
    throw Malformed("expected an object with one key, found {} keys", object.size());
  }
  return {object.begin()->first, object.begin()->second};
}

const std::string& text_in(const Json& json) {
  return json.get_ref<const std::string&>();
}

at::ScalarType dtype_in(const Json& json) {
  static const std::map<std::int64_t, at::ScalarType> dtypes = {
      {1, at::kByte},          {2, at::kChar},           {3, at::kShort},
      {4, at::kInt},           {5, at::kLong},           {6, at::kHalf},
      {7, at::kFloat},         {8, at::kDouble},         {9, at::kComplexHalf},
      {10, at::kComplexFloat}, {11, at::kComplexDouble}, {12, at::kBool},
      {13, at::kBFloat16},     {28, at::kUInt16},        {29, at::kFloat8_e4m3fn},
      {30, at::kFloat8_e5m2},  {34, at::kUInt32},        {35, at::kUInt64}};
  return enumerator_in(json, "the dtype", dtypes);
}

// Only its type counts: a rank has one device of each.
c10::Device device_in(const Json& json) {
  const std::string& type = text_in(json.at("type"));
  if (type == "cpu" || type == "meta") {
    return type;
  }
  return c10::kCUDA;  // Any accelerator, also one that this process has never heard of.
}

Argument Scope::named(const std::string& name, bool defines) {
  if (defines ? !slots_.emplace(name, slots_.size()).second : !slots_.contains(name)) {
    throw Malformed("the value '{:.100}' is {}", name, defines ? "defined twice" : "not defined");
  }
  return {.kind = Argument::Kind::Value, .slot = slots_.at(name)};
}

Argument Scope::read(const Json& json, bool defines) {
  const auto [kind, value] = variant_in(json);
  return read(kind, value, defines);
}

Argument Scope::read(std::string_view kind, const Json& value, bool defines) {
  if (kind == "as_tensor" || kind == "as_name") {
    return named(text_in(kind == "as_name" ? value : value.at("name")), defines);
  }
  if (const auto element = element_kind(kind)) {
    Argument list{.kind = Argument::Kind::List};
    for (const Json& item : list_in(value)) {
      list.items.push_back(read(*element, item, defines));
    }
    return list;
  }
  if (kind.starts_with("as_sym_") || kind == "as_optional_tensor") {
    return read(value, defines);
  }
  if (kind == "as_device") {
    const bool stays = device_in(value).is_cpu() && !device_.is_cpu();
    return stays ? Argument{.constant = c10::Device(c10::kCPU)}
                 : Argument{.kind = Argument::Kind::Device};
  }
  return {.constant = constant_in(kind, value)};
}

void give_type(Argument& argument, const c10::Argument& expected) {
  const compat::PlainScope plain;
  const bool is_one = argument.kind == Argument::Kind::Constant
                          ? argument.constant.isInt()
                          : argument.kind == Argument::Kind::Value;
  if (is_one && without_optional(expected.type())->kind() == c10::TypeKind::ListType) {
    // As `stride=2` for an `int[2]`.
    argument = {.kind = Argument::Kind::List,
                .items = std::vector(expected.N().value_or(1), argument)};
  }
  give_type(argument, expected.type());
}

c10::IValue converted(c10::IValue value, const c10::Type& expected) {
  const auto* const optional = expected.castRaw<c10::OptionalType>();
  const c10::Type& type = optional != nullptr ? *optional->getElementType() : expected;
  if (has_type(value, type) || (value.isNone() && optional != nullptr)) {
    return value;
  }
  if (type.kind() == c10::TypeKind::TensorType && (value.isNone() || value.isScalar())) {
    return value.isNone() ? at::Tensor() : at::native::wrapped_scalar_tensor(value.toScalar());
  }
  if (type.kind() == c10::TypeKind::FloatType && value.isInt()) {
    return as_float(value);
  }
  if (type.kind() == c10::TypeKind::BoolType && value.isInt()) {
    return value.toInt() != 0;
  }
  if (type.kind() == c10::TypeKind::IntType && value.isBool()) {
    return value.toBool() ? 1 : 0;
  }
  throw Malformed("expected {}, found {}", expected.str(), value.tagKind());
}

}  // namespace fsdp::detail::importing

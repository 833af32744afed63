#include "python/values.h"

#include <ATen/core/jit_type.h>

#include <algorithm>

#include "support/fail.h"

namespace fsdp::python {
namespace {

constexpr int kDeepestValue = 64;  // The format allows less. This only ends a cycle.

// C++ can read a list of one type as a vector.
c10::IValue list_of(const std::vector<c10::IValue>& elements) {
  const auto is_like_first = [&](const c10::IValue& element) {
    return (element.isScalar() || element.isString()) && element.tagKind() == elements[0].tagKind();
  };
  const bool uniform = !elements.empty() && std::ranges::all_of(elements, is_like_first);
  c10::impl::GenericList list(uniform ? elements[0].type() : c10::TypePtr(c10::AnyType::get()));
  std::ranges::for_each(elements, [&](const c10::IValue& element) { list.push_back(element); });
  return list;
}

std::optional<c10::IValue> simple_value(py::handle object) {
  if (object.is_none()) {
    return c10::IValue();
  }
  if (py::isinstance<py::bool_>(object)) {
    return object.cast<bool>();
  }
  if (py::isinstance<py::int_>(object)) {
    int overflow = 0;
    const std::int64_t number = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
    return overflow == 0 ? std::optional<c10::IValue>(number) : std::nullopt;
  }
  if (py::isinstance<py::float_>(object)) {
    return object.cast<double>();
  }
  if (py::isinstance<py::str>(object)) {
    return object.attr("encode")("utf-8", "surrogateescape").cast<std::string>();
  }
  return THPVariable_Check(object.ptr()) ? std::optional<c10::IValue>(object.cast<at::Tensor>())
                                         : std::nullopt;
}

c10::IValue value_of(py::handle object, const std::string& name, int depth) {
  if (auto simple = simple_value(object)) {
    return *std::move(simple);
  }
  const bool is_tuple = py::isinstance<py::tuple>(object);
  if (depth < kDeepestValue && (is_tuple || py::isinstance<py::list>(object))) {
    std::vector<c10::IValue> elements;
    for (const py::handle element : object) {
      elements.push_back(value_of(element, name, depth + 1));
    }
    return is_tuple ? c10::ivalue::Tuple::create(std::move(elements)) : list_of(elements);
  }
  if (depth < kDeepestValue && py::isinstance<py::dict>(object)) {
    c10::impl::GenericDict dict(c10::AnyType::get(), c10::AnyType::get());
    for (const auto& [key, value] : object.cast<py::dict>()) {
      dict.insert(value_of(key, name, kDeepestValue), value_of(value, name, depth + 1));
    }
    return dict;
  }
  detail::fail(
      "can't save value '{}', which holds a {}. Expected a tensor, None, a bool, a 64-bit number, "
      "a "
      "string, or lists, tuples and dicts of those.",
      name, std::string(py::str(py::type::of(object).attr("__name__"))));
}

py::object object_of(const c10::IValue& value) {
  if (value.isGenericDict()) {
    py::dict dict;
    for (const auto& entry : value.toGenericDict()) {
      dict[object_of(entry.key())] = object_of(entry.value());
    }
    return dict;
  }
  if (value.isList() || value.isTuple()) {
    py::list list;
    for (const c10::IValue& element :
         value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef()) {
      list.append(object_of(element));
    }
    return value.isList() ? py::object(list) : py::tuple(list);
  }
  if (value.isString()) {
    return py::bytes(value.toStringRef()).attr("decode")("utf-8", "surrogateescape");
  }
  if (value.isTensor()) {
    return py::cast(value.toTensor());
  }
  if (value.isBool()) {
    return py::bool_(value.toBool());
  }
  if (value.isInt()) {
    return py::int_(value.toInt());
  }
  return value.isDouble() ? py::object(py::float_(value.toDouble())) : py::none();
}

}  // namespace

Values values_of(const py::dict& table) {
  Values values;
  for (const auto& [key, value] : table) {
    if (!py::isinstance<py::str>(key)) {
      detail::fail("can't save the value under {}: expected a string as its name",
                   std::string(py::repr(key)));
    }
    const auto name = key.cast<std::string>();
    values[name] = value_of(value, name, 0);
  }
  return values;
}

py::dict table_of(const Values& values) {
  py::dict table;
  for (const auto& [name, value] : values) {
    table[py::str(name)] = object_of(value);
  }
  return table;
}

}  // namespace fsdp::python

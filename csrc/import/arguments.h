#pragma once

// The small types of export's schema, which is `torch/_export/serde/schema.py`. All of these throw
// Malformed.

#include <map>
#include <string>

#include "import/graph.h"
#include "state/files/json.h"

namespace fsdp::detail::importing {

/// The schema writes a union as an object with one key, which says what kind the value is.
std::pair<const std::string&, const Json&> variant_in(const Json& json);
const std::string& text_in(const Json& json);
at::ScalarType dtype_in(const Json& json);
c10::Device device_in(const Json& json);

/// The names of one graph's values.
class Scope {
 public:
  /// Arguments that name `device` stand for the model's, whichever that will be.
  explicit Scope(c10::Device device) : device_(device) {}

  [[nodiscard]] std::size_t slot_count() const { return slots_.size(); }

  /// An argument that reads values.
  Argument use(const Json& json) { return read(json, /*defines=*/false); }
  /// One that gives them their names.
  Argument define(const Json& json) { return read(json, /*defines=*/true); }

 private:
  Argument read(const Json& json, bool defines);
  Argument read(std::string_view kind, const Json& value, bool defines);
  Argument named(const std::string& name, bool defines);

  c10::Device device_;
  std::map<std::string, Slot> slots_;
};

/// Notes the type that an operator expects, and converts constants to it as Python would.
void give_type(Argument& argument, const c10::Argument& expected);

/// The same for a value: a number becomes a float, or a tensor that promotes as a number does.
c10::IValue converted(c10::IValue value, const c10::Type& expected);

}  // namespace fsdp::detail::importing

#pragma once

#include <map>
#include <string>

#include "import/arguments.h"

namespace fsdp::detail::importing {

/// Turns the JSON of an exported graph into a `Graph`. It throws Malformed.
class GraphReader {
 public:
  /// `device` is the one that the model was on when it was exported.
  explicit GraphReader(c10::Device device) : device_(device) {}

  Graph read(const Json& json);

  /// The Python class of each module that was called, by its path.
  std::map<std::string, std::string> classes;

  /// A line of Python that applies a `torch.autograd.Function`, if any does.
  std::string custom_function;

 private:
  Node read_node(const Json& json, Scope& scope);
  void read_region(const Json& json, Scope& scope, Node& node);
  void read_metadata(const Json& json, Node& node);

  c10::Device device_;
};

}  // namespace fsdp::detail::importing

#pragma once

// A graph takes and gives flat lists, and is right only for inputs like those of its export. This
// turns a call's arguments into such a list, checks them, and nests the results again.

#include <fsdp/load_model.h>

#include <map>
#include <string>
#include <vector>

#include "import/nesting.h"

namespace fsdp::detail::importing {

class Signature {
 public:
  /// Takes the whole exported program. Throws Malformed.
  explicit Signature(const Json& program);

  [[nodiscard]] std::size_t input_count() const { return leaves_.size(); }
  [[nodiscard]] std::size_t output_count() const;

  [[nodiscard]] Values flatten(const Values& inputs, const ImportedModel::Keywords& keywords) const;
  [[nodiscard]] Values nest(Values outputs) const;

 private:
  struct Leaf {
    std::string name{};  // Such as "batch['tokens']".
    std::optional<c10::IValue> constant{};
    std::optional<at::ScalarType> dtype{};  // Set for a tensor.
    std::vector<std::string> sizes{};       // Expressions. A number has one, for its value.
  };

  struct Range {
    std::string expression;
    std::int64_t min;
    std::int64_t max;
  };

  struct Source {
    std::size_t leaf;
    enum class Part : std::uint8_t { Value, Size, Stride, Offset } part;
    std::int64_t dim = 0;
  };

  static Leaf read_leaf(const Json& spec, const Json& graph);
  void name_leaves(const Nesting& nesting, const std::vector<std::string>& names,
                   std::size_t& next);
  void append_leaves(const Nesting& nesting, const c10::IValue* value, const std::string& name,
                     Values& flat) const;
  void check_sizes(const Values& flat) const;
  void check_guards(const Values& flat) const;

  std::vector<std::string> names_;  // Of the positional arguments, and then of the keywords.
  std::vector<Nesting> arguments_;
  Nesting results_;
  std::vector<Leaf> leaves_;
  std::vector<Range> ranges_;
  std::vector<std::string> guards_;
  std::map<std::string, Source> sources_;  // What the guards may name.
};

}  // namespace fsdp::detail::importing

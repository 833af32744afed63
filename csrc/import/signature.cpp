#include "import/signature.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "import/expression.h"

namespace fsdp::detail::importing {
namespace {

constexpr std::size_t kMaxSpellings = 16;

std::string expression_in(const Json& size) {
  const auto [kind, value] = variant_in(size);
  return kind == "as_expr" ? text_in(value.at("expr_str")) : value.dump();
}

std::int64_t bound_in(const Json& json, std::int64_t none) {
  return json.is_null() ? none : integer_in(json);
}

// What a guard may call an argument. Export names those that went to `*args` "args_0" and so on.
std::vector<std::string> sources_of_argument(const std::string& name) {
  std::vector sources{fmt::format("L['{}']", name), fmt::format("L['kwargs']['{}']", name)};
  if (const std::size_t bar = name.rfind('_'); bar != std::string::npos) {
    sources.push_back(fmt::format("L['{}'][{}]", name.substr(0, bar), name.substr(bar + 1)));
  }
  return sources;
}

bool is_same_constant(const c10::IValue& given, const c10::IValue& exported) {
  if (given.isScalar() && exported.isScalar()) {
    return as_float(given) == as_float(exported) ||
           (std::isnan(as_float(given)) && std::isnan(as_float(exported)));
  }
  return given.tagKind() == exported.tagKind() && given == exported;
}

std::string describe_input(const c10::IValue& value) {
  if (!value.isTensor()) {
    return value.isScalar() || value.isNone() || value.isString() ? c10::str(value)
                                                                  : "a " + value.tagKind();
  }
  const at::Tensor& tensor = value.toTensor();
  return tensor.defined() ? c10::str(tensor.scalar_type(), tensor.sizes()) : "an undefined tensor";
}

// A dynamic size is a symbol, or a linear function of one. The first size that has it binds it.
class Symbols {
 public:
  std::int64_t expected_size(const std::string& expression, std::int64_t size) {
    std::string unbound;
    const auto with = [&](std::int64_t guess) {
      return as_float(evaluate(expression, [&](const std::string& symbol) {
        unbound = values_.contains(symbol) ? unbound : symbol;
        return values_.contains(symbol) ? values_.at(symbol) : guess;
      }));
    };
    if (const double offset = with(0); !unbound.empty()) {
      values_[unbound] = std::llround((static_cast<double>(size) - offset) / (with(1) - offset));
    }
    return std::llround(with(0));
  }

  // Nothing if a symbol is unknown, since it depends on the data. The graph asserts those itself.
  [[nodiscard]] std::optional<std::int64_t> value_of(const std::string& expression) const {
    bool is_known = true;
    const double value = as_float(evaluate(expression, [&](const std::string& symbol) {
      is_known &= values_.contains(symbol);
      return is_known ? values_.at(symbol) : 1;
    }));
    return is_known ? std::optional(std::llround(value)) : std::nullopt;
  }

 private:
  std::map<std::string, std::int64_t> values_;
};

constexpr const char* kExportAgain = "Export the model with dynamic_shapes that allow it.";

}  // namespace

Signature::Leaf Signature::read_leaf(const Json& spec, const Json& graph) {
  const auto [kind, input] = variant_in(spec);
  const Json& argument = input.at(kind == "constant_input" ? "value" : "arg");
  const auto [type, value] = variant_in(argument);
  if (type == "as_tensor") {
    const Json& meta = graph.at("tensor_values").at(text_in(value.at("name")));
    Leaf leaf{.dtype = dtype_in(meta.at("dtype"))};
    std::ranges::transform(list_in(meta.at("sizes")), std::back_inserter(leaf.sizes),
                           expression_in);
    return leaf;
  }
  if (type == "as_sym_int") {
    return {.sizes = {expression_in(graph.at("sym_int_values").at(text_in(value.at("as_name"))))}};
  }
  return {.constant = Scope(c10::kCPU).use(argument).constant};
}

Signature::Signature(const Json& program) {
  const Json& module = program.at("graph_module");
  const Json& call = module.at("module_call_graph").at(0).at("signature");
  const Json named_tuples = module.value("treespec_namedtuple_fields", Json::object());
  const Nesting both = Nesting::read(text_in(call.at("in_spec")), named_tuples);
  results_ = Nesting::read(text_in(call.at("out_spec")), named_tuples);
  for (const Json& spec : list_in(module.at("signature").at("input_specs"))) {
    if (spec.contains("user_input") || spec.contains("constant_input")) {
      leaves_.push_back(read_leaf(spec, module.at("graph")));
    }
  }
  if (both.children.size() != 2 || both.children[0].kind != Nesting::Kind::Tuple ||
      both.children[1].kind != Nesting::Kind::Dict || both.leaf_count() != leaves_.size()) {
    throw Malformed("its signature doesn't fit its graph");
  }

  const Json names = call.value("forward_arg_names", Json());
  arguments_ = both.children[0].children;
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    names_.push_back(i < names.size() ? text_in(names.at(i)) : fmt::format("args_{}", i));
  }
  for (std::size_t i = 0; i < both.children[1].keys.size(); ++i) {
    names_.push_back(c10::str(both.children[1].keys[i]));
    arguments_.push_back(both.children[1].children[i]);
  }
  std::size_t next = 0;
  for (std::size_t i = 0; i < arguments_.size(); ++i) {
    std::vector<std::string> spellings = sources_of_argument(names_[i]);
    spellings.insert(spellings.begin(), names_[i]);
    name_leaves(arguments_[i], spellings, next);
  }

  for (const auto& [expression, range] : object_in(program.at("range_constraints"))) {
    using Limits = std::numeric_limits<std::int64_t>;
    ranges_.push_back({expression, bound_in(range.at("min_val"), Limits::min()),
                       bound_in(range.at("max_val"), Limits::max())});
  }
  guards_ = program.value("guards_code", guards_);
  for (const std::string& guard : guards_) {
    concerning("the guard", guard.substr(0, 200), [&] {
      evaluate(guard, [&](const std::string& source) {
        return sources_.contains(source) ? 1 : throw Malformed("it names no input");
      });
    });
  }
}

void Signature::name_leaves(const Nesting& nesting, const std::vector<std::string>& names,
                            std::size_t& next) {
  for (std::size_t child = 0; child < nesting.children.size(); ++child) {
    std::vector<std::string> longer;
    for (const std::string& spelling : nesting.spellings_of(child)) {
      for (std::size_t i = 0; i < names.size() && longer.size() < kMaxSpellings; ++i) {
        longer.push_back(names[i] + spelling);
      }
    }
    name_leaves(nesting.children[child], longer, next);
  }
  if (nesting.kind != Nesting::Kind::Leaf) {
    return;
  }
  Leaf& leaf = leaves_[next];
  leaf.name = names.front();
  std::vector<std::string> sources = names;
  sources.front() = fmt::format("L['flat_args'][{}]", next);
  for (const std::string& source : sources) {
    if (!leaf.dtype) {
      sources_[source] = {next, Source::Part::Value};
      continue;
    }
    sources_[source + ".storage_offset()"] = {next, Source::Part::Offset};
    for (std::int64_t dim = 0; dim < std::ssize(leaf.sizes); ++dim) {
      sources_[fmt::format("{}.size()[{}]", source, dim)] = {next, Source::Part::Size, dim};
      sources_[fmt::format("{}.stride()[{}]", source, dim)] = {next, Source::Part::Stride, dim};
    }
  }
  ++next;
}

// `value` is null for an argument that the caller left out.
void Signature::append_leaves(const Nesting& nesting, const c10::IValue* value,
                              const std::string& name, Values& flat) const {
  if (nesting.kind != Nesting::Kind::Leaf) {
    const std::optional<Values> elements = value != nullptr ? nesting.split(*value) : std::nullopt;
    std::vector<std::string> parts;
    parts.reserve(nesting.children.size());
    for (std::size_t i = 0; i < nesting.children.size(); ++i) {
      parts.push_back(name + nesting.spellings_of(i).front());
    }
    if (value != nullptr && !elements) {
      fail("the input {} is {}; expected a tuple, list or dict with exactly these elements: {}",
           name, describe_input(*value), fmt::join(parts, ", "));
    }
    for (std::size_t i = 0; i < parts.size(); ++i) {
      append_leaves(nesting.children[i], elements ? &(*elements)[i] : nullptr, parts[i], flat);
    }
    return;
  }
  const Leaf& leaf = leaves_[flat.size()];
  if (value == nullptr && !leaf.constant) {
    fail("the input {} is missing. The model was exported with: {}", name, fmt::join(names_, ", "));
  }
  const c10::IValue& given =
      flat.emplace_back(value != nullptr ? *value : leaf.constant.value_or(c10::IValue()));
  if (leaf.constant && !is_same_constant(given, *leaf.constant)) {
    fail("the input {} is {}, but export fixed it at {}", name, describe_input(given),
         describe_input(*leaf.constant));
  }
  const bool is_tensor = given.isTensor() && given.toTensor().defined();
  if (leaf.dtype && (!is_tensor || given.toTensor().scalar_type() != leaf.dtype ||
                     given.toTensor().dim() != std::ssize(leaf.sizes))) {
    fail("the input {} is {}; expected a {} tensor with {} dimensions, as in the export", name,
         describe_input(given), c10::toString(*leaf.dtype), leaf.sizes.size());
  }
  if (!leaf.dtype && !leaf.constant && !given.isInt()) {
    fail("the input {} is {}; expected an integer", name, describe_input(given));
  }
}

void Signature::check_sizes(const Values& flat) const {
  Symbols symbols;
  for (std::size_t i = 0; i < flat.size(); ++i) {
    for (std::int64_t dim = 0; dim < std::ssize(leaves_[i].sizes); ++dim) {
      const std::int64_t size = flat[i].isTensor() ? flat[i].toTensor().size(dim) : flat[i].toInt();
      if (const std::int64_t expected = symbols.expected_size(leaves_[i].sizes[dim], size);
          size != expected) {
        fail("the input {} is {}, but the graph needs {} in its dimension {}. {}", leaves_[i].name,
             describe_input(flat[i]), expected, dim, kExportAgain);
      }
      for (const Range& range : ranges_) {
        // Export says "at least 2" of every size, and PyTorch lets 0 and 1 pass all the same.
        const std::optional<std::int64_t> value = symbols.value_of(range.expression);
        if (value && ((range.min > 2 && *value < range.min) || *value > range.max)) {
          fail("the input {} is {}, and its dimension {} is outside the range of the export. {}",
               leaves_[i].name, describe_input(flat[i]), dim, kExportAgain);
        }
      }
    }
  }
}

void Signature::check_guards(const Values& flat) const {
  const auto lookup = [&](const std::string& name) -> c10::IValue {
    const auto& [leaf, part, dim] = sources_.at(name);
    if (part == Source::Part::Value) {
      return flat[leaf];
    }
    const at::Tensor& tensor = flat[leaf].toTensor();
    if (part == Source::Part::Offset) {
      return tensor.storage_offset();
    }
    return part == Source::Part::Size ? tensor.size(dim) : tensor.stride(dim);
  };
  for (const std::string& guard : guards_) {
    if (as_float(evaluate(guard, lookup)) == 0) {
      fail("the graph was exported on the condition {}, which these inputs break. {}", guard,
           kExportAgain);
    }
  }
}

Values Signature::flatten(const Values& inputs, const ImportedModel::Keywords& keywords) const {
  if (inputs.size() > names_.size()) {
    fail("the model got {} inputs, but was exported with {}: {}", inputs.size(), names_.size(),
         fmt::join(names_, ", "));
  }
  for (const auto& [name, value] : keywords) {
    if (std::find(names_.begin() + std::ssize(inputs), names_.end(), name) == names_.end()) {
      fail(
          "the keyword '{}' is unknown, or was given by position too. The model was exported with: "
          "{}",
          name, fmt::join(names_, ", "));
    }
  }
  Values flat;
  for (std::size_t i = 0; i < names_.size(); ++i) {
    const auto keyword = keywords.find(names_[i]);
    const c10::IValue* const by_name = keyword == keywords.end() ? nullptr : &keyword->second;
    append_leaves(arguments_[i], i < inputs.size() ? &inputs[i] : by_name, names_[i], flat);
  }
  try {
    check_sizes(flat);
    check_guards(flat);
  } catch (const Malformed& error) {
    fail("can't check the model's inputs: {}", error.what());
  }
  return flat;
}

std::size_t Signature::output_count() const {
  return results_.leaf_count();
}

Values Signature::nest(Values outputs) const {
  auto next = outputs.begin();
  return elements_of(results_.build(next));
}

}  // namespace fsdp::detail::importing

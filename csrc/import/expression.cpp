#include "import/expression.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "state/files/json.h"

namespace fsdp::detail::importing {
namespace {

constexpr int kMaxExpressionDepth = 200;

struct Infix {
  std::string_view token;
  int precedence;
  std::string_view function;
};

constexpr int kComparison = 4;
constexpr int kPower = 10;

// A token comes before those that it begins with.
constexpr auto kInfixes = std::to_array<Infix>({{"or ", 1, "or_"},
                                                {"and ", 2, "and_"},
                                                {"<<", 7, "lshift"},
                                                {">>", 7, "rshift"},
                                                {"==", kComparison, "eq"},
                                                {"!=", kComparison, "ne"},
                                                {"<=", kComparison, "le"},
                                                {">=", kComparison, "ge"},
                                                {"<", kComparison, "lt"},
                                                {">", kComparison, "gt"},
                                                {"|", 5, "or_"},
                                                {"&", 6, "and_"},
                                                {"+", 8, "add"},
                                                {"-", 8, "sub"},
                                                {"**", kPower, "pow"},
                                                {"*", 9, "mul"},
                                                {"//", 9, "floordiv"},
                                                {"/", 9, "truediv"},
                                                {"%", 9, "mod"}});

class Evaluator {
 public:
  Evaluator(std::string_view text, const Lookup& lookup) : rest_(text), lookup_(&lookup) {}

  c10::IValue whole() {
    c10::IValue value = conditional();
    if (!peek().empty()) {
      refuse();
    }
    return value;
  }

 private:
  [[noreturn]] void refuse() const {
    throw Malformed("it has an expression that libfsdp can't read, at \"{:.60}\"", rest_);
  }

  std::string_view peek() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \n"), rest_.size()));
    return rest_;
  }

  bool accept(std::string_view token) {
    const bool is_next = peek().starts_with(token);
    rest_.remove_prefix(is_next ? token.size() : 0);
    return is_next;
  }

  void expect(std::string_view token) {
    if (!accept(token)) {
      refuse();
    }
  }

  std::string take(std::size_t count) {
    if (count > rest_.size()) {
      refuse();
    }
    return std::string(std::exchange(rest_, rest_.substr(count)).substr(0, count));
  }

  std::string take_word() {
    const auto is_in_word = [](unsigned char c) { return std::isalnum(c) || c == '_' || c == '.'; };
    return take(std::ranges::find_if_not(rest_, is_in_word) - rest_.begin());
  }

  static c10::IValue apply(std::string_view name, const Values& operands) {
    const NumberFunction function = number_function(name);
    if (!function) {
      throw Malformed("it calls the function '{:.60}', which libfsdp doesn't know", name);
    }
    return function(operands);
  }

  c10::IValue conditional() {
    c10::IValue value = operation(0);
    if (!accept("if ")) {
      return value;
    }
    c10::IValue condition = operation(0);
    expect("else ");
    return apply("ite", {condition, value, operation(0)});
  }

  // It takes the operators that bind tighter than `precedence`.
  c10::IValue operation(int precedence) {
    if (++depth_ > kMaxExpressionDepth) {
      throw Malformed("it has an expression that is nested more than {} deep", kMaxExpressionDepth);
    }
    c10::IValue value = operand();
    std::optional<c10::IValue> compared;  // The middle of `a < b < c`.
    while (true) {
      const auto* const infix = std::ranges::find_if(
          kInfixes, [&](const Infix& each) { return peek().starts_with(each.token); });
      if (infix == kInfixes.end() || infix->precedence <= precedence) {
        --depth_;
        return value;
      }
      expect(infix->token);
      const c10::IValue right = operation(std::min(infix->precedence, kPower - 1));
      const bool compares = infix->precedence == kComparison;
      value = compares && compared
                  ? apply("and_", {value, apply(infix->function, {*compared, right})})
                  : apply(infix->function, {value, right});
      compared = compares ? std::optional(right) : std::nullopt;
    }
  }

  c10::IValue operand() {
    if (accept("not ")) {
      return apply("not", {operation(kComparison - 1)});
    }
    if (accept("-")) {
      return apply("neg", {operation(kPower - 1)});
    }
    if (accept("(")) {
      c10::IValue value = conditional();
      expect(")");
      return value;
    }
    if (accept("Symbol('")) {
      const std::string name = take_word();
      take(rest_.find(')'));
      expect(")");
      return (*lookup_)(name);
    }
    if (rest_.starts_with("L[")) {
      return (*lookup_)(take_source());
    }
    return !rest_.empty() && std::isdigit(static_cast<unsigned char>(rest_[0])) != 0 ? number()
                                                                                     : named();
  }

  std::string take_source() {
    std::string source = take(1);
    while (rest_.starts_with('[') || rest_.starts_with('.') || rest_.starts_with("()")) {
      const std::size_t length = rest_[0] == '(' ? 2 : std::min(rest_.find(']'), rest_.size()) + 1;
      source += rest_[0] == '.' ? take_word() : take(length);
    }
    return source;
  }

  c10::IValue number() {
    std::int64_t integer = 0;
    double real = 0;
    const auto as_integer = std::from_chars(rest_.begin(), rest_.end(), integer);
    const auto as_real = std::from_chars(rest_.begin(), rest_.end(), real);
    take(as_real.ptr - rest_.begin());
    return as_integer.ptr == as_real.ptr && as_integer.ec == std::errc() ? c10::IValue(integer)
                                                                         : c10::IValue(real);
  }

  c10::IValue named() {
    const std::string name = take_word();
    if (name.empty()) {
      refuse();
    }
    if (name == "True" || name == "False") {
      return name == "True";
    }
    if (!accept("(")) {
      return (*lookup_)(name);
    }
    Values operands{conditional()};
    while (accept(",")) {
      operands.push_back(conditional());
    }
    expect(")");
    return apply(name, operands);
  }

  std::string_view rest_;
  const Lookup* lookup_;
  int depth_ = 0;
};

}  // namespace

c10::IValue evaluate(std::string_view text, const Lookup& lookup) {
  return Evaluator(text, lookup).whole();
}

}  // namespace fsdp::detail::importing

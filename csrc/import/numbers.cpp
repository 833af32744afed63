#include "import/numbers.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "state/files/json.h"

namespace fsdp::detail::importing {
namespace {

using Operands = std::span<const c10::IValue>;
using Int = std::int64_t;

std::optional<Int> whole_number(const c10::IValue& number) {
  if (number.isBool()) {
    return number.toBool() ? 1 : 0;
  }
  return number.isInt() ? std::optional(number.toInt()) : std::nullopt;
}

c10::IValue narrowed(double number) {
  constexpr double kLimit = 9e18;
  return std::abs(number) < kLimit ? c10::IValue(static_cast<Int>(number)) : c10::IValue(number);
}

template <typename Function>
NumberFunction taking(std::size_t count, const Function& function) {
  return [=](Operands operands) {
    if (operands.size() != count) {
      throw Malformed("expected {} numbers, found {}", count, operands.size());
    }
    return c10::IValue(function(operands));
  };
}

// `exact` returns nothing where only a float can hold the result. SymPy passes many operands.
template <typename Exact, typename Inexact>
NumberFunction arithmetic(Exact exact, Inexact inexact) {
  return [=](Operands operands) {
    if (operands.empty()) {
      throw Malformed("expected numbers, found none");
    }
    return std::accumulate(
        operands.begin() + 1, operands.end(), operands.front(),
        [=](const c10::IValue& a, const c10::IValue& b) {
          const auto left = whole_number(a);
          const auto right = whole_number(b);
          const auto result = left && right ? exact(*left, *right) : std::nullopt;
          return result ? c10::IValue(*result) : c10::IValue(inexact(as_float(a), as_float(b)));
        });
  };
}

template <typename Compare>
NumberFunction comparison(Compare compare) {
  return taking(2, [=](Operands x) {
    return x[0].isInt() && x[1].isInt() ? compare(x[0].toInt(), x[1].toInt())
                                        : compare(as_float(x[0]), as_float(x[1]));
  });
}

template <typename Combine>
NumberFunction bitwise(Combine combine) {
  return taking(2, [=](Operands x) {
    const Int bits = combine(whole_number(x[0]).value_or(0), whole_number(x[1]).value_or(0));
    return x[0].isBool() && x[1].isBool() ? c10::IValue(bits != 0) : c10::IValue(bits);
  });
}

NumberFunction of_float(double (*function)(double)) {
  return taking(1, [=](Operands x) { return function(as_float(x[0])); });
}

NumberFunction rounding(double (*function)(double)) {
  return taking(
      1, [=](Operands x) { return x[0].isInt() ? x[0] : narrowed(function(as_float(x[0]))); });
}

std::optional<Int> exact_sum(Int a, Int b) {
  return __builtin_add_overflow(a, b, &a) ? std::nullopt : std::optional(a);
}

std::optional<Int> exact_difference(Int a, Int b) {
  return __builtin_sub_overflow(a, b, &a) ? std::nullopt : std::optional(a);
}

std::optional<Int> exact_product(Int a, Int b) {
  return __builtin_mul_overflow(a, b, &a) ? std::nullopt : std::optional(a);
}

std::optional<Int> exact_quotient(Int a, Int b) {
  if (b == 0 || a == std::numeric_limits<Int>::min()) {
    return std::nullopt;
  }
  return (a / b) - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

std::optional<Int> exact_remainder(Int a, Int b) {
  if (!exact_quotient(a, b)) {
    return std::nullopt;
  }
  return (a % b) + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}

std::optional<Int> exact_power(Int base, Int exponent) {
  constexpr Int kBits = 64;
  std::optional<Int> power = exponent >= 0 && exponent < kBits ? std::optional(1) : std::nullopt;
  for (Int i = 0; i < exponent && power; ++i) {
    power = exact_product(*power, base);
  }
  return power;
}

std::map<std::string, NumberFunction> make_number_functions() {
  const auto add = arithmetic(exact_sum, std::plus());
  const auto subtract = arithmetic(exact_difference, std::minus());
  const auto multiply = arithmetic(exact_product, std::multiplies());
  const auto divide_down =
      arithmetic(exact_quotient, [](double a, double b) { return std::floor(a / b); });
  const auto power = arithmetic(exact_power, [](double a, double b) { return std::pow(a, b); });
  const auto negate = taking(1, [=](Operands x) { return subtract(Values{0, x[0]}); });
  const auto shift = [=](const NumberFunction& by) {
    return taking(2, [=](Operands x) { return by(Values{x[0], power(Values{2, x[1]})}); });
  };
  return {
      {"add", add},
      {"sum", add},
      {"sub", subtract},
      {"mul", multiply},
      {"floordiv", divide_down},
      {"mod",
       arithmetic(exact_remainder, [](double a, double b) { return a - (b * std::floor(a / b)); })},
      {"pow", power},
      {"truediv", taking(2, [](Operands x) { return as_float(x[0]) / as_float(x[1]); })},
      {"min", arithmetic([](Int a, Int b) { return std::optional(std::min(a, b)); },
                         [](double a, double b) { return std::min(a, b); })},
      {"max", arithmetic([](Int a, Int b) { return std::optional(std::max(a, b)); },
                         [](double a, double b) { return std::max(a, b); })},
      {"neg", negate},
      {"pos", add},
      {"abs", taking(1, [=](Operands x) { return as_float(x[0]) < 0 ? negate(x) : x[0]; })},
      {"lshift", shift(multiply)},
      {"rshift", shift(divide_down)},
      {"eq", comparison(std::equal_to())},
      {"ne", comparison(std::not_equal_to())},
      {"lt", comparison(std::less())},
      {"le", comparison(std::less_equal())},
      {"gt", comparison(std::greater())},
      {"ge", comparison(std::greater_equal())},
      {"and_", bitwise(std::bit_and())},
      {"or_", bitwise(std::bit_or())},
      {"not", taking(1, [](Operands x) { return as_float(x[0]) == 0; })},
      {"ite", taking(3, [](Operands x) { return as_float(x[0]) != 0 ? x[1] : x[2]; })},
      {"int", rounding(std::trunc)},
      {"integer", rounding(std::trunc)},
      {"trunc", rounding(std::trunc)},
      {"floor", rounding(std::floor)},
      {"ceil", rounding(std::ceil)},
      {"round", rounding(std::nearbyint)},
      {"float", taking(1, [](Operands x) { return as_float(x[0]); })},
      {"sqrt", of_float(std::sqrt)},
      {"log2", of_float(std::log2)},
      {"sin", of_float(std::sin)},
      {"cos", of_float(std::cos)},
  };
}

}  // namespace

double as_float(const c10::IValue& number) {
  if (const auto whole = whole_number(number)) {
    return static_cast<double>(*whole);
  }
  if (!number.isDouble()) {
    throw Malformed("expected a number, found {}", number.tagKind());
  }
  return number.toDouble();
}

NumberFunction number_function(std::string_view name) {
  static const auto functions = make_number_functions();
  for (const std::string_view prefix :
       {"_operator.", "math.", "builtins.", "torch.sym_", "torch._sym_"}) {
    name.remove_prefix(name.starts_with(prefix) ? prefix.size() : 0);
  }
  std::string key(name);
  std::ranges::transform(key, key.begin(), [](unsigned char c) { return std::tolower(c); });
  return functions.contains(key) ? functions.at(key) : nullptr;
}

}  // namespace fsdp::detail::importing

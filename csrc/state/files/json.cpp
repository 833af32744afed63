#include "state/files/json.h"

#include <limits>

namespace fsdp::detail {
namespace {

constexpr int kMaxNesting = 64;

[[noreturn]] void expected(const char* what, const Json& found) {
  throw Malformed("expected {}, found {}", what,
                  found.is_number() ? found.dump() : found.type_name());
}

}  // namespace

void check_json_limits(std::string_view text, std::int64_t max_values) {
  int depth = 0;
  std::int64_t values = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '\0') {  // The parser would take it for the end.
      throw Malformed("it has a zero byte where JSON should be");
    }
    if (quoted) {
      i += letter == '\\' ? 1 : 0;
      quoted = letter != '"';
    } else if (letter == '"') {
      quoted = true;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > kMaxNesting) {
      throw Malformed("its JSON is nested more than {} deep", kMaxNesting);
    } else if ((letter == '[' || letter == '{' || letter == ',') && ++values > max_values) {
      throw Malformed("its JSON has more than {} values", max_values);
    }
  }
}

Json parse_json(std::string_view text, std::int64_t max_values) {
  check_json_limits(text, max_values);
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {  // Its own message may quote megabytes.
    throw Malformed("its JSON is invalid at byte {} of {}", error.byte, text.size());
  }
}

std::int64_t integer_in(const Json& json) {
  if (!json.is_number_integer() ||
      (json.is_number_unsigned() &&
       std::cmp_greater(json.get<std::uint64_t>(), std::numeric_limits<std::int64_t>::max()))) {
    expected("an integer below 2^63", json);
  }
  return json.get<std::int64_t>();
}

std::int64_t count_in(const Json& json) {
  const std::int64_t count = integer_in(json);
  if (count < 0) {
    expected("0 or more", json);
  }
  return count;
}

std::vector<std::int64_t> counts_in(const Json& json) {
  std::vector<std::int64_t> counts;
  for (const Json& element : list_in(json)) {
    counts.push_back(count_in(element));
  }
  return counts;
}

const Json::array_t& list_in(const Json& json) {
  if (!json.is_array()) {
    expected("a list", json);
  }
  return json.get_ref<const Json::array_t&>();
}

const Json::object_t& object_in(const Json& json) {
  if (!json.is_object()) {
    expected("an object", json);
  }
  return json.get_ref<const Json::object_t&>();
}

}  // namespace fsdp::detail

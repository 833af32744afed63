#pragma once

// JSON from files that nobody vouches for.

#include <nlohmann/json.hpp>

#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "state/files/file.h"

namespace fsdp::detail {

using Json = nlohmann::json;

/// Something wrong with a file's contents. `interpreting` adds which file.
class Malformed : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Malformed(fmt::format_string<Args...> message, Args&&... args)
      : std::runtime_error(fmt::format(message, std::forward<Args>(args)...)) {}
};

/// Runs a function that takes JSON apart, and puts the subject in front of its complaints.
template <typename Function>
auto concerning(std::string_view kind, std::string_view name, const Function& function) {
  try {
    return function();
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();  // It begins with a code in brackets.
    throw Malformed("{} '{}': {}", kind, name, what.substr(what.find(']') + 2));
  } catch (const Malformed& error) {
    throw Malformed("{} '{}': {}", kind, name, error.what());
  }
}

/// The same for a whole file, as a CheckpointError.
template <typename Function>
auto interpreting(const fs::path& path, const Function& function) {
  try {
    return concerning("malformed file", path.native(), function);
  } catch (const Malformed& error) {
    fail<CheckpointError>("{}", error.what());
  }
}

/// A parsed value takes up to 200 bytes, and may have taken three in the text.
inline constexpr std::int64_t kMaxJsonValues = 2'000'000;

/// Throws Malformed for more values, and for deep nesting, which copying or printing would follow
/// until the stack ends. It allocates nothing.
void check_json_limits(std::string_view text, std::int64_t max_values = kMaxJsonValues);

/// Checks those limits first.
Json parse_json(std::string_view text, std::int64_t max_values = kMaxJsonValues);

// The library's own conversions would take a fraction for an integer, or a number for a list.
std::int64_t integer_in(const Json& json);
std::int64_t count_in(const Json& json);  ///< Not negative.
std::vector<std::int64_t> counts_in(const Json& json);
const Json::array_t& list_in(const Json& json);
const Json::object_t& object_in(const Json& json);

}  // namespace fsdp::detail

#include <fmt/format.h>
#include <fsdp/options.h>
#include <fsdp/wrap.h>

#include <string_view>
#include <vector>

namespace fsdp::wrap {
namespace {

// `reached[i]` says that the pattern so far can match the first i characters.
bool matches(std::string_view pattern, std::string_view path) {
  std::vector<bool> reached(path.size() + 1);
  reached[0] = true;
  while (!pattern.empty()) {
    const bool crosses_dots = pattern.starts_with("**");
    const char wanted = pattern.front();
    pattern.remove_prefix(crosses_dots ? 2 : 1);
    std::vector<bool> next(path.size() + 1);
    next[0] = wanted == '*' && reached[0];
    for (std::size_t i = 0; i < path.size(); ++i) {
      const bool in_name = crosses_dots || path[i] != '.';
      next[i + 1] = wanted == '*' ? reached[i + 1] || (next[i] && in_name)
                                  : reached[i] && (wanted == '?' ? in_name : wanted == path[i]);
    }
    reached = std::move(next);
  }
  return reached.back();
}

Policy described(Policy policy, std::string description) {
  policy.description = std::move(description);
  return policy;
}

}  // namespace

Policy custom(std::function<bool(const Candidate&, ShardOptions&)> selects) {
  return {.selects = std::move(selects), .description = "custom"};
}

Policy custom(std::function<bool(const Candidate&)> selects) {
  if (!selects) {
    return {};
  }
  return custom(
      [selects = std::move(selects)](const Candidate& candidate, ShardOptions& /*options*/) {
        return selects(candidate);
      });
}

Policy by_size(std::int64_t min_numel) {
  return described(custom([=](const Candidate& c) { return c.numel > 0 && c.numel >= min_numel; }),
                   fmt::format("by_size({})", min_numel));
}

Policy by_name(const std::string& pattern) {
  return described(custom([=](const Candidate& c) { return matches(pattern, c.path); }),
                   fmt::format("by_name(\"{}\")", pattern));
}

}  // namespace fsdp::wrap

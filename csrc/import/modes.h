#pragma once

// Export and tracing record one path through Python's code, so a graph is fixed in training or in
// evaluation mode. It doesn't say which, but its operators do.

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <map>
#include <optional>
#include <string>

namespace fsdp::detail::importing {

class FixedModes {
 public:
  /// Gives an argument's value if the operator has that argument and it is a constant.
  using Constants = std::function<std::optional<c10::IValue>(std::string_view name)>;

  /// Notes one operator of the module with that path.
  void note(const std::string& path, const c10::OperatorHandle& op, const Constants& constants);

  /// Whether the graph as a whole is in training mode. If nothing tells, it counts as that.
  [[nodiscard]] bool is_training() const;

  /// Whether some operators are in training mode, and none is in evaluation mode.
  [[nodiscard]] bool only_trains() const { return !any_.trains.empty() && any_.evaluates.empty(); }

  /// The name of an operator of that module which would not behave as that mode demands.
  [[nodiscard]] std::optional<std::string> obstacle(const std::string& path, bool training) const;

 private:
  // Each is the name of one such operator, or empty.
  struct Evidence {
    std::string trains;     // Such as dropout that is on.
    std::string evaluates;  // Such as dropout that is off.
    std::string draws;      // Any other random one, which may have been in an `if self.training`.
  };

  std::map<std::string, Evidence> modules_;
  Evidence any_;
};

}  // namespace fsdp::detail::importing

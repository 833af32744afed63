#pragma once

namespace fsdp {

/// While this guard lives, the thread's operators see only this rank's rows of a shard, of its
/// gradient, or of a sharded tensor computed from them, and they return plain tensors. Without it,
/// an operator such as a norm or a random fill acts on the whole parameter. A backward that starts
/// inside the scope counts as inside it, on whichever thread it runs.
class LocalScope {
 public:
  /// Enters the scope. It doesn't communicate, and scopes may be nested.
  LocalScope();
  ~LocalScope();
  LocalScope(const LocalScope&) = delete;
  LocalScope& operator=(const LocalScope&) = delete;

  /// Returns whether the calling thread is inside such a scope.
  static bool is_active();

 private:
  bool was_active_;
};

}  // namespace fsdp

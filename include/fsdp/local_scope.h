#pragma once

namespace fsdp {

/// While one lives on this thread, operators on shards and their gradients act on this rank's rows.
/// Outside it, those that would silently stand in for the whole parameter (a norm, a random fill)
/// are refused.
class LocalScope {
 public:
  LocalScope();
  ~LocalScope();
  LocalScope(const LocalScope&) = delete;
  LocalScope& operator=(const LocalScope&) = delete;

  static bool is_active();
};

}  // namespace fsdp

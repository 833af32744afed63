#pragma once

namespace fsdp {

/// While one lives on this thread, operators on shards, on their gradients and on what was computed
/// from either act on this rank's rows, and give plain tensors. Outside it, those that need the
/// whole parameter (a norm, a random fill) act on the whole. A backward that begins inside it is
/// inside it too, on whichever thread it runs.
class LocalScope {
 public:
  LocalScope();
  ~LocalScope();
  LocalScope(const LocalScope&) = delete;
  LocalScope& operator=(const LocalScope&) = delete;

  static bool is_active();

 private:
  bool was_active_;
};

}  // namespace fsdp

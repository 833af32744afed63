#pragma once

namespace fsdp::detail {

class Watch;

/// The running watches of this process, which must hear of its exit and its forks.
class Watches {
 public:
  static void add(Watch& watch);

  /// Returns false if it wasn't there. A forked child has none.
  static bool remove(Watch& watch);

 private:
  static void at_exit(int status, void* argument);
  static void before_fork();
  static void after_fork(bool in_child);
};

}  // namespace fsdp::detail

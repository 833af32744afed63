#pragma once

namespace fsdp::detail {

/// Something that must hear of this process's exit and of its forks.
class ProcessListener {
 public:
  virtual ~ProcessListener() = default;
  virtual void note_exit(int status) = 0;
  virtual void before_fork() = 0;
  virtual void after_fork(bool in_child) = 0;
};

void add_process_listener(ProcessListener& listener);

/// Returns false if it wasn't there. A forked child has none.
bool remove_process_listener(ProcessListener& listener);

}  // namespace fsdp::detail

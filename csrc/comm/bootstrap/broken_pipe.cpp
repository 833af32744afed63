#include "comm/bootstrap/broken_pipe.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>

namespace fsdp::detail {
namespace {

void on_broken_pipe(int signal) {
  const int saved = errno;
  // With no events asked for, only errors count.
  std::array<pollfd, 2> outputs{{{STDOUT_FILENO, 0, 0}, {STDERR_FILENO, 0, 0}}};
  ::poll(outputs.data(), outputs.size(), 0);
  for (const pollfd& output : outputs) {
    if (output.revents != 0 && output.revents != POLLNVAL) {
      static_cast<void>(std::signal(signal, SIG_DFL));
      static_cast<void>(std::raise(signal));
    }
  }
  errno = saved;
}

}  // namespace

void survive_broken_sockets() {
  struct sigaction action{};
  if (::sigaction(SIGPIPE, nullptr, &action) == 0 && action.sa_handler == SIG_DFL) {
    action.sa_handler = on_broken_pipe;
    action.sa_flags = SA_RESTART;
    ::sigaction(SIGPIPE, &action, nullptr);
  }
}

}  // namespace fsdp::detail

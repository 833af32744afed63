#include "ranks.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <map>
#include <optional>
#include <system_error>
#include <utility>

// NOLINTBEGIN(concurrency-mt-unsafe, cppcoreguidelines-pro-type-vararg): one thread, POSIX calls.
namespace fsdp::run {
namespace {

using Clock = std::chrono::steady_clock;

// After a failure the other ranks get a moment to print their own errors.
constexpr std::chrono::seconds kTimeToReport{3};
constexpr int kSignalBase = 128;
constexpr int kCannotRun = 127;

void check(bool ok, const char* what) {
  if (!ok) {
    throw std::system_error(errno, std::generic_category(), what);
  }
}

void say(const std::string& text) {
  std::cerr << "fsdp-run: " + text + "\n";  // One write, so that no rank's output splits it.
}

void set(const char* name, int value, bool overwrite = true) {
  ::setenv(name, std::to_string(value).c_str(), overwrite ? 1 : 0);
}

// Rank 0 inherits the socket, so no other process can take the port in between.
int open_store_socket() {
  const int socket = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  check(socket >= 0 && ::bind(socket, generic, size) == 0 && ::listen(socket, SOMAXCONN) == 0 &&
            ::getsockname(socket, generic, &size) == 0,
        "can't listen on 127.0.0.1");
  ::setenv("MASTER_ADDR", "127.0.0.1", 1);
  set("MASTER_PORT", ntohs(address.sin_port));
  return socket;
}

void describe_job(int count) {
  cpu_set_t allowed;
  const int cores = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(::sysconf(_SC_NPROCESSORS_ONLN));
  set("OMP_NUM_THREADS", std::max(1, cores / count), /*overwrite=*/false);
  set("WORLD_SIZE", count);
  set("LOCAL_WORLD_SIZE", count);
  ::unsetenv("TORCHELASTIC_USE_AGENT_STORE");
  ::unsetenv("FSDP_STORE_FD");
}

class Job {
 public:
  explicit Job(std::chrono::seconds grace) : grace_(grace) {
    ::sigemptyset(&signals_);
    ::sigaddset(&signals_, SIGCHLD);
    for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
      // One that is ignored, as under nohup, would be heard again if we blocked it.
      if (struct sigaction action{};
          ::sigaction(signal, nullptr, &action) == 0 && action.sa_handler != SIG_IGN) {
        ::sigaddset(&signals_, signal);
      }
    }
    check(std::signal(SIGCHLD, SIG_DFL) != SIG_ERR, "can't watch the ranks");
    ::sigprocmask(SIG_BLOCK, &signals_, &old_mask_);
  }
  ~Job() { ::sigprocmask(SIG_SETMASK, &old_mask_, nullptr); }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  [[nodiscard]] bool may_restart() const { return may_restart_; }

  // Returns false if the program could not be run.
  bool start(int rank, std::vector<std::string> command, int store_socket) {
    std::array<int, 2> report{};
    check(::pipe2(report.data(), O_CLOEXEC) == 0, "can't make a pipe");
    const pid_t launcher = ::getpid();
    const pid_t pid = ::fork();
    check(pid >= 0, "can't start a rank");
    if (pid == 0) {
      const int error = become(rank, command, store_socket, launcher);
      ::_exit(::write(report[1], &error, sizeof error) > 0 ? kCannotRun : 1);
    }
    ::close(report[1]);
    int error = 0;
    const bool failed = ::read(report[0], &error, sizeof error) > 0;
    ::close(report[0]);
    running_[pid] = rank;
    if (failed) {
      say("can't run " + command.front() + ": " + std::strerror(error));
      status_ = kCannotRun;
      may_restart_ = false;
      send(SIGKILL);
    }
    return !failed;
  }

  int wait() {
    while (!running_.empty()) {
      const int signal = next_signal();
      if (signal == SIGCHLD) {
        reap();
      } else if (signal > 0) {
        status_ = status_ == 0 ? kSignalBase + signal : status_;
        // A second Ctrl-C doesn't wait. A scheduler may send SIGTERM twice while the ranks save.
        send(signalled_ && signal != SIGTERM ? SIGKILL : signal);
        may_restart_ = false;
      } else if (deadline_ && Clock::now() >= *deadline_) {
        say(signalled_ ? "killing the ranks that did not stop" : "stopping the other ranks");
        send(signalled_ ? SIGKILL : SIGTERM);
      }
    }
    return status_;
  }

 private:
  // Returns only if the program could not be run, with the reason.
  int become(int rank, std::vector<std::string>& command, int store_socket, pid_t launcher) const {
    // In a session of its own, a rank gets Ctrl-C once, from us, and so do its children.
    ::setsid();
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != launcher) {
      return ESRCH;
    }
    ::sigprocmask(SIG_SETMASK, &old_mask_, nullptr);
    set("RANK", rank);
    set("LOCAL_RANK", rank);
    if (rank == 0) {
      set("FSDP_STORE_FD", ::dup(store_socket));
    } else {
      ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    }
    std::vector<char*> arguments(command.size() + 1);
    std::ranges::transform(command, arguments.begin(), [](std::string& s) { return s.data(); });
    ::execvp(arguments.front(), arguments.data());
    return errno;
  }

  [[nodiscard]] int next_signal() const {
    if (!deadline_) {
      return ::sigwaitinfo(&signals_, nullptr);
    }
    const auto left = std::max(*deadline_ - Clock::now(), Clock::duration::zero());
    const auto seconds = std::chrono::floor<std::chrono::seconds>(left);
    const timespec timeout{seconds.count(), std::chrono::nanoseconds(left - seconds).count()};
    return ::sigtimedwait(&signals_, nullptr, &timeout);
  }

  void send(int signal) {
    for (const auto& [pid, rank] : running_) {
      // A rank that saves on SIGTERM still needs its data loader's workers. They go when it has.
      ::kill(signal == SIGTERM ? pid : -pid, signal);
      ::kill(-pid, SIGCONT);  // A stopped rank hears nothing else.
    }
    if (!std::exchange(signalled_, true) || signal == SIGKILL) {
      deadline_ = Clock::now() + grace_;
    }
  }

  void reap() {
    int status = 0;
    for (pid_t pid = 0; (pid = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto ended = running_.extract(pid);
      if (ended.empty() || (status == 0 && status_ == 0)) {
        continue;
      }
      ::kill(-pid, SIGKILL);  // Whatever the rank had started.
      if (signalled_ || status == 0) {
        continue;
      }
      const bool killed = WIFSIGNALED(status);
      const int number = killed ? WTERMSIG(status) : WEXITSTATUS(status);
      say("rank " + std::to_string(ended.mapped()) +
          (killed ? " was killed by signal " + std::to_string(number) + " (" + ::strsignal(number) +
                        ")"
                  : " exited with status " + std::to_string(number)) +
          (status_ == 0 ? "" : ", after that"));
      if (status_ == 0) {
        status_ = killed ? kSignalBase + number : number;
        deadline_ = Clock::now() + kTimeToReport;
      }
    }
  }

  std::chrono::seconds grace_;
  sigset_t signals_{};
  sigset_t old_mask_{};
  std::map<pid_t, int> running_;
  std::optional<Clock::time_point> deadline_;
  bool signalled_ = false;
  bool may_restart_ = true;
  int status_ = 0;
};

}  // namespace

int run_ranks(const Options& options) {
  describe_job(options.ranks);
  for (int restarts = 0;; ++restarts) {
    set("TORCHELASTIC_RESTART_COUNT", restarts);
    const int store_socket = open_store_socket();
    Job job(options.grace);
    for (int rank = 0; rank < options.ranks && job.start(rank, options.command, store_socket);) {
      ++rank;
    }
    ::close(store_socket);
    const int status = job.wait();
    if (status == 0 || !job.may_restart() || restarts == options.max_restarts) {
      return status;
    }
    say("restart " + std::to_string(restarts + 1) + " of " + std::to_string(options.max_restarts));
  }
}

}  // namespace fsdp::run
// NOLINTEND(concurrency-mt-unsafe, cppcoreguidelines-pro-type-vararg)

#pragma once

// Kills a rank at one of its calls to the file system, drawn at random, or at a random time. The
// ranks are forks of this process, which saves loading LibTorch for each.

#include <dlfcn.h>
#include <fsdp/fsdp.h>
#include <netinet/in.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <functional>
#include <iostream>
#include <random>
#include <thread>

namespace killing {

/// What a rank does. It never returns, and calls its argument once it may be killed.
using Program = std::function<void(const std::function<void()>&)>;

/// In memory that the ranks share with this process.
struct Shared {
  std::atomic<bool> started = false;
  std::atomic<int> calls_left = 0;  ///< The victim dies when this falls to 0.
  std::atomic<std::int64_t> saved = 0;
  std::atomic<std::int64_t> refused = 0;
  bool has_links = true;
};

inline Shared* shared = nullptr;   // NOLINT(*-non-const-global-variables)
inline bool counts_calls = false;  // NOLINT(*-non-const-global-variables)

template <typename... Args>
int counted(const char* name, Args... args) {
  if (counts_calls && --shared->calls_left == 0) {
    static_cast<void>(std::raise(SIGKILL));
  }
  return reinterpret_cast<int (*)(Args...)>(::dlsym(RTLD_NEXT, name))(args...);
}

inline void require(bool condition, const std::string& claim) {
  if (!condition) {
    throw std::logic_error("it is not so that " + claim);
  }
}

inline std::string free_port() {
  const int probe = ::socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{
      .sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
  socklen_t length = sizeof address;
  require(::bind(probe, reinterpret_cast<sockaddr*>(&address), length) == 0, "a port is free");
  ::getsockname(probe, reinterpret_cast<sockaddr*>(&address), &length);
  ::close(probe);
  return std::to_string(ntohs(address.sin_port));
}

inline pid_t start_rank(const Program& program, bool victim,
                        const std::map<std::string, std::string>& variables) {
  const pid_t child = ::fork();
  if (child == 0) {
    for (const auto& [name, value] : variables) {
      ::setenv(name.c_str(), value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): a new process.
    }
    try {
      program([victim] {
        shared->started = true;
        counts_calls = victim;
      });
    } catch (const fsdp::CommError& error) {
      std::cerr << (victim ? c10::str(error.what(), "\n") : "");  // The others expect one.
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
      std::_Exit(1);
    }
    std::_Exit(0);
  }
  return child;
}

/// Runs the program on 1 to 3 ranks, until one is killed.
inline void run_round(const Program& program, int round, std::mt19937& random) {
  const int size = 1 + static_cast<int>(random() % 3);
  const int victim = random() % 3 == 0 ? size - 1 : 0;  // Rank 0 has the most to do.
  const bool by_time = round % 4 == 3;
  shared->started = false;
  shared->calls_left = by_time ? -1 : 1 + static_cast<int>(random() % (victim == 0 ? 150 : 16));
  const std::string port = free_port();
  std::vector<pid_t> ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank] = start_rank(program, rank == victim,
                             {{"RANK", std::to_string(rank)},
                              {"LOCAL_RANK", std::to_string(rank)},
                              {"WORLD_SIZE", std::to_string(size)},
                              {"MASTER_ADDR", "127.0.0.1"},
                              {"MASTER_PORT", port}});
    std::this_thread::sleep_for(std::chrono::milliseconds(rank == 0 ? 30 : 0));  // For its store.
  }
  if (by_time) {
    for (int i = 0; i < 30'000 && !shared->started; ++i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 50'000));
    ::kill(ranks[victim], SIGKILL);
  }
  bool as_planned = true;
  std::string statuses;
  for (int rank = 0; rank < size; ++rank) {  // The others must stop by themselves.
    int status = 0;
    ::waitpid(ranks[rank], &status, 0);
    as_planned &= status == (rank == victim ? SIGKILL : 0);
    statuses += c10::str(" ", status);
  }
  require(as_planned && shared->started, c10::str("round ", round, " ended with the kill of rank ",
                                                  victim, "; the wait statuses are", statuses));
}

}  // namespace killing

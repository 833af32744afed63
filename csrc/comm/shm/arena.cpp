#include "comm/shm/arena.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <csignal>
#include <string_view>
#include <system_error>
#include <tuple>

#include "support/align.h"
#include "support/fail.h"

namespace fsdp::shm {
namespace {

constexpr std::int64_t kCacheLine = 64;

// Smaller blocks come and go without a system call.
constexpr std::int64_t kLargeBlock = 65536;

struct Arenas {
  std::mutex mutex;
  Arena* own = nullptr;
  std::map<std::string, std::weak_ptr<char>> views;
};

Arenas& arenas() {
  static auto* const instance = new Arenas;  // A static model may outlive a static.
  return *instance;
}

// What reads through a raw pointer in a forked child passes no check of the engine's, and crashes.
// This says why first, and then leaves the signal to whoever had it.
void explain_faults_in(const Arena& closed) {
  static const Arena* arena = nullptr;
  static struct sigaction before{};
  if (std::exchange(arena, &closed) != nullptr) {
    return;
  }
  struct sigaction action{};
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  action.sa_sigaction = [](int signal, siginfo_t* info, void* /*context*/) {
    constexpr std::string_view kWhy =
        "libfsdp: a forked child touched a sharded model's memory, which is the parent's. Give the "
        "child a copy that was made before the fork.\n";
    const bool is_fault = info->si_code > 0;  // It happens again, and one that was sent doesn't.
    if (is_fault && arena->holds(info->si_addr)) {
      std::ignore = ::write(STDERR_FILENO, kWhy.data(), kWhy.size());
    }
    ::sigaction(signal, &before, nullptr);
    if (!is_fault) {
      std::ignore = std::raise(signal);
    }
  };
  ::sigaction(SIGSEGV, &action, &before);
}

// Twice the memory leaves room for holes. It costs only addresses, unless those are rationed.
std::int64_t choose_capacity() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    throw std::system_error(std::make_error_code(std::errc::not_enough_memory),
                            "ulimit -v leaves too little shared memory");
  }
  struct sysinfo machine{};
  ::sysinfo(&machine);
  return static_cast<std::int64_t>(2 * (machine.totalram + machine.totalswap) * machine.mem_unit);
}

}  // namespace

Arena::Arena(std::int64_t capacity)
    : capacity_(capacity),
      file_(detail::SharedFile::create(capacity)),
      base_(file_.map()),
      unused_{{0, capacity}} {}

Arena& Arena::own() {
  static std::once_flag once;
  std::call_once(once, [] {
    ::pthread_atfork(nullptr, nullptr, [] {
      if (Arena* const parents = std::exchange(arenas().own, nullptr)) {
        parents->inherited_ = true;
        ::mprotect(parents->base(), parents->capacity_, PROT_NONE);
        explain_faults_in(*parents);
      }
    });
  });
  const std::scoped_lock lock(arenas().mutex);
  if (arenas().own == nullptr) {
    arenas().own = new Arena(choose_capacity());
  }
  return *arenas().own;
}

std::shared_ptr<char> Arena::view_of(const std::string& locator) {
  const std::scoped_lock lock(arenas().mutex);
  std::shared_ptr<char> view = arenas().views[locator].lock();
  if (!view) {
    arenas().views[locator] = view = detail::SharedFile::open(locator).map();
  }
  return view;
}

bool Arena::holds(const void* data) const {
  const auto* const byte = static_cast<const char*>(data);
  return std::less_equal<>()(base(), byte) && std::less<>()(byte, base() + capacity_);
}

Arena::Block Arena::allocate(std::int64_t bytes) {
  bytes = detail::round_up(std::max<std::int64_t>(bytes, 1), kCacheLine);
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::find_if(
      unused_, [&](const auto& range) { return range.second - range.first >= bytes; });
  Block block(nullptr, Free{this, bytes});
  if (found != unused_.end()) {
    const auto [start, end] = *found;
    unused_.erase(found);
    if (start + bytes < end) {
      unused_[start + bytes] = end;
    }
    block.reset(base() + start);
  }
  lock.unlock();
  // A page that can't be had is an error here, and would be a SIGBUS later.
  const auto has_pages = [&] {
    return bytes < kLargeBlock ||
           ::fallocate(file_.descriptor(), 0, block.get() - base(), bytes) == 0 ||
           (errno != ENOSPC && errno != ENOMEM);
  };
  if (!block || !has_pages()) {
    detail::fail<Error>("not enough memory: can't allocate {} bytes of shared memory", bytes);
  }
  return block;
}

void Arena::free(const char* data, std::int64_t bytes) {
  if (inherited_) {
    return;
  }
  std::int64_t start = data - base();
  std::int64_t end = start + bytes;
  const std::scoped_lock lock(mutex_);
  if (auto after = unused_.extract(end)) {
    end = after.mapped();
  }
  if (const auto next = unused_.lower_bound(start);
      next != unused_.begin() && std::prev(next)->second == start) {
    start = std::prev(next)->first;
  }
  unused_[start] = end;
  if (bytes >= kLargeBlock) {
    ::fallocate(file_.descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, end - start);
  }
}

}  // namespace fsdp::shm

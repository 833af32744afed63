#include "comm/shm/ring.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <climits>
#include <sstream>

#include "compat/threads.h"
#include "support/fail.h"

namespace fsdp::shm {
namespace {

using std::chrono::milliseconds;

// Waking from sleep takes longer than most waits. The spin yields the core to any rank that wants
// it.
constexpr milliseconds kSpin(1);

// How often a sleeper looks for dead peers and for Ctrl-C.
constexpr milliseconds kNap(50);

// Fewer are not worth waking other threads for.
constexpr std::int64_t kTasksPerThread = 4;

}  // namespace

struct alignas(64) Ring::Slot {
  Collective collective;
  // Of the tasks in its rank's share.
  std::atomic<std::int64_t> claimed = 0;
  std::atomic<std::int64_t> finished = 0;

  struct Place {
    std::int64_t count = 0;
    std::int64_t input = 0;  // In its rank's arena.
    std::int64_t output = 0;
  };
  std::size_t segments = 0;
  std::array<Place, kMaxSegments> places;
};

// When a rank posts number n, it has completed n - kMaxOpen. So all have posted that, and have
// completed n - 2 kMaxOpen, whose slot is therefore free.
struct Ring::Header {
  alignas(64) std::atomic<std::int64_t> posted = 0;
  std::atomic<bool> closed = false;
  // The whole group sleeps on rank 0's.
  alignas(64) std::atomic<std::uint32_t> bell = 0;
  std::atomic<std::uint32_t> sleepers = 0;
  std::array<Slot, 2 * kMaxOpen> slots;
};

// The header is never freed, since a slower peer may still look at it.
Ring::Ring(int rank, milliseconds timeout)
    : rank_(rank),
      timeout_(timeout),
      arena_(&Arena::own()),
      own_(new (arena_->allocate(sizeof(Header)).release()) Header) {}

Ring::~Ring() {
  close();
}

std::string Ring::address() const {
  return fmt::format("{} {}", arena_->locator(), reinterpret_cast<char*>(own_) - arena_->base());
}

void Ring::connect(const std::vector<std::string>& addresses) {
  std::vector<Member> members;
  for (const std::string& address : addresses) {
    Member& member = members.emplace_back();
    std::int64_t offset = 0;
    std::istringstream(address) >> member.locator >> offset;
    member.base = member.locator == arena_->locator()
                      ? std::shared_ptr<char>(std::shared_ptr<void>(), arena_->base())
                      : Arena::view_of(member.locator);
    member.header = reinterpret_cast<Header*>(member.base.get() + offset);
  }
  members_ = std::move(members);
}

Ring::Slot& Ring::slot_of(std::size_t rank, std::int64_t number) const {
  return members_[rank].header->slots.at(number % (2 * kMaxOpen));
}

std::int64_t Ring::post(const Collective& collective, std::span<const Segment> segments) {
  Slot& slot = slot_of(rank_, posted_);
  slot.collective = collective;
  slot.segments = 0;
  for (const auto& [count, buffers] : segments) {
    slot.places.at(slot.segments++) = {count, buffers.input - arena_->base(),
                                       buffers.output - arena_->base()};
  }
  slot.claimed.store(0, std::memory_order_relaxed);
  slot.finished.store(0, std::memory_order_relaxed);
  own_->posted = ++posted_;
  wake_sleepers();
  return posted_ - 1;
}

bool Ring::is_posted_by_all(std::int64_t number) const {
  return std::ranges::all_of(members_, [&](const Member& m) { return m.header->posted > number; });
}

void Ring::await_posts(std::int64_t number) {
  await([&] { return is_posted_by_all(number); });
  const Slot& own = slot_of(rank_, number);
  for (std::size_t rank = 0; rank < members_.size(); ++rank) {
    if (const Slot& slot = slot_of(rank, number);
        slot.collective != own.collective || slot.segments != own.segments) {
      throw CommError(fmt::format("rank {} of the group issued {}, and rank {} {}", rank_,
                                  own.collective.describe(), rank, slot.collective.describe()));
    }
  }
}

c10::SmallVector<Buffers, 16> Ring::buffers_of(std::int64_t number, std::size_t segment) const {
  c10::SmallVector<Buffers, 16> buffers;
  for (std::size_t rank = 0; rank < members_.size(); ++rank) {
    const Slot::Place& place = slot_of(rank, number).places.at(segment);
    char* const base = members_[rank].base.get();
    buffers.push_back({.input = base + place.input, .output = base + place.output});
  }
  return buffers;
}

std::vector<Buffers> Ring::meet(const Collective& collective, Buffers own) {
  const std::int64_t number = post(collective, own);
  await_posts(number);
  const auto buffers = buffers_of(number, 0);
  return {buffers.begin(), buffers.end()};
}

void Ring::complete(std::int64_t number) {
  await_posts(number);
  const Collective collective = slot_of(rank_, number).collective;
  const std::int64_t tasks = collective.tasks_in_share(static_cast<int>(members_.size()));
  compat::on_threads(tasks / kTasksPerThread, [&] { work_on(number, collective); });
  for (std::size_t rank = 0; rank < members_.size(); ++rank) {
    await([&] { return slot_of(rank, number).finished == tasks; });
  }
}

void Ring::work_on(std::int64_t number, const Collective& collective) {
  const auto size = static_cast<int>(members_.size());
  const std::int64_t tasks = collective.tasks_in_share(size);
  for (int distance = 0; distance < size; ++distance) {
    const int owner = (rank_ + distance) % size;
    Slot& slot = slot_of(owner, number);
    while (slot.claimed < tasks) {
      const std::int64_t task = slot.claimed++;
      if (task >= tasks) {
        break;  // A peer took the last one.
      }
      for (std::size_t segment = 0; segment < slot.segments; ++segment) {
        Collective one = collective;
        one.count = slot.places.at(segment).count;
        one.do_task(buffers_of(number, segment), owner, task);
      }
      if (++slot.finished == tasks) {
        wake_sleepers();
      }
    }
  }
}

void Ring::await(c10::function_ref<bool()> is_over) {
  if (is_over()) {
    return;
  }
  detail::interpreter().block([&] {
    const auto end = std::chrono::steady_clock::now() + kSpin;
    while (!is_over() && std::chrono::steady_clock::now() < end) {
      ::sched_yield();
    }
    sleep_until(is_over);
  });
}

// The timeout counts naps, so that it stands still while the job is suspended.
void Ring::sleep_until(c10::function_ref<bool()> is_over) {
  Header& shared = *members_.front().header;
  for (milliseconds slept(0); !is_over();) {
    ++shared.sleepers;
    const std::uint32_t bell = shared.bell;
    const timespec nap{.tv_sec = 0, .tv_nsec = std::chrono::nanoseconds(kNap).count()};
    const bool is_quiet = !is_over() &&
                          ::syscall(SYS_futex, &shared.bell, FUTEX_WAIT, bell, &nap) != 0 &&
                          errno != EAGAIN;
    const bool napped = is_quiet && errno == ETIMEDOUT;
    --shared.sleepers;
    if (!is_quiet) {
      continue;
    }
    detail::interpreter().check_interrupt();
    slept += napped ? kNap : milliseconds(0);
    const std::string trouble =
        slept >= timeout_ ? fmt::format("timed out after {} ms", timeout_.count()) : find_trouble();
    if (!trouble.empty() && !is_over()) {  // A peer may have finished it before it went.
      throw CommError(trouble);
    }
  }
}

void Ring::wake_sleepers() const {
  if (Header& shared = *members_.front().header; shared.sleepers > 0) {
    ++shared.bell;
    ::syscall(SYS_futex, &shared.bell, FUTEX_WAKE, INT_MAX);
  }
}

std::string Ring::find_trouble() const {
  for (std::size_t rank = 0; rank < members_.size(); ++rank) {
    if (detail::SharedFile::is_abandoned(members_[rank].locator)) {
      return fmt::format("the process of rank {} of the group has ended", rank);
    }
  }
  const auto closed =
      std::ranges::find_if(members_, [](const Member& m) { return m.header->closed.load(); });
  return closed == members_.end()
             ? ""
             : fmt::format("rank {} of the group has closed it", closed - members_.begin());
}

void Ring::close() {
  if (!arena_->is_inherited()) {
    own_->closed = true;
  }
}

}  // namespace fsdp::shm

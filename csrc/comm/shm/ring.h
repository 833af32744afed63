#pragma once

// The ranks of one group, meeting in shared memory.
//
// Each rank *posts* a collective in a ring of its own. Once all have, whoever waits for it does the
// tasks of its own share, and then any that the others have not yet claimed. So a collective never
// needs a peer to come back for it, no thread runs in the background, and a rank that is ahead
// works for those behind.

#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "comm/shm/arena.h"
#include "comm/shm/collective.h"

namespace fsdp::shm {

/// One thread at a time may use it, but any may `close` it. A wait that can't end throws CommError.
class Ring {
 public:
  /// A rank must complete a collective before it posts this many more.
  static constexpr std::int64_t kMaxOpen = 128;

  /// Throws `std::system_error` if there is no shared memory, and so does `connect`.
  Ring(int rank, std::chrono::milliseconds timeout);
  ~Ring();
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

  [[nodiscard]] Arena& arena() const { return *arena_; }

  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }

  /// For the others' `connect`, which takes every rank's.
  [[nodiscard]] std::string address() const;
  void connect(const std::vector<std::string>& addresses);

  /// The buffers lie in the arena. Returns the collective's number, counted from 0.
  std::int64_t post(const Collective& collective, std::span<const Segment> segments);
  std::int64_t post(const Collective& collective, Buffers buffers) {
    return post(collective, std::array{Segment{collective.count, buffers}});
  }
  [[nodiscard]] bool is_posted_by_all(std::int64_t number) const;

  /// Returns when every rank has its result. Call it in the order of the numbers.
  void complete(std::int64_t number);

  /// For a caller that does the work itself, and has nothing open. Returns every rank's buffers,
  /// once all have come with the same collective.
  std::vector<Buffers> meet(const Collective& collective, Buffers own);

  /// Ends this rank's waits, and the others' waits for it.
  void close();

 private:
  struct Slot;
  struct Header;

  struct Member {
    std::string locator;
    std::shared_ptr<char> base;
    Header* header = nullptr;
  };

  [[nodiscard]] Slot& slot_of(std::size_t rank, std::int64_t number) const;
  void await_posts(std::int64_t number);
  [[nodiscard]] c10::SmallVector<Buffers, 16> buffers_of(std::int64_t number,
                                                         std::size_t segment) const;
  void work_on(std::int64_t number, const Collective& collective);
  void await(c10::function_ref<bool()> is_over);
  void sleep_until(c10::function_ref<bool()> is_over);
  void wake_sleepers() const;
  [[nodiscard]] std::string find_trouble() const;

  int rank_;
  std::chrono::milliseconds timeout_;
  Arena* arena_;
  Header* own_;
  std::vector<Member> members_;
  std::int64_t posted_ = 0;
};

}  // namespace fsdp::shm

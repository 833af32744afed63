#pragma once

// The ranks of one group, meeting in shared memory.
//
// Each rank *posts* a collective in a ring of its own. Once all have, whoever waits for it does the
// tasks of its own share, and then any that the others have not yet claimed. So a collective never
// needs a peer to come back for it, no thread runs in the background, and a rank that is ahead
// works for those behind.

#include <c10/util/FunctionRef.h>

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

  /// For the others' `connect`, which takes every rank's.
  [[nodiscard]] std::string address() const;
  void connect(const std::vector<std::string>& addresses);

  /// The buffers lie in the arena. Returns the collective's number, counted from 0.
  std::int64_t post(const Collective& collective, Buffers buffers);
  [[nodiscard]] bool is_posted_by_all(std::int64_t number) const;

  /// Returns when every rank has its result. Call it in the order of the numbers.
  void complete(std::int64_t number);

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
  void work_on(std::int64_t number, const Collective& collective, std::span<const Buffers> buffers);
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

#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "comm/transport/transport.h"
#include "memory/memory.h"
#include "param/digest.h"
#include "param/unit.h"
#include "trace/tracer.h"

namespace fsdp::detail {

/// Rows of a whole tensor, from the first up to the end.
struct RowSpan {
  std::int64_t first = 0;
  std::int64_t end = 0;
};

/// The bytes that this rank's rows of a parameter's sharded tensor and a span of its whole have in
/// common, in the one and in the other.
std::pair<at::Tensor, at::Tensor> common_rows(const Unit& unit, std::size_t index,
                                              const at::Tensor& rows, RowSpan span,
                                              const at::Tensor& span_bytes);

/// Keeps the gathered copies of units. The scheduler says when a copy comes and goes, the same on
/// every rank. This rank alone may keep one longer: *pinned* for an operator, or *held* until
/// further notice. Used under the engine's lock.
class Gatherer {
 public:
  /// `unshard()` holds a unit once however often it is called. Each `fsdp::call` has its own hold.
  enum class Holder : std::uint8_t { Unshard, Call };

  Gatherer(Memory& memory, Tracer& tracer) : memory_(&memory), tracer_(&tracer) {}

  // The scheduler's actions.
  void gather(const Unit& unit);
  void release(const Unit& unit);

  /// Starts to gather a flat shard into a buffer in the gathered form.
  Pending fill(const Unit& unit, const Buffer& flat_shard, const Buffer& full);

  /// Waits for any gather that still reads this rank's rows of the unit.
  void finish(const Unit& unit);

  /// Makes a resident unit's handles readable on the current stream, until `unpin`.
  void pin(const Unit& unit);
  void unpin(const Unit& unit);

  /// Pins the unit to a copy of the caller's own, in place of any other, until `unpin`.
  void pin_to(const Unit& unit, Lease full);

  /// The unit must be pinned.
  void hold(const Unit& unit, Holder holder);
  void let_go(const Unit& unit, Holder holder);

  /// Only a hold opens the handles' raw pointers, and a write through one would be lost with the
  /// copy. So a held copy is watched: this compares it with how it began, and ends the watch.
  void stop_watching(const Unit& unit);
  /// A unit whose copy has changed, once. If it `waits`, it compares those that are still held too.
  /// Otherwise it knows only what the device has finished.
  std::optional<std::string> take_lost_write(bool waits);

  /// Which holds are watched. By default it is those of `unshard()`, and a sample of the calls.
  enum class Watching : std::uint8_t { Some, All, None };
  void set_watching(Watching watching) { watching_ = watching; }

  /// Whether the unit can be used without the scheduler.
  [[nodiscard]] bool is_held(const Unit& unit) const;

  /// Ends every hold, and frees what was kept for a smaller group. All ranks do it at one meeting,
  /// after the releases.
  void expire(const Unit& unit, bool for_a_write = false);

  /// The holds of calls that a write has ended, which must be taken again.
  std::vector<UnitId> take_interrupted() { return std::exchange(interrupted_, {}); }

  /// Frees the device's memory of a unit that this rank has dropped, and of its exact unit.
  void drop(Unit& unit);

  /// For a unit that is neither resident nor ever will be again.
  void forget(const Unit& unit);

  /// The copy that the unit's handles point into, or null.
  [[nodiscard]] const Buffer* bound(const Unit& unit) const;

  /// Gathers are numbered from 1, the same on every rank.
  [[nodiscard]] std::int64_t count() const { return count_; }
  /// Of the copy that the unit is bound to.
  [[nodiscard]] std::int64_t number_of(const Unit& unit) const;

 private:
  struct Copy;

  struct Watched {
    std::string unit;
    PendingDigest before;
    PendingDigest after = before;
  };

  struct State {
    std::shared_ptr<Copy> latest;  // What the scheduler counts as resident.
    std::shared_ptr<Copy> bound;
    int pins = 0;
    int calls = 0;
    bool unsharded = false;
    bool is_open = false;
    std::int64_t holds = 0;
    std::optional<Watched> watched;
    Lease part;  // Under `reshard_after_forward = k`: this rank's kth of the last copy.
  };

  void start(const Unit& unit, const State& state, Copy& copy);
  std::shared_ptr<Buffer> rows_to_send(const Unit& unit);
  void free_latest(const Unit& unit, State& state, bool keep_part);
  void follow_holds(const Unit& unit, State& state);
  void compare(const State& state);
  [[nodiscard]] const State& state_of(const Unit& unit) const;

  Memory* memory_;
  Tracer* tracer_;
  std::unordered_map<UnitId, State> states_;
  std::vector<UnitId> interrupted_;
  Watching watching_ = Watching::Some;
  std::set<UnitId> watched_;
  std::deque<Watched> compared_;
  std::int64_t count_ = 0;
};

}  // namespace fsdp::detail

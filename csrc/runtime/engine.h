#pragma once

#include <fsdp/stats.h>

#include <atomic>
#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "comm/connect.h"
#include "comm/groups.h"
#include "compat/dispatch.h"
#include "runtime/coordinator.h"
#include "runtime/deferred.h"
#include "runtime/gatherer.h"
#include "runtime/graph_log.h"
#include "runtime/joining.h"
#include "runtime/memory.h"
#include "runtime/progress.h"
#include "runtime/reducer.h"
#include "runtime/thread_rule.h"
#include "runtime/tracer.h"
#include "runtime/unit.h"
#include "runtime/write_log.h"
#include "support/host.h"

namespace fsdp::detail {

/// Asks the other ranks for their rows of a sharded tensor.
struct RowRequest {
  UnitId unit = 0;
  std::size_t index = 0;
  std::uint64_t identity = 0;
  RowSpan span{};
  std::int64_t row_bytes = 0;
};

/// One rank's runtime for one world: it turns what the hooks see into the coordinator's events, and
/// the coordinator's actions into collectives. One lock serves the owner's thread and autograd's.
class Engine final : public std::enable_shared_from_this<Engine>, private Coordinator::Host {
 public:
  explicit Engine(const Connection& connection);
  ~Engine() override;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  [[nodiscard]] int rank() const { return groups_.world().rank(); }
  [[nodiscard]] int size() const { return groups_.world().size(); }
  [[nodiscard]] c10::Device device() const { return memory_.device(); }
  [[nodiscard]] std::string backend() const { return groups_.world().name(); }
  [[nodiscard]] bool can_make(const MeshShape& mesh) const { return groups_.can_make(mesh); }
  [[nodiscard]] Stats stats();
  [[nodiscard]] std::string summary();
  [[nodiscard]] MemoryReport memory_report();
  void reset_peak_stats();
  [[nodiscard]] Joining& joining() { return joining_; }
  [[nodiscard]] WriteLog& write_log() { return write_log_; }
  [[nodiscard]] std::int64_t passes() const { return progress_.passes(); }

  /// How many meetings have preceded a write to shards. All ranks have the same number.
  [[nodiscard]] std::int64_t rewrites() const { return rewrites_; }
  [[nodiscard]] std::int64_t meetings() const { return meetings_; }
  /// The meeting of the last BatchNorm that was synchronized with gradients off.
  std::int64_t last_sampling_norm = -1;
  /// It changes whenever this rank's shards may have.
  [[nodiscard]] std::int64_t epoch() const { return epoch_; }

  /// Around an operator on the unit's handles. Returns the gathered copy.
  const Buffer& begin_use(Unit& unit);
  void end_use(Unit& unit);

  /// Around an operator on a shard or on its gradient.
  void begin_local(bool writes_shard);
  void end_local();

  /// The program gets a plain tensor over a shard's rows. If it writes to that, the next use of the
  /// model gathers again.
  void hand_out(const at::Tensor& rows);

  /// After an operator on a handle that autograd has recorded.
  void note_recorded_use(const Managed& handle);

  /// Before an operator writes to the unit's gathered copy.
  void stop_watching(const Unit& unit);

  /// Before an operator on the result of one of the program's collectives; `end_local` follows.
  void await(Deferred& deferred);

  /// In a backward that may bring this rank no gradient, where another rank's does.
  void join_backward();

  void move_to_this_thread();
  [[nodiscard]] bool is_owned_by_this_thread();

  /// From the gradient hook.
  void take_gradient(Unit& unit, std::size_t index, const at::Tensor& gradient);

  /// The program zeroes a `.grad` whose sum is not all reduced.
  void forget_unreduced(const Unit& unit, std::size_t index);

  /// Changes what this rank alone needs to know. Ranks that differ in it are told at the end of
  /// backward.
  void set_sync(Unit& unit, bool ReduceSettings::* setting, bool value);

  /// Keeps the unit gathered until `let_go`, the end of a backward or a write.
  void hold(Unit& unit, Gatherer::Holder holder);
  void let_go(const Unit& unit, Gatherer::Holder holder);

  /// After a write, gathers again what `fsdp::call` was holding.
  void resume_calls();

  void reshard(Unit& unit);
  [[nodiscard]] bool is_unsharded(const Unit& unit);

  /// Whether the handles point into the copy of a `FullParameters` scope.
  [[nodiscard]] bool is_lent(const Unit& unit);

  /// The model is gone. The unit stays until it is gone on every rank.
  void drop(Unit& unit) noexcept;

  /// Serves the other ranks until they leave too. Returns false if they didn't all get that far.
  bool leave() noexcept;
  /// The ranks have agreed to stop, so they leave together whatever their exit status.
  std::atomic<bool> is_stopping = false;

  /// If so, what the program has read from its GPU may rest on half a collective, and no error has
  /// told it.
  [[nodiscard]] bool is_aborted_unheard() const { return groups_.are_aborted() && !has_thrown_; }

  /// Completes the trace, if there is one, and has rank 0 print the summary.
  void finish_trace();

  void close_groups(bool gracefully) { groups_.close(gracefully); }

 private:
  friend class Joining;
  friend class Meeting;

  static constexpr const char* kWritingShards = "writing to its shards";

  // Holds the lock and puts the current stream in order, in a scope fit for our own operators.
  class Entry {
   public:
    explicit Entry(Engine& engine, bool trains = false);

   private:
    std::unique_lock<HostMutex> lock_;  // Recursive: freeing a tensor may call `drop`.
    compat::PlainScope scope_;
  };

  // Something that fails here has left this rank out of step for good.
  template <typename Function>
  auto communicate(const Function& function) {
    try {
      const Watch::Wait waiting(progress_.watch().get());
      return function();
    } catch (const std::exception& error) {
      give_up(error);
    }
  }
  [[noreturn]] void give_up(const std::exception& error);

  [[nodiscard]] Need kind_of_use() const;
  void require(Unit& unit, Need need);
  std::vector<Message> meet(const std::string& purpose, const Message& payload = {},
                            Summons summons = Summons::Step);
  Coordinator::Outcome attend(const std::string& purpose, const Message& payload,
                              bool proposes = false);
  // Returns whether all ranks have come.
  bool propose(const std::string& purpose, const Message& request = {});
  at::Tensor gather_rows(const RowRequest& request, const Unit& unit, const at::Tensor& rows);
  void follow_local_writes();
  void check_raw_writes(bool waits, bool open);
  // Every rank throws, so all can start again from nothing.
  [[noreturn]] void start_again(const std::string& complaint);
  enum class Occasion : std::uint8_t { Write, EndOfBackward, Reset };
  void release_copies(Occasion occasion);
  void check_entry(bool trains);
  void await_all_but(std::size_t count);
  void synchronize();
  void refuse_in_backward(const char* what) const;

  void begin_backward();
  void end_backward(const std::shared_ptr<int>& pass);
  Reducer::Hooked close_pass(const std::shared_ptr<int>& pass);
  Reducer::Hooked finish_pass();
  void run_hooks(const Reducer::Hooked& hooked);
  void abandon_failed_backward();
  void recover();

  // For work that may run a comm hook, which must not come back into the engine.
  void perform_hooked(const std::function<void()>& work);

  void perform(Action action) override;
  [[nodiscard]] std::uint64_t mode() const override;
  [[nodiscard]] std::string whereabouts() const override { return progress_.describe_with_unit(); }
  bool note_dropped(UnitId id) override;
  void retire(UnitId id) override;
  std::pair<std::uint64_t, std::uint64_t> digest_writes(bool meets) override;
  std::optional<std::string> settle_writes(bool differ, bool all_meet) override;
  void serve(const Message& request, bool is_own) override;

  HostMutex mutex_;
  ThreadRule threads_;
  Progress progress_;
  Tracer tracer_;
  Groups groups_;
  Memory memory_;
  std::map<UnitId, std::shared_ptr<Unit>> units_;
  UnitId next_unit_ = 0;
  Gatherer gatherer_;
  Reducer reducer_;
  Coordinator coordinator_;
  Joining joining_;
  std::int64_t meetings_ = 0;
  std::deque<std::shared_ptr<Deferred>> deferred_;
  std::set<UnitId> lent_;
  bool performing_ = false;
  GraphLog graphs_;
  at::Tensor served_;  // The answer to this rank's last request.

  WriteLog write_log_;
  std::atomic<std::int64_t> rewrites_ = 0;
  std::atomic<std::int64_t> epoch_ = 0;
  // All local tensors of shards count their writes here. `hand_out` sets the flag.
  c10::VariableVersion local_writes_{0};
  std::uint32_t followed_writes_ = 0;
  bool may_write_locally_ = false;

  // The backward pass under way. Its end-of-backward callback owns the token, so the token expires
  // when backward throws.
  std::optional<std::weak_ptr<int>> pass_;
  std::atomic<int> ended_task_ = -1;  // Autograd's number for the last pass.

  std::optional<std::string> failure_;
  bool has_thrown_ = false;  // Whether the failure has reached the program.
};

}  // namespace fsdp::detail

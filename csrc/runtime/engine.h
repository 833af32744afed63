#pragma once

#include <fsdp/stats.h>

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/connect.h"
#include "compat/dispatch.h"
#include "runtime/coordinator.h"
#include "runtime/gatherer.h"
#include "runtime/memory.h"
#include "runtime/reducer.h"
#include "runtime/unit.h"

namespace fsdp::detail {

/// One rank's runtime for one world: it turns what the hooks see into the coordinator's events, and
/// the coordinator's actions into collectives. Any thread may call; one lock serves them in turn.
class Engine final : public std::enable_shared_from_this<Engine>, private Coordinator::Host {
 public:
  explicit Engine(const Connection& connection);

  [[nodiscard]] int rank() const { return transport_->rank(); }
  [[nodiscard]] int size() const { return transport_->size(); }
  [[nodiscard]] c10::Device device() const { return memory_.device(); }
  [[nodiscard]] std::string backend() const { return transport_->name(); }
  [[nodiscard]] Stats stats();
  void reset_peak_stats();

  /// Around an operator on the unit's handles. Returns the gathered copy.
  const Buffer& begin_use(Unit& unit);
  void end_use(Unit& unit);

  /// Around an operator on a shard or on its gradient.
  void begin_local(bool writes_shard);
  void end_local();

  /// From the gradient hook.
  void take_gradient(Unit& unit, std::size_t index, const at::Tensor& leaf);

  void unshard(Unit& unit);
  void reshard(Unit& unit);
  [[nodiscard]] bool is_unsharded(const Unit& unit);

  /// The model is gone.
  void drop(Unit& unit) noexcept;

  /// Serves the other ranks until they leave too. Returns false if they didn't all get that far.
  bool leave() noexcept;

 private:
  friend class Meeting;

  // Holds the lock and puts the current stream in order, in a scope fit for our own operators.
  class Entry {
   public:
    explicit Entry(Engine& engine);

   private:
    std::unique_lock<std::recursive_mutex> lock_;  // Recursive: freeing a tensor may call `drop`.
    compat::PlainScope scope_;
  };

  // Something that fails here has left this rank out of step for good.
  template <typename Function>
  auto communicate(Function function) {
    try {
      return function();
    } catch (const std::exception& error) {
      give_up(error);
    }
  }
  [[noreturn]] void give_up(const std::exception& error);

  void require(Unit& unit, Need need);
  std::vector<Message> meet(const std::string& purpose, const Message& payload = {});
  void report_forgery();
  void release_copies();

  void begin_backward();
  void end_backward(const std::shared_ptr<int>& pass);
  void abandon_failed_backward();

  void perform(Action action) override;
  bool note_dropped(UnitId id, int rank, std::int64_t gathers) override;
  void retire(UnitId id) override;

  std::recursive_mutex mutex_;
  std::shared_ptr<Transport> transport_;
  Memory memory_;
  std::map<UnitId, std::shared_ptr<Unit>> units_;
  UnitId next_unit_ = 0;
  Gatherer gatherer_;
  Reducer reducer_;
  Coordinator coordinator_;

  // The backward pass under way. Its end-of-backward callback owns the token, so the token expires
  // when backward throws.
  std::optional<std::weak_ptr<int>> pass_;

  // What this rank is in the middle of, for the message if that fails.
  const char* doing_ = "";
  const Unit* doing_to_ = nullptr;
  std::string purpose_;

  std::optional<std::string> forgery_;
  std::optional<std::string> failure_;
};

}  // namespace fsdp::detail

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace fsdp::detail {

/// A meeting to which not all ranks need come.
struct Proposal {
  std::string purpose;
  /// With one, the meeting ends in `gather_rows`, and the others serve that if they can.
  std::optional<RowRequest> request{};
  /// Otherwise a rank at the end of `fsdp::join` is called to it.
  bool is_optional = false;
  /// If so, `gather_rows` returns no tensor where the others can't serve it.
  bool may_go_unserved = false;
};

/// How the rest of the library communicates. It is a scope in which every rank has finished the
/// gathers and reductions that were agreed on, and has come for the same purpose. So all may issue
/// the same collectives directly, and change what the scheduler works from.
class Meeting {
 public:
  /// Throws on every rank if the purposes differ. See `Coordinator::meet` for their form.
  Meeting(Engine& engine, const std::string& purpose, const Message& payload = {},
          MeetingKind kind = MeetingKind::Other);

  /// Unless it `is_unanimous`, no collective may follow.
  Meeting(Engine& engine, const Proposal& proposal);
  [[nodiscard]] bool is_unanimous() const { return is_unanimous_; }

  /// The bytes that the proposal has asked for, given this rank's rows.
  at::Tensor gather_rows(const RowRequest& request, const Unit& unit, const at::Tensor& rows);

  [[nodiscard]] const Payloads& payloads() const { return payloads_; }

  [[nodiscard]] Memory& memory() const { return context().memory(); }

  // These return ordered on the current stream.
  void all_reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op);
  void all_reduce(Transport& among, const at::Tensor& tensor, c10d::ReduceOp::RedOpType op);
  void broadcast(const at::Tensor& tensor);
  void broadcast(Transport& among, const at::Tensor& tensor);
  void all_gather(Transport& among, Tensors full, Tensors pieces);
  void reduce_scatter(Transport& among, const at::Tensor& piece, const at::Tensor& full);

  /// This rank's group along the grid. Every rank must ask.
  Transport& along(const Grid& grid);

  [[nodiscard]] Transport& world() const { return context().groups().world(); }
  /// It must be waited for before the meeting ends.
  Pending start_all_to_all(Transport& among, const at::Tensor& received,
                           const std::vector<std::int64_t>& received_bytes, const at::Tensor& sent,
                           const std::vector<std::int64_t>& sent_bytes);
  void wait(Pending& pending);

  /// Blocks the host until the current stream's collectives have ended. A vote after it fails if
  /// one of them was cut short.
  void synchronize() { context().synchronize(); }

  /// For messages of the caller's own. With the votes' tag, it may be used only during the meeting.
  [[nodiscard]] ControlChannel channel(int tag) const { return context().channel(tag); }

  /// A copy of the unit in the gathered form, which its handles know nothing of.
  Lease gather(const Unit& unit);

  /// Issues a collective on the world's transport, and sees to it that it is waited for some time.
  void start_async(const std::shared_ptr<AsyncResult>& result,
                   const std::function<Pending(Transport&)>& issue);

  void finish_async() { engine_->async_queue().finish_all(); }

  /// Call it before writing to shards.
  void release_copies() { engine_->agreement().release_copies(Agreement::Occasion::Write); }

  /// Points the unit's handles into a copy of their own until `Pager::take_back`, and returns that.
  const Buffer& lend(const Unit& unit) { return engine_->pager().lend(unit, gather(unit)); }

  std::shared_ptr<Unit> add_unit(std::string type, std::vector<Parameter> parameters,
                                 const UnitOptions& options);

  /// Gives the unit a new layout, and a flat shard of zeros in it. No copy may be resident.
  void lay_out(Unit& unit, const std::vector<Outline>& outlines);

  /// For changes to the unit's settings. Throws during backward.
  UnitPlan& plan(const Unit& unit);
  void set_budget(std::int64_t bytes) { residency().set_budget(bytes); }

  /// Throws if part of a gradient of the unit is still to be reduced.
  void require_reduced(const Unit& unit, const char* caller);

 private:
  [[nodiscard]] Context& context() const { return engine_->context(); }
  Residency& residency() { return engine_->agreement().coordinator().residency(); }

  Engine* engine_;
  BackwardPass::Entry entry_;
  Payloads payloads_;
  bool is_unanimous_ = true;
};

}  // namespace fsdp::detail

#include "runtime/meeting.h"

#include <utility>

#include "runtime/managed.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

// Bounds the memory of results that the program drops unread.
constexpr std::size_t kMaxDeferred = 16;

}  // namespace

Meeting::Meeting(Engine& engine, const std::string& purpose, const Message& payload,
                 Summons summons)
    : engine_(&engine), entry_(engine) {
  engine.abandon_failed_backward();
  payloads_ = engine.meet(purpose, payload, summons);
}

Meeting::Meeting(Engine& engine, const Proposal& proposal) : engine_(&engine), entry_(engine) {
  engine.abandon_failed_backward();
  Message words;
  if (const auto& request = proposal.request) {
    words = {request->unit,
             static_cast<std::int64_t>(request->index),
             static_cast<std::int64_t>(request->identity),
             request->span.first,
             request->span.end,
             request->row_bytes};
  }
  const bool must_meet = engine.joining_.is_open() && !proposal.is_optional;
  is_unanimous_ = !must_meet && engine.propose(proposal.purpose, words);
  if (must_meet || (proposal.request && !proposal.may_go_unserved && !is_unanimous_ &&
                    !engine.served_.defined())) {
    engine.meet(proposal.purpose);
    is_unanimous_ = true;
  }
}

at::Tensor Meeting::gather_rows(const RowRequest& request, const Unit& unit,
                                const at::Tensor& rows) {
  return is_unanimous_ ? engine_->gather_rows(request, unit, rows) : std::move(engine_->served_);
}

void Meeting::all_reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
  all_reduce(engine_->groups_.world(), tensor, op);
}

void Meeting::all_reduce(Transport& among, const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
  engine_->communicate([&] { among.all_reduce({tensor}, op).wait(); });
}

void Meeting::broadcast(const at::Tensor& tensor) {
  engine_->communicate([&] { engine_->groups_.world().broadcast(tensor, /*root=*/0).wait(); });
}

void Meeting::all_gather(Transport& among, Tensors full, Tensors pieces) {
  engine_->communicate([&] { among.all_gather(std::move(full), std::move(pieces)).wait(); });
}

Lease Meeting::gather(const Unit& unit) {
  return engine_->communicate([&] {
    Lease full = memory().lease(unit.gathered().layout().full_bytes(), Use::Gathered);
    engine_->gatherer_.fill(unit, *unit.flat_shard, *full).wait();
    memory().ledger().order.finish_uploads();  // The caller may write to the shards next.
    return full;
  });
}

void Meeting::defer(const std::shared_ptr<Deferred>& deferred,
                    const std::function<Pending(Transport&)>& issue) {
  deferred->pending = engine_->communicate([&] { return issue(engine_->groups_.world()); });
  engine_->deferred_.push_back(deferred);
  engine_->await_all_but(kMaxDeferred);
}

const Buffer& Meeting::lend(const Unit& unit) {
  engine_->gatherer_.pin_to(unit, gather(unit));
  engine_->lent_.insert(unit.id());
  return *engine_->gatherer_.bound(unit);
}

void Meeting::take_back(Engine& engine, Unit& unit) {
  const std::scoped_lock lock(engine.mutex_);
  engine.lent_.erase(unit.id());
  engine.gatherer_.let_go(unit, Gatherer::Holder::Unshard);
  engine.end_use(unit);
}

std::shared_ptr<Unit> Meeting::add_unit(std::string type, std::vector<Parameter> parameters,
                                        const UnitOptions& options) {
  Engine& engine = *engine_;
  const UnitGroups groups =
      engine.communicate([&] { return engine.groups_.for_mesh(options.mesh); });
  auto unit = std::make_shared<Unit>(engine.next_unit_++, std::move(type), std::move(parameters),
                                     groups, options);
  engine.units_[unit->id()] = unit;
  engine.reducer_.add(*unit,
                      [&engine, unit](std::size_t index, const std::shared_ptr<Buffer>& buffer,
                                      std::int64_t offset) {
                        return sharded_over({.role = Role::Gradient,
                                             .engine = engine.shared_from_this(),
                                             .unit = unit,
                                             .index = index,
                                             .keep_alive = buffer},
                                            buffer, offset);
                      });
  Residency& residency = engine.coordinator_.residency();
  residency.add(unit->id(), options.plan(unit->gathered().layout().full_bytes()));
  if (unit->gathered().is_cast()) {
    unit->add_twin(engine.next_unit_++);
    engine.units_[unit->twin->id()] = unit->twin;
    residency.add(unit->twin->id(), {.bytes = unit->layout().full_bytes()});
  }
  return unit;
}

void Meeting::lay_out(Unit& unit, const std::vector<Outline>& outlines) {
  engine_->reducer_.of(unit).free();
  unit.lay_out(outlines);
  const auto shard = memory().allocate(unit.layout().shard_bytes(), Use::Shards, unit.place());
  shard->bytes().zero_();
  for (Unit* const each : {&unit, &unit.exact()}) {
    each->flat_shard = shard;
    plan(*each).bytes = each->gathered().layout().full_bytes();
  }
}

UnitPlan& Meeting::plan(const Unit& unit) {
  engine_->refuse_in_backward("changing a unit's settings");
  return engine_->coordinator_.residency().plan(unit.id());
}

void Meeting::require_reduced(const Unit& unit, const char* caller) {
  engine_->reducer_.of(unit).follow_zero_grad();
  for (std::size_t index = 0; index < unit.size(); ++index) {
    if (unit[index].unreduced_gradient) {
      fail_on(engine_->rank(),
              "{}: the gradient of '{}' is not reduced yet. The last backward before this must run "
              "outside no_sync, with gradient sync and the all-reduce on.",
              caller, unit.name_of(index));
    }
  }
}

}  // namespace fsdp::detail

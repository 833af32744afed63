#include "engine/meeting.h"

#include <utility>

#include "support/fail.h"

namespace fsdp::detail {

Meeting::Meeting(Engine& engine, const std::string& purpose, const Message& payload,
                 MeetingKind kind)
    : engine_(&engine),
      entry_(engine.backward()),
      payloads_(engine.agreement().meet(purpose, payload, kind)) {}

Meeting::Meeting(Engine& engine, const Proposal& proposal)
    : engine_(&engine), entry_(engine.backward()) {
  Agreement& agreement = engine.agreement();
  const bool must_meet = agreement.join().is_open() && !proposal.is_optional;
  is_unanimous_ =
      !must_meet && agreement.propose(proposal.purpose,
                                      proposal.request ? proposal.request->encode() : Message());
  if (must_meet || (proposal.request && !proposal.may_go_unserved && !is_unanimous_ &&
                    !agreement.rows().has_answer())) {
    agreement.meet(proposal.purpose);
    is_unanimous_ = true;
  }
}

at::Tensor Meeting::gather_rows(const RowRequest& request, const Unit& unit,
                                const at::Tensor& rows) {
  RowExchange& exchange = engine_->agreement().rows();
  return is_unanimous_ ? exchange.gather(request, unit, rows) : exchange.take_answer();
}

void Meeting::all_reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
  all_reduce(context().groups().world(), tensor, op);
}

void Meeting::all_reduce(Transport& among, const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
  context().all_reduce(among, tensor, op);
}

void Meeting::broadcast(const at::Tensor& tensor) {
  broadcast(world(), tensor);
}

void Meeting::broadcast(Transport& among, const at::Tensor& tensor) {
  context().communicate([&] { among.broadcast(tensor, /*root=*/0).wait(); });
}

void Meeting::reduce_scatter(Transport& among, const at::Tensor& piece, const at::Tensor& full) {
  const at::Tensor scratch =
      piece.new_empty({among.scratch_bytes(static_cast<std::int64_t>(piece.nbytes()))}, at::kByte);
  context().communicate([&] { among.reduce_scatter({piece}, {full}, scratch).wait(); });
}

Transport& Meeting::along(const Grid& grid) {
  return *context().communicate([&] { return &context().groups().along(grid); });
}

void Meeting::all_gather(Transport& among, Tensors full, Tensors pieces) {
  context().communicate([&] { among.all_gather(std::move(full), std::move(pieces)).wait(); });
}

Pending Meeting::start_all_to_all(Transport& among, const at::Tensor& received,
                                  const std::vector<std::int64_t>& received_bytes,
                                  const at::Tensor& sent,
                                  const std::vector<std::int64_t>& sent_bytes) {
  return context().communicate(
      [&] { return among.all_to_all(received, received_bytes, sent, sent_bytes); });
}

void Meeting::wait(Pending& pending) {
  context().communicate([&] { pending.wait(); });
}

Lease Meeting::gather(const Unit& unit) {
  return context().communicate([&] {
    Lease full = memory().lease(unit.gathered().layout().full_bytes(), Use::Gathered);
    engine_->units().gatherer().fill(unit, *unit.flat_shard, *full).wait();
    memory().streams().finish_uploads();  // The caller may write to the shards next.
    return full;
  });
}

void Meeting::start_async(const std::shared_ptr<AsyncResult>& result,
                          const std::function<Pending(Transport&)>& issue) {
  result->pending = context().communicate([&] { return issue(context().groups().world()); });
  engine_->async_queue().add(result);
}

std::shared_ptr<Unit> Meeting::add_unit(std::string type, std::vector<Parameter> parameters,
                                        const UnitOptions& options) {
  auto unit = engine_->units().add(std::move(type), std::move(parameters), options);
  residency().add(unit->id(), options.plan(unit->gathered().layout().full_bytes()));
  if (unit->exact_unit) {
    residency().add(unit->exact_unit->id(), {.bytes = unit->layout().full_bytes()});
  }
  return unit;
}

void Meeting::lay_out(Unit& unit, const std::vector<Outline>& outlines) {
  engine_->units().reducer().of(unit).free();
  unit.lay_out(outlines);
  engine_->units().reducer().of(unit).select({});
  const auto shard = memory().allocate(unit.layout().shard_bytes(), Use::Shards, unit.place());
  shard->bytes().zero_();
  for (Unit* const each : {&unit, &unit.exact()}) {
    each->flat_shard = shard;
    plan(*each).bytes = each->gathered().layout().full_bytes();
  }
}

UnitPlan& Meeting::plan(const Unit& unit) {
  context().refuse_in_backward("changing a unit's settings");
  return residency().plan(unit.id());
}

void Meeting::require_reduced(const Unit& unit, const char* caller) {
  engine_->units().reducer().of(unit).follow_zero_grad();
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

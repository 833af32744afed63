#include "runtime/meeting.h"

#include <utility>

namespace fsdp::detail {

Meeting::Meeting(Engine& engine, const std::string& purpose) : engine_(&engine), entry_(engine) {
  engine.abandon_failed_backward();
  engine.meet(purpose);
}

void Meeting::all_reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
  engine_->communicate([&] { engine_->transport_->all_reduce(tensor, op).wait(); });
}

void Meeting::broadcast(const at::Tensor& tensor) {
  engine_->communicate([&] { engine_->transport_->broadcast(tensor, /*root=*/0).wait(); });
}

Lease Meeting::gather(const Unit& unit) {
  return engine_->communicate([&] {
    Lease full = memory().lease(unit.layout().full_bytes());
    engine_->transport_->all_gather(unit.segments_in(*full), unit.pieces_in(*unit.flat_shard))
        .wait();
    return full;
  });
}

std::shared_ptr<Unit> Meeting::add_unit(std::string type, std::vector<Parameter> parameters,
                                        bool reshard_after_forward) {
  auto unit = std::make_shared<Unit>(engine_->next_unit_++, std::move(type), std::move(parameters),
                                     engine_->rank(), engine_->size());
  engine_->units_[unit->id()] = unit;
  engine_->reducer_.add(*unit);
  engine_->coordinator_.add_unit(unit->id(), {.bytes = unit->layout().full_bytes(),
                                              .reshard_after_forward = reshard_after_forward});
  return unit;
}

}  // namespace fsdp::detail

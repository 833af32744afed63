#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/engine.h"

namespace fsdp::detail {

/// A scope in which every rank has walked its route to the end, and has come for the same purpose.
/// So all may issue the same collectives directly. Each returns ordered on the current stream.
class Meeting {
 public:
  /// Throws on every rank if the purposes differ. See `Coordinator::meet` for their form.
  Meeting(Engine& engine, const std::string& purpose);

  void all_reduce(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op);
  void broadcast(const at::Tensor& tensor);

  /// A copy of the unit in the full layout, which its handles know nothing of.
  Lease gather(const Unit& unit);

  /// Call it before writing to shards.
  void release_copies() { engine_->release_copies(); }

  [[nodiscard]] Memory& memory() const { return engine_->memory_; }

  std::shared_ptr<Unit> add_unit(std::string type, std::vector<Parameter> parameters,
                                 bool reshard_after_forward);

 private:
  Engine* engine_;
  Engine::Entry entry_;
};

}  // namespace fsdp::detail

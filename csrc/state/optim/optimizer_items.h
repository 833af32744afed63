#pragma once

#include <vector>

#include "state/optim/optimizer_view.h"
#include "state/session.h"

namespace fsdp::detail {

/// An optimizer's state as all ranks have it between them. Every rank gets the same list.
struct OptimizerItems {
  OptimizerOutline outline;
  /// Named `<parameter>.<field>`. Where this rank has no state, they are undefined.
  std::vector<Item> tensors;
  /// The same for scalars, which every rank now has, on the CPU.
  std::vector<Item> scalars;
};

/// The ranks exchange a description of what they hold, and then compare all scalars in one
/// collective. Nothing else moves, and the optimizer doesn't change.
OptimizerItems collect_optimizer(Session& session, torch::optim::Optimizer& optimizer,
                                 const OptimizerView::Models& models);

}  // namespace fsdp::detail

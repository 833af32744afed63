#include <fsdp/collectives.h>

#include <array>

#include "runtime/meeting.h"
#include "runtime/survey.h"
#include "support/fail.h"

namespace fsdp::collectives {

at::Tensor all_reduce(const at::Tensor& tensor, ReduceOp op, const World& world) {
  struct Named {
    const char* name;
    c10d::ReduceOp::RedOpType op;
  };
  constexpr std::array<Named, 4> kOps{{{"Sum", c10d::ReduceOp::SUM},
                                       {"Mean", c10d::ReduceOp::SUM},
                                       {"Min", c10d::ReduceOp::MIN},
                                       {"Max", c10d::ReduceOp::MAX}}};
  const Named& named = kOps.at(static_cast<std::size_t>(op));
  if (tensor.requires_grad() && c10::GradMode::is_enabled()) {
    detail::fail_on(world.rank(), "all_reduce is not differentiable. Pass it tensor.detach().");
  }
  at::Tensor result = tensor.to(tensor.options().device(world.device()), /*non_blocking=*/false,
                                /*copy=*/true, at::MemoryFormat::Contiguous);
  detail::Meeting meeting(
      *world.engine(),
      "calling all_reduce" + detail::describe_tensor("the operation", named.name,
                                                     tensor.scalar_type(), tensor.sizes()));
  meeting.all_reduce(result, named.op);
  return (op == ReduceOp::Mean ? result.div(world.size()) : result).to(tensor.device());
}

}  // namespace fsdp::collectives

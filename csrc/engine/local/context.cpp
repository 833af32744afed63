#include "engine/local/context.h"

#include "compat/autograd.h"
#include "param/saved_copies.h"
#include "support/fail.h"

namespace fsdp::detail {

Context::Context(const Connection& connection, std::enable_shared_from_this<Engine>& engine)
    : engine_(&engine),
      progress_(connection),
      tracer_(connection.trace, connection.group ? connection.group->getRank() : 0),
      groups_(connection, *progress_.watch()),
      memory_(connection),
      channel_(connection.control, progress_.watch()) {}

void Context::admit(bool trains) {
  if (failure_ || groups_.are_aborted()) {
    give_up(CommError("NCCL was aborted"));  // An earlier failure stands.
  }
  if (is_in_comm_hook_) {
    throw UsageError("a comm hook may communicate only through its bucket, and not use the model");
  }
  if (memory_.is_out_of_reach()) {
    fail_on(rank(),
            "a sharded model was used in a forked child, but its memory is the parent's. Give the "
            "child a plain copy, made with fsdp::refresh_copy.");
  }
  const bool is_capturing = memory_.streams().is_capturing();
  if (is_capturing && !may_capture_) {
    fail_on(rank(),
            "a sharded model or its world was used during the capture of a CUDA graph, but the "
            "ranks still agree on the host what to gather, and where. Capture a step inside an "
            "fsdp::FixedRoute scope, once that is_fixed().");
  }
  has_been_captured_ |= is_capturing;
  threads_.admit(rank(), trains);
  end_saving();
  memory_.streams().enter();
}

void Context::leave_stream() {
  memory_.streams().leave();
}

void Context::move_to_this_thread() {
  const std::scoped_lock lock(mutex_);
  threads_.make_this_thread_the_owner();
}

bool Context::is_owned_by_this_thread() {
  const std::scoped_lock lock(mutex_);
  return threads_.is_the_owner();
}

void Context::communicate_with_hooks(const std::function<void()>& work) {
  const std::string before = progress_.doing();
  is_in_comm_hook_ = true;
  communicate(work);  // If it throws, the engine is never entered again.
  is_in_comm_hook_ = false;
  progress_.note(before);
}

void Context::communicate_quietly(const std::function<void()>& work) noexcept {
  const bool had_thrown = has_thrown_;
  try {
    const Lock lock(*this);
    const std::string before = progress_.doing();  // A tensor may be freed in mid-wait.
    communicate(work);
    progress_.note(before);
  } catch (const std::exception&) {
    has_thrown_ = had_thrown;
  }
}

void Context::all_reduce(Transport& among, const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
  communicate([&] { among.all_reduce({tensor}, op).wait(); });
}

void Context::synchronize() {
  communicate([&] { Mark(memory_.streams().current()).wait_on_host(); });
}

void Context::refuse_in_backward(const char* what) const {
  if (compat::graph_task_id() != compat::kNoGraphTask) {
    fail_on(rank(), "{} is not possible during backward", what);
  }
}

void Context::refuse_in_capture(const char* optimizer) {
  if (memory_.streams().is_capturing()) {
    fail_on(rank(),
            "{} can't be captured in a CUDA graph, since it counts its steps on the host. Step it "
            "after each replay, or use an optimizer that can be captured.",
            optimizer);
  }
}

void Context::give_up(const std::exception& error) {
  if (!failure_) {
    failure_ = fmt::format("libfsdp, rank {}: failed while {}: {}", rank(), progress_.describe(),
                           channel_.explain(error));
  }
  has_thrown_ = true;
  throw CommError(*failure_);
}

}  // namespace fsdp::detail

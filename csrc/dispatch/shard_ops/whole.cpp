#include "dispatch/shard_ops/whole.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <list>

#include "compat/aliasing.h"
#include "compat/autograd.h"
#include "dispatch/handle_ops/precision.h"
#include "dispatch/shard_ops/element_wise.h"
#include "dispatch/shard_ops/formula.h"
#include "dispatch/shard_ops/purpose.h"
#include "engine/joining.h"
#include "engine/meeting.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

// Some rows of a sharded storage, from all ranks.
struct Gathered {
  Gathered(at::Tensor view, const Managed& managed) : view(std::move(view)), managed(&managed) {}

  [[nodiscard]] std::int64_t row_bytes() const {
    const std::int64_t rows = managed->parameter().all.sizes[0];
    return static_cast<std::int64_t>(view.storage().nbytes()) / std::max<std::int64_t>(rows, 1);
  }
  [[nodiscard]] std::int64_t shift() const { return range.first * row_bytes(); }

  void include(const at::Tensor& other) {
    if (other.numel() == 0) {
      return;
    }
    const std::int64_t width = other.element_size();
    const auto end = static_cast<std::int64_t>(at::detail::computeStorageNbytes(
        other.sizes(), other.strides(), width, other.storage_offset()));
    const bool is_aligned = row_bytes() % width == 0;
    const std::int64_t first = is_aligned ? other.storage_offset() * width / row_bytes() : 0;
    range.first = range.end == 0 ? first : std::min(range.first, first);
    range.end = std::max(range.end, (end + row_bytes() - 1) / row_bytes());
  }

  // Where a rank has all rows, these are its own and no copy.
  void gather(std::string_view what) {
    const at::Tensor& rows = managed->contents.rows;
    if (!managed->is_split() || range.end == 0) {
      range.first = 0;
      bytes = rows;
      return;
    }
    const RowRequest request{managed->unit->id(), managed->index, managed->identity(), range,
                             row_bytes()};
    const std::string purpose =
        fmt::format("{}\nrows {} to {}", purpose_of(what, *managed), range.first, range.end);
    const Proposal proposal{
        .purpose = purpose, .request = request, .may_go_unserved = has_formula(*managed)};
    bytes = Meeting(*managed->engine, proposal).gather_rows(request, *managed->unit, rows);
    if (!bytes.defined()) {
      range.first = 0;
      bytes = evaluate_formula(*managed, &whole_copy);
    }
    bytes = bytes.to(rows.device());
  }

  void keep_own_rows() const {
    if (managed->is_split() && range.end > 0) {
      const compat::PlainScope plain;
      const auto [own, all] =
          common_rows(*managed->unit, managed->index, managed->contents.rows, range, bytes);
      own.copy_(all);
    }
  }

  at::Tensor view;
  const Managed* managed;
  RowSpan range{};
  at::Tensor bytes{};
};

class WholeCall {
 public:
  explicit WholeCall(TrappedCall& call)
      : call_(&call), operands_(call.operands()), engine_(first_sharded(call).engine.get()) {
    const auto is_sharded_write = [](const Operand& o) { return o.written && o.is_sharded(); };
    writes_ = std::ranges::any_of(operands_, is_sharded_write);
    // With another operand, as in attention or an RNN, a draw belongs to this rank's own data.
    draws_ = call.traits().random && !is_recorded_ &&
             (writes_ || std::ranges::all_of(operands_, &Operand::is_sharded));
    draws_ |= stores_draws(call) && !operands_.front().managed->has_whole_handle();
  }

  void run() {
    if ((writes_ || draws_) && engine_->size() > 1 && !stores_draws(*call_)) {
      purpose_ = purpose_of(*call_, /*values=*/true);
      const Meeting meeting(*engine_, purpose_);
    }
    RowAccess access;
    Tensors wholes(operands_.size());
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      wholes[i] = operands_[i].is_sharded() ? plan(operands_[i], access) : operands_[i].tensor;
    }
    for (Gathered& each : gathered_) {
      each.gather(call_->name());
    }
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      if (operands_[i].is_sharded()) {
        wholes[i] = wholes[i].defined() ? wholes[i] : stand_in(operands_[i]);
        call_->replace(i, wholes[i]);
      }
    }
    follow_handles_to_device();
    run_in_precision(*call_);
    finish_writes();
    finish_results();
  }

 private:
  // Undefined if it has to be gathered.
  at::Tensor plan(const Operand& operand, RowAccess& access) {
    const Managed& managed = *operand.managed;
    const at::Tensor& tensor = operand.tensor;
    if (managed.has_whole_handle() && is_part_of_forward()) {
      return member_like(tensor, managed);
    }
    if (managed.has_whole_handle() &&
        (managed.is_split() || operand.written || is_recorded_ || managed.unit->is_offloaded())) {
      return handle_like(tensor, managed);
    }
    if (managed.role == Role::Derived && !writes_ && follows_from_shards(managed)) {
      return with_history(operand,
                          compat::Geometry(tensor).over(evaluate_formula(managed, &whole_copy)));
    }
    access.open(tensor, managed, touch_of(*call_, operand), call_->name());
    Gathered* const known = find_gathered(tensor);
    (known != nullptr ? *known : gathered_.emplace_back(tensor, managed))
        .include(call_->name().starts_with("aten::as_strided") ? storage_as_tensor(tensor)
                                                               : tensor);
    return {};
  }

  // As with a `ParameterList`, whose entries are shards. Under a `param_dtype` it needs no more
  // than the rounded values.
  [[nodiscard]] bool is_part_of_forward() const {
    return !writes_ && (call_->traits().recurrent || is_inside_cast_call() ||
                        (is_recorded_ && std::ranges::any_of(operands_, [](const Operand& operand) {
                           return operand.managed == nullptr && operand.tensor.dim() > 0;
                         })));
  }

  Gathered* find_gathered(const at::Tensor& tensor) {
    const auto found = std::ranges::find_if(
        gathered_, [&](const Gathered& each) { return compat::share_storage(each.view, tensor); });
    return found == gathered_.end() ? nullptr : &*found;
  }

  [[nodiscard]] at::Tensor with_history(const Operand& operand, const at::Tensor& whole) const {
    return is_recorded_ && operand.tensor.requires_grad()
               ? compat::with_gradient_to(operand.tensor, whole).clone()
               : whole;
  }

  at::Tensor stand_in(const Operand& operand) {
    const Gathered& gathered = *find_gathered(operand.tensor);
    const at::Tensor whole = place_of(operand, gathered);
    // Autograd may save it, and would not see a later write to this rank's own rows.
    return with_history(operand, is_recorded_ && !operand.is_split() ? whole.clone() : whole);
  }

  static at::Tensor place_of(const Operand& operand, const Gathered& gathered) {
    return compat::Geometry(operand.tensor)
        .over(gathered.bytes, operand.tensor.numel() > 0 ? gathered.shift() : 0);
  }

  // An offloaded unit's gradients are on the host, and its handles are not.
  void follow_handles_to_device() {
    const Operands now = call_->operands();
    const auto* const handle =
        std::ranges::find_if(now, [](const Operand& o) { return o.has_role(Role::Handle); });
    for (std::size_t i = 0; handle != now.end() && i < now.size(); ++i) {
      if (operands_[i].is_sharded() && operands_[i].managed->unit->is_offloaded()) {
        call_->replace(i, now[i].tensor.to(handle->tensor.device()));
      }
    }
  }

  void take_from_rank_0(const at::Tensor& tensor) const {
    const compat::PlainScope plain;
    const at::Tensor travelling =
        tensor.to(engine_->device(), tensor.scalar_type(), /*non_blocking=*/false,
                  /*copy=*/true, at::MemoryFormat::Contiguous);
    Meeting(*engine_, "sharing rank 0's draws of " + call_->name()).broadcast(travelling);
    const c10::InferenceMode mode(tensor.is_inference());
    tensor.variable_data().copy_(travelling);
  }

  // A write to a handle has seen to all of this by itself.
  void finish_writes() {
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      const Operand& operand = operands_[i];
      if (!operand.written || !operand.is_sharded() || operand.managed->has_whole_handle()) {
        continue;
      }
      const at::Tensor& whole = call_->operands()[i].tensor;
      if (draws_) {
        take_from_rank_0(whole);
      }
      const Gathered& gathered = *find_gathered(operand.tensor);
      if (!compat::share_storage(whole, gathered.bytes)) {
        place_of(operand, gathered).copy_(whole.detach());
      }
      gathered.keep_own_rows();
      const History history{hash_together(stable_hash(purpose_), operand.tensor.storage_offset(),
                                          stable_hash(operand.tensor.sizes()))};
      note_write_in_join(*operand.managed, /*zeroes=*/false, history.digest);
      finish_write(operand.tensor, *operand.managed, history);
      if (whole.requires_grad() && operand.has_role(Role::Derived)) {
        compat::record_copy(operand.tensor, whole);
      }
    }
  }

  // A result that is an operand, or a view of one, is so for the program too.
  [[nodiscard]] at::Tensor as_the_program_sees(const at::Tensor& result) const {
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      if (operands_[i].is_sharded() && result.is_same(call_->operands()[i].tensor)) {
        return operands_[i].tensor;
      }
    }
    for (const Gathered& each : gathered_) {
      if (compat::share_storage(result, each.bytes) && !result.requires_grad()) {
        const std::int64_t start = each.bytes.storage_offset() * each.bytes.element_size();
        return compat::Geometry(result).over(storage_as_tensor(each.view), start - each.shift());
      }
    }
    if (draws_ && !call_->traits().writes) {
      take_from_rank_0(result);
    }
    return result;
  }

  void finish_results() const {
    for (c10::IValue& result : call_->results()) {
      for_each_tensor(c10::IValue(result), [&](const at::Tensor& tensor, int position) {
        const at::Tensor seen = as_the_program_sees(tensor);
        position < 0 ? void(result = seen) : result.toList().set(position, seen);
      });
    }
  }

  TrappedCall* call_;
  Operands operands_;  // As the program gave them.
  Engine* engine_;
  bool is_recorded_ = call_->is_recorded();
  bool writes_ = false;
  bool draws_ = false;
  std::string purpose_;
  std::list<Gathered> gathered_;
};

}  // namespace

bool stores_draws(const TrappedCall& call) {
  const Operand& self = call.operands().front();
  if (!self.has_role(Role::Shard) || !self.tensor.is_view() || call.name() != "aten::copy_" ||
      call.operands().back().managed != nullptr || !covers_storage(self.tensor, *self.managed)) {
    return false;
  }
  const at::Tensor shard = self.managed->parameter().shard.lock();
  return shard.defined() && !shard.grad().defined();
}

void run_on_whole(TrappedCall& call) {
  WholeCall(call).run();
}

at::Tensor whole_copy(const at::Tensor& tensor, std::string_view what) {
  const Managed& managed = *find_by_storage(tensor);
  const c10::NoGradGuard no_grad;
  if (managed.role == Role::Handle) {
    return tensor.clone();
  }
  if (managed.is_split() && follows_from_shards(managed)) {
    return managed.role == Role::Shard
               ? handle_like(tensor, managed).clone()
               : compat::Geometry(tensor).over(evaluate_formula(managed, &whole_copy)).clone();
  }
  RowAccess access;
  access.open(tensor, managed, Touch::Read, what);
  Gathered gathered(tensor, managed);
  gathered.include(tensor);
  gathered.gather(what);
  return compat::Geometry(tensor).over(gathered.bytes, gathered.shift()).clone();
}

}  // namespace fsdp::detail

#include "dispatch/shard_ops/element_wise.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <span>

#include "dispatch/shard_ops/formula.h"
#include "dispatch/shard_ops/purpose.h"
#include "engine/joining.h"
#include "engine/meeting.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

// An operator on lists has a *column* for each position, and any other has one. The first sharded
// operand of a column is its *lead*.
class RowCall {
 public:
  explicit RowCall(TrappedCall& call)
      : call_(&call),
        operands_(call.operands()),
        takes_lists_(operands_.front().position >= 0),
        engine_(first_sharded(call).engine.get()) {}

  bool fits() {
    for (const Operand& operand : operands_) {
      columns_.resize(std::max<std::size_t>(columns_.size(), std::max(operand.position, 0) + 1));
      if (operand.is_sharded() && column_of(operand).lead == nullptr) {
        column_of(operand).lead = &operand;
      }
    }
    return std::ranges::all_of(operands_, [&](const Operand& o) { return fits(o); }) && agree();
  }

  void run() {
    const bool writes = call_->traits().writes;
    const std::shared_ptr<const Formula> formula = formula_of(*call_);
    shared_.digest = hash_together(shared_.digest, digest_of_call(*call_));
    is_idle_ = has_nothing_to_compute();
    // The plain ones first: a gather for one of them would race with a write to a shard.
    for (const bool sharded : {false, true}) {
      for (const Operand& operand : operands_) {
        if (operand.is_sharded() == sharded) {
          sharded ? take_sharded(operand) : take_plain(operand);
        }
      }
    }
    {
      RowAccess access;
      open(access);
      if (is_idle_) {
        const Operand& lead = *columns_.front().lead;
        call_->finish_with(writes ? lead.tensor : rows_of(lead.tensor, *lead.managed));
      } else {
        call_->redispatch_below_autograd();
      }
    }
    writes ? finish_writes(formula) : wrap_results(formula);
  }

 private:
  struct Column {
    const Operand* lead = nullptr;
    History history{};
  };

  Column& column_of(const Operand& operand) { return columns_[std::max(operand.position, 0)]; }
  [[nodiscard]] bool is_shared(const Operand& o) const { return takes_lists_ && o.position < 0; }

  // Most of a unit's shards are empty on any one rank, and an optimizer steps them all. Real
  // arithmetic in one dtype gives that dtype, so its empty result needs no operator either.
  [[nodiscard]] bool has_nothing_to_compute() const {
    const Operand* const lead = columns_.front().lead;
    if (takes_lists_ || lead->managed->parameter().own_rows > 0) {
      return false;
    }
    if (!call_->traits().keeps_dtype) {
      return call_->traits().in_place;
    }
    const auto is_alike = [&](const Operand& o) {
      return o.tensor.dtype() == lead->tensor.dtype();
    };
    return lead->tensor.is_floating_point() && lead->tensor.dim() > 0 &&
           std::ranges::none_of(call_->arguments(), &c10::IValue::isComplexDouble) &&
           std::ranges::all_of(operands_, [&](const Operand& o) {
             return is_alike(o) || (o.tensor.dim() == 0 && !o.tensor.is_complex());
           });
  }

  bool fits(const Operand& operand) {
    const Operand* const lead = column_of(operand).lead;
    const at::Tensor& tensor = operand.tensor;
    if (is_shared(operand) || lead == nullptr) {
      return !operand.is_sharded() && !operand.has_role(Role::Handle);
    }
    if (operand.is_sharded()) {
      return lie_alike(tensor, *operand.managed, lead->tensor, *lead->managed) &&
             operand.managed->engine.get() == engine_;
    }
    cuts_ |= tensor.numel() != 1;
    has_device_factor_ |= !tensor.is_cpu();
    return !operand.written && tensor.layout() == at::kStrided &&
           at::is_expandable_to(tensor.sizes(), lead->tensor.sizes()) &&
           (tensor.numel() == 1 || lead->tensor.is_contiguous());
  }

  // Each rank takes its rows of a plain tensor, so all must have the same. Out of place it may well
  // be this rank's own batch, which has to meet every row.
  bool agree() {
    const auto is_weight = [](const Operand& o) {
      return !o.is_sharded() || follows_from_shards(*o.managed);
    };
    const bool writes = call_->traits().writes;
    if (!writes && (cuts_ || has_device_factor_) && std::ranges::all_of(operands_, is_weight)) {
      return false;
    }
    if (!cuts_ || engine_->size() == 1) {
      return true;
    }
    if (!writes && !first_sharded(*call_).is_split()) {
      return false;
    }
    const std::string purpose = purpose_of(*call_, /*values=*/true);
    shared_.digest = stable_hash(purpose);
    return (writes ? Meeting(*engine_, purpose) : Meeting(*engine_, Proposal{.purpose = purpose}))
        .is_unanimous();
  }

  void take_plain(const Operand& operand) {
    const Operand* const lead = is_shared(operand) ? nullptr : column_of(operand).lead;
    at::Tensor tensor = operand.tensor;
    if (operand.has_role(Role::Handle)) {
      tensor = tensor.detach().clone();
    } else if (const auto engine = wait_for_values(tensor)) {
      engine->pager().end_local();
    }
    if (lead == nullptr && !is_shared(operand)) {
      if (operand.written) {
        tensor.unsafeGetTensorImpl()->bump_version();
      }
      return;
    }
    History& history = is_shared(operand) ? shared_ : column_of(operand).history;
    const bool is_factor = lead == nullptr || tensor.numel() == 1;
    if (is_factor && !operand.written && engine_->size() > 1) {
      if (tensor.is_cpu()) {
        history.digest = hash_together(history.digest, digest_of(tensor));
      } else if (!engine_->context().memory().streams().is_capturing()) {
        history.factors.push_back(std::make_shared<PendingDigest>(tensor));
      }
    }
    if (lead != nullptr && tensor.dim() > 0) {
      const Managed& managed = *lead->managed;
      if (is_factor) {
        tensor = tensor.detach().view({1});
      } else if (lead->tensor.sizes() == managed.parameter().whole_sizes) {
        tensor = own_rows_of(tensor.detach().expand(lead->tensor.sizes()), managed);
      } else {
        const std::vector<std::int64_t> cells = managed.parameter().all.with_cells_of(-1);
        tensor = own_rows_of(tensor.detach().expand(lead->tensor.sizes()).reshape(cells), managed)
                     .flatten();
      }
    }
    if (lead != nullptr && lead->managed->unit->is_offloaded() && lead->tensor.is_cpu()) {
      tensor = tensor.cpu();
    }
    if (!tensor.is_same(operand.tensor)) {
      call_->pass_instead(operand, std::move(tensor));
    }
  }

  // A zero-dim tensor stays so, for type promotion. A rank that lacks its element uses a stand-in.
  void take_sharded(const Operand& operand) {
    const History& own = operand.managed->contents.history;
    History& history = column_of(operand).history;
    if (touch_of(*call_, operand) < Touch::Overwrite && call_->traits().kind != OpKind::Like) {
      history.digest = hash_together(history.digest, history_of(*operand.managed));
      history.factors.insert(history.factors.end(), own.factors.begin(), own.factors.end());
    }
    if (is_idle_) {
      return;
    }
    at::Tensor rows = rows_of(operand.tensor, *operand.managed);
    if (operand.tensor.dim() == 0) {
      rows = rows.numel() == 1 ? rows.squeeze(0) : at::ones({}, rows.options());
    }
    call_->pass_instead(operand, std::move(rows));
  }

  History result_history(const Operand& operand) {
    if (operand.written && touch_of(*call_, operand) == Touch::Zero) {
      return {};
    }
    History history = column_of(operand).history;
    history.digest =
        hash_together(history.digest, shared_.digest, operand.written ? operand.argument : 0);
    history.factors.insert(history.factors.end(), shared_.factors.begin(), shared_.factors.end());
    return history;
  }

  // Under `fsdp::join` the ranks compare writes. One to a derived tensor counts where it follows a
  // shard or a gradient, as an average or a moment does, and not where it is a temporary.
  void open(RowAccess& access) {
    const bool has_source = std::ranges::any_of(operands_, [](const Operand& operand) {
      return operand.has_role(Role::Shard) || operand.has_role(Role::Gradient);
    });
    for (const Operand& operand : operands_) {
      if (!operand.is_sharded() || !has_source || call_->traits().kind == OpKind::Like) {
        continue;
      }
      const Touch touch = touch_of(*call_, operand);
      if (operand.written && engine_->agreement().join().is_open()) {
        note_write_in_join(*operand.managed, touch == Touch::Zero, result_history(operand).digest);
      }
      access.open(operand.tensor, *operand.managed, touch, call_->name());
    }
  }

  void finish_writes(const std::shared_ptr<const Formula>& formula) {
    const std::span<c10::IValue> results = call_->results();
    auto result = results.begin();
    for (const Operand& operand : operands_) {
      if (operand.written && operand.is_sharded()) {
        finish_write(operand.tensor, *operand.managed, result_history(operand));
        operand.managed->contents.formula = formula;
      }
      if (operand.written && result != results.end()) {
        *result++ = operand.tensor;
      }
    }
  }

  void wrap_results(const std::shared_ptr<const Formula>& formula) {
    for (c10::IValue& result : call_->results()) {
      for_each_tensor(c10::IValue(result), [&](const at::Tensor& rows, int position) {
        const Operand* const lead = columns_[std::max(position, 0)].lead;
        if (lead == nullptr) {
          return;
        }
        const Managed& source = *lead->managed;
        const at::Tensor tensor = derived_tensor(
            source,
            rows.dim() == 0 ? rows.view({1}).narrow(0, 0, source.parameter().own_rows)
                            : rows.contiguous(),
            result_history(*lead), lead->tensor);
        find_sharded(tensor)->contents.formula = formula;
        position < 0 ? void(result = tensor) : result.toList().set(position, tensor);
      });
    }
  }

  TrappedCall* call_;
  std::span<const Operand> operands_;
  bool takes_lists_;
  Engine* engine_;
  c10::SmallVector<Column, 1> columns_;
  History shared_;
  bool cuts_ = false;
  bool is_idle_ = false;
  bool has_device_factor_ = false;
};

// Whether the result would be dense memory in the order of the first operand's.
bool keeps_order(const TrappedCall& call) {
  if (!call.traits().copies && call.traits().kind != OpKind::Like) {
    return true;
  }
  const c10::IValue format = call.argument("memory_format");
  const c10::IValue layout = call.argument("layout");
  const c10::IValue device = call.argument("device");
  return (format.isNone() || format.toMemoryFormat() == at::MemoryFormat::Preserve ||
          (format.toMemoryFormat() == at::MemoryFormat::Contiguous &&
           call.operands().front().tensor.is_contiguous())) &&
         (layout.isNone() || layout.toLayout() == at::kStrided) &&
         (device.isNone() || !device.toDevice().is_meta());
}

}  // namespace

Touch touch_of(const TrappedCall& call, const Operand& operand) {
  if (!operand.written) {
    return Touch::Read;
  }
  if (!call.traits().overwrites || !covers_storage(operand.tensor, *operand.managed)) {
    return Touch::Update;
  }
  return call.traits().zeroes ? Touch::Zero : Touch::Overwrite;
}

bool try_on_rows(TrappedCall& call) {
  if (!keeps_order(call)) {
    return false;
  }
  RowCall on_rows(call);
  if (!on_rows.fits()) {
    return false;
  }
  on_rows.run();
  return true;
}

}  // namespace fsdp::detail

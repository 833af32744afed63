#include "runtime/shard_ops/rules.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <fsdp/local_scope.h>

#include <algorithm>

#include "compat/dispatch.h"
#include "compat/leaves.h"
#include "runtime/paging.h"
#include "runtime/shard_ops/agreement.h"
#include "runtime/shard_ops/rows.h"
#include "runtime/shard_ops/whole.h"

namespace fsdp::detail {
namespace {

bool is_tracked(const Operand& operand) {
  return operand.managed != nullptr && operand.managed->is_tracked();
}

// An element-wise operator on lists has a *column* for each position, and any other has one.
struct Column {
  const Operand* lead = nullptr;  // Its first tracked operand.
  Arrangement arrangement = Arrangement::Rows;
};

using Columns = c10::SmallVector<Column, 1>;

Columns columns_of(const TrappedCall& call) {
  Columns columns;
  for (const Operand& operand : call.operands()) {
    const std::size_t position = std::max(operand.position, 0);
    columns.resize(std::max(columns.size(), position + 1));
    if (columns[position].lead == nullptr && is_tracked(operand)) {
      columns[position] = {&operand, arrangement_of(operand.tensor, *operand.managed)};
    }
  }
  return columns;
}

// From the best to the worst.
enum class Fit : std::uint8_t { AsItIs, OnceNarrowed, Never };

Fit fit_of(const Operand& operand, const Column& column, bool in_place) {
  if (column.lead == nullptr || column.lead == &operand) {
    return Fit::AsItIs;
  }
  const Operand& lead = *column.lead;
  if (operand.is_partial()) {
    return is_cut_alike(*operand.managed, *lead.managed) &&
                   arrangement_of(operand.tensor, *operand.managed) == column.arrangement &&
                   operand.tensor.sizes() == lead.tensor.sizes()
               ? Fit::AsItIs
               : Fit::Never;
  }
  if (operand.written) {
    return Fit::Never;
  }
  if (operand.tensor.dim() == 0) {
    return Fit::AsItIs;
  }
  // Out of place, it may be this rank's own data, which must meet every row.
  return in_place && column.arrangement == Arrangement::Rows &&
                 operand.tensor.dim() <= std::ssize(lead.managed->parameter().sizes)
             ? Fit::OnceNarrowed
             : Fit::Never;
}

void narrow_whole_operands(TrappedCall& call, const Columns& columns) {
  require_agreement(call);
  for (std::size_t i = 0; i < call.operands().size(); ++i) {
    const Operand& operand = call.operands()[i];
    const Operand* const lead = columns[std::max(operand.position, 0)].lead;
    if (lead == nullptr || operand.is_partial() || operand.tensor.dim() != lead->tensor.dim() ||
        operand.tensor.size(0) == 1) {
      continue;
    }
    if (const std::int64_t rows = lead->managed->parameter().sizes[0];
        operand.tensor.size(0) != rows) {
      call.refuse(*lead->managed, fmt::format("got a tensor with {} rows; expected 1 or {}",
                                              operand.tensor.size(0), rows));
    }
    call.replace(i, own_rows_of(operand.tensor, *lead->managed));
  }
}

// The results are partial too, and must be known for it.
void run_on_rows(const TrappedCall& call, const Columns& columns) {
  run_paged(call);
  if (call.traits().writes) {
    return;
  }
  for (const c10::IValue& result : call.results()) {
    for_each_tensor(result, [&](const at::Tensor& tensor, int position) {
      const auto [lead, arrangement] = columns[std::max(position, 0)];
      if (lead != nullptr && !compat::is_keyed(tensor)) {
        mark_as_derived(tensor, *lead->managed,
                        arrangement == Arrangement::Scrambled || !tensor.is_contiguous());
      }
    });
  }
  if (const auto [lead, arrangement] = columns.front();
      arrangement == Arrangement::Flat && call.results()[0].isTensor()) {
    call.results()[0] = marked_flat(call.results()[0].toTensor(), *lead->managed);
  }
}

void run_element_wise(TrappedCall& call) {
  const Columns columns = columns_of(call);
  Fit worst = Fit::AsItIs;
  for (const Operand& operand : call.operands()) {
    const Column& column = columns[std::max(operand.position, 0)];
    worst = std::max(worst, fit_of(operand, column, call.traits().writes));
  }
  // A copy of the parameter itself is whole, as it is when autograd records it. `Module::clone`
  // makes a plain model of those.
  if (worst == Fit::Never || (call.traits().copies && call.operands().front().is_the_shard())) {
    run_on_whole(call);
    return;
  }
  if (worst == Fit::OnceNarrowed) {
    narrow_whole_operands(call, columns);
  }
  run_on_rows(call, columns);
}

void run_view(TrappedCall& call) {
  const Operand& self = call.operands().front();
  const bool lost_track = self.is_split() && self.managed->scrambled;
  const auto arguments = call.arguments();
  if (picks_rows(call.op(), c10::ArrayRef(arguments.data(), arguments.size()), lost_track) ||
      (call.traits().reorders && self.is_split() &&
       handle_like(self.tensor, *self.managed).defined())) {
    run_on_whole(call);
    return;
  }
  call.traits().kind == OpKind::Composite ? call.decompose() : call.redispatch();
  if (call.traits().flattens && self.is_split()) {
    call.results()[0] = marked_flat(call.results()[0].toTensor(), *self.managed);
  }
}

// As in `grad[grad.isnan()] = 0`, which is element-wise.
bool fills_by_own_mask(const TrappedCall& call) {
  const Operands& operands = call.operands();
  if (operands.size() != 3 || call.name() != "aten::index_put_" || call.is_recorded()) {
    return false;
  }
  const Operand& mask = operands[1];
  const Column column = columns_of(call).front();
  return column.lead == operands.data() && column.arrangement != Arrangement::Scrambled &&
         mask.is_partial() && mask.position == 0 && mask.tensor.dtype() == at::kBool &&
         fit_of(mask, column, /*in_place=*/true) == Fit::AsItIs && operands[2].tensor.dim() == 0;
}

void run_in_local_scope(const TrappedCall& call) {
  for (const Operand& operand : call.operands()) {
    if (call.is_recorded() && operand.is_the_shard()) {
      compat::allow_local_gradient(operand.tensor);
    }
  }
  run_paged(call);
}

}  // namespace

void use_whole_shape(const TrappedCall& call) {
  const Operand& self = call.operands().front();
  c10::IValue& pattern = call.arguments()[1];
  const Managed* const managed = find_by_storage(pattern.toTensor());
  if (managed == nullptr || !managed->is_split() || LocalScope::is_active() ||
      (self.is_split() && !(call.is_recorded() && self.is_the_shard())) ||
      arrangement_of(pattern.toTensor(), *managed) != Arrangement::Rows) {
    return;
  }
  const std::vector<std::int64_t>& sizes = managed->parameter().sizes;
  if (call.name() == "aten::expand_as" || self.is_split() ||
      self.tensor.numel() == c10::multiply_integers(sizes)) {
    pattern = at::empty(sizes, at::kMeta);
  }
}

void run_on_shards(TrappedCall& call) {
  const OpTraits& traits = call.traits();
  if (!traits.recurrent && LocalScope::is_active()) {
    run_in_local_scope(call);
    return;
  }
  // A gradient must flow to the handle, and a random draw must be one for all ranks.
  const bool needs_whole = traits.recurrent || traits.random || call.is_recorded();
  const bool element_wise = traits.kind == OpKind::ElementWise || traits.kind == OpKind::Like;
  const auto needs_care = [&](const Operand& operand) {
    return element_wise || traits.writes ? is_tracked(operand) : operand.is_split();
  };
  if (!needs_whole &&
      (std::ranges::none_of(call.operands(), needs_care) || fills_by_own_mask(call))) {
    run_paged(call);
  } else if (needs_whole || traits.kind == OpKind::Whole) {
    run_on_whole(call);
  } else if (element_wise) {
    run_element_wise(call);
  } else {
    run_view(call);
  }
}

}  // namespace fsdp::detail

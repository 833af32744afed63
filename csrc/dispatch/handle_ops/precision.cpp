#include "dispatch/handle_ops/precision.h"

#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "compat/autograd.h"
#include "compat/thread_flag.h"
#include "dispatch/handle_ops/paging.h"
#include "engine/engine.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

Activations thread_activations() {
  if (compat::kActivationsAreCast.get()) {
    return Activations::Cast;
  }
  return compat::kActivationsAreAsBuilt.get() ? Activations::AsBuilt : Activations::Unknown;
}

void set_thread_activations(Activations activations) {
  compat::kActivationsAreCast.set(activations == Activations::Cast);
  compat::kActivationsAreAsBuilt.set(activations == Activations::AsBuilt);
}

bool is_castable(const at::Tensor& tensor) {
  return tensor.is_floating_point() && tensor.element_size() > 1;
}

bool has_policy(const Operand& operand) {
  return operand.has_role(Role::Handle) && operand.managed->unit->param_dtype();
}

bool is_float_with_policy(const Operand& operand) {
  return has_policy(operand) && is_castable(operand.tensor);
}

// The member of a parameter that is stored as codes has no more exact values.
bool is_decoded(const Operand& operand) {
  return operand.has_role(Role::Handle) && operand.managed->unit->exact_unit &&
         operand.managed->parameter().decoded;
}

bool is_rounded(const Operand& operand) {
  return operand.has_role(Role::Handle) && operand.managed->unit->exact_unit &&
         !is_decoded(operand);
}

// As in type promotion, a zero-dim tensor doesn't count.
std::optional<at::ScalarType> dtype_of_activations(const TrappedCall& call) {
  std::optional<at::ScalarType> widest;
  for (const Operand& operand : call.operands()) {
    if (!has_policy(operand) && is_castable(operand.tensor) && operand.tensor.dim() > 0) {
      const at::ScalarType own = operand.tensor.scalar_type();
      widest = c10::promoteTypes(widest.value_or(own), own);
    }
  }
  return widest;
}

template <typename Predicate>
void cast_operands(TrappedCall& call, at::ScalarType dtype, const Predicate& wanted) {
  for (std::size_t i = 0; i < call.operands().size(); ++i) {
    const Operand& operand = call.operands()[i];
    if (!operand.written && is_castable(operand.tensor) && operand.tensor.scalar_type() != dtype &&
        wanted(operand)) {
      call.replace(i, operand.tensor.to(dtype));
    }
  }
}

void cast_results(const TrappedCall& call, at::ScalarType from, at::ScalarType to) {
  const auto cast = [&](const at::Tensor& tensor) {
    return tensor.scalar_type() == from && from != to ? tensor.to(to) : tensor;
  };
  for (c10::IValue& result : call.results()) {
    for_each_tensor(c10::IValue(result), [&](const at::Tensor& tensor, int position) {
      if (position < 0) {
        result = cast(tensor);
      } else {
        result.toList().set(position, cast(tensor));
      }
    });
  }
}

void use_exact_values(TrappedCall& call) {
  for (std::size_t i = 0; i < call.operands().size(); ++i) {
    if (const Operand& operand = call.operands()[i]; is_rounded(operand)) {
      call.replace(i, exact_alias(operand.tensor, *operand.managed));
    }
  }
}

void write_exactly(TrappedCall& call) {
  const Operands before = call.operands();
  for (const Operand& operand : before) {
    if (operand.written && is_rounded(operand) && operand.tensor.requires_grad() &&
        call.is_recorded()) {
      call.refuse(*operand.managed,
                  "is a write that autograd would record. Turn off gradients around it.");
    }
  }
  const c10::NoGradGuard no_grad;  // As in `weight.data().add_(delta)`, whatever `delta` requires.
  use_exact_values(call);
  run_paged(call);
  for (c10::IValue& result : call.results()) {
    for (std::size_t i = 0; i < before.size(); ++i) {
      if (result.isTensor() && result.toTensor().is_same(call.operands()[i].tensor)) {
        result = before[i].tensor;
      }
    }
  }
}

bool is_outside_calls() {
  return thread_activations() == Activations::AsBuilt ||
         (thread_activations() == Activations::Unknown &&
          compat::graph_task_id() == compat::kNoGraphTask);
}

// A derivative's formula expects the dtypes that forward saved, and runs without recording.
bool expects_dtypes_as_built() {
  if (thread_activations() != Activations::Unknown) {
    return thread_activations() == Activations::AsBuilt;
  }
  return !interpreter().is_python() &&
         (compat::graph_task_id() == compat::kNoGraphTask || c10::GradMode::is_enabled());
}

bool names_a_dtype(const TrappedCall& call) {
  return !call.argument("dtype").isNone();
}

// As in `0.9 * weight` or `weight - update`, where no batch takes part.
bool is_about_weights(const TrappedCall& call, const at::Tensor& weight) {
  return call.traits().kind == OpKind::ElementWise &&
         std::ranges::all_of(call.operands(), [&](const Operand& operand) {
           return has_policy(operand) || operand.tensor.dim() == 0 ||
                  operand.tensor.sizes() == weight.sizes();
         });
}

// No batch takes part, so the result may well be written back: each plain operand has only sizes
// that the weight has too. A lookup is the start of a forward.
bool may_be_written_back(const TrappedCall& call, const at::Tensor& weight) {
  const auto is_of_weight = [&](std::int64_t size) {
    return std::ranges::count(weight.sizes(), size) > 0 || (size == 1 && !call.traits().product);
  };
  return !call.name().starts_with("aten::embedding") && call.name() != "aten::linear" &&
         std::ranges::all_of(call.operands(), [&](const Operand& operand) {
           return has_policy(operand) ||
                  (operand.tensor.dim() <= weight.dim() &&
                   std::ranges::all_of(operand.tensor.sizes(), is_of_weight));
         });
}

// With no activations among the operands, as in an embedding, they begin here.
void run_on_parameters(TrappedCall& call, const Managed& first) {
  at::ScalarType built = first.parameter().as_built().dtype;
  for (const Operand& operand : call.operands()) {
    if (is_float_with_policy(operand)) {
      built = c10::promoteTypes(built, operand.managed->parameter().as_built().dtype);
    }
  }
  const at::ScalarType low = first.unit->param_dtype().value_or(built);
  const bool widens = !first.unit->is_exact() && !call.traits().writes && !names_a_dtype(call) &&
                      expects_dtypes_as_built();
  // A lookup reads only some rows, so it is cast afterwards. Not all else has a kernel for `low`.
  const bool looks_up = std::ranges::any_of(call.operands(), [](const Operand& operand) {
    return operand.tensor.dim() > 0 &&
           c10::isIntegralType(operand.tensor.scalar_type(), /*includeBool=*/false);
  });
  if (call.traits().product && !first.unit->is_exact()) {
    cast_operands(call, low, has_policy);
  } else if (widens && !looks_up) {
    cast_operands(call, built, has_policy);
  }
  run_paged(call);
  if (widens) {
    cast_results(call, low, built);
  }
}

void run_with_activations(TrappedCall& call, const Managed& first, at::ScalarType theirs) {
  const OpTraits& traits = call.traits();
  if (traits.product && !traits.writes && !first.unit->is_exact() &&
      !at::autocast::is_autocast_enabled(first.engine->device().type())) {
    const at::ScalarType low = first.unit->param_dtype().value_or(theirs);
    cast_operands(call, low, [](const Operand& /*any*/) { return true; });
    run_paged(call);
    cast_results(call, low, theirs);
    return;
  }
  // What asked for the exact values keeps them wherever dtypes may differ.
  cast_operands(call, theirs, [&](const Operand& operand) {
    return has_policy(operand) && !traits.overwrites &&
           (!operand.managed->unit->is_exact() || traits.kind != OpKind::ElementWise);
  });
  run_paged(call);
}

}  // namespace

ActivationScope::ActivationScope(Activations activations) : before_(thread_activations()) {
  set_thread_activations(activations);
}

ActivationScope::~ActivationScope() {
  set_thread_activations(before_);
}

Activations ActivationScope::current() {
  return expects_dtypes_as_built() ? Activations::AsBuilt : Activations::Cast;
}

at::Tensor exact_alias(const at::Tensor& tensor, const Managed& managed) {
  if (!managed.unit->exact_unit || managed.parameter().decoded) {
    return tensor;
  }
  const at::Tensor exact = (*managed.unit->exact_unit)[managed.index].handle.lock();
  if (!exact.defined() || tensor.scalar_type() != managed.unit->gathered().dtype(managed.index)) {
    fail_on(managed.engine->rank(),
            "this view of {} has another dtype, or has outlived its model, so it can't reach the "
            "values that param_dtype has rounded",
            managed.describe());
  }
  compat::Geometry view(tensor);
  view.dtype = exact.scalar_type();
  view.byte_offset = tensor.storage_offset() * exact.element_size();
  const at::Tensor alias = view.over(exact);
  compat::share_version(alias, tensor);
  return alias;
}

void use_dtype_as_built(TrappedCall& call) {
  if (is_outside_calls()) {
    use_exact_values(call);  // Only their shapes are read, so nothing is gathered.
  }
}

bool is_inside_cast_call() {
  return thread_activations() == Activations::Cast;
}

// The exact values would cost every such forward a second gather.
void refuse_rounded_source(const TrappedCall& call) {
  const auto is_plain = [](const Operand& o) { return !o.managed && o.tensor.dim() > 0; };
  for (const Operand& operand : call.operands()) {
    if (!operand.written || !(operand.has_role(Role::Handle) || operand.has_role(Role::Shard)) ||
        !operand.managed->unit->param_dtype()) {
      continue;
    }
    const Managed& managed = *operand.managed;
    std::int64_t& pass = managed.unit->primary()[managed.index].rounded_before_pass;
    if (pass == managed.engine->context().progress().passes() &&
        std::ranges::any_of(call.operands(), is_plain)) {
      pass = -1;
      call.refuse(managed,
                  "may store values that param_dtype has rounded, since autograd has just recorded "
                  "arithmetic on the member tensor. Compute the new values with gradients off.");
    }
  }
}

void run_in_precision(TrappedCall& call) {
  const OpTraits& traits = call.traits();
  const Operands& operands = call.operands();
  for (const Operand& operand : operands) {
    if (operand.written && is_decoded(operand)) {
      call.refuse(*operand.managed,
                  "would write to values that are decoded from a frozen_codec. Give it new ones "
                  "with fsdp::load_state_dict, which encodes them.");
    }
  }
  if (traits.writes && traits.kind != OpKind::View &&
      std::ranges::any_of(operands, [](const Operand& o) { return o.written && is_rounded(o); })) {
    write_exactly(call);
    return;
  }
  const auto* const first = std::ranges::find_if(operands, is_float_with_policy);
  if (first == operands.end() || traits.derivative || traits.kind == OpKind::View) {
    run_paged(call);
    return;
  }
  const at::Tensor weight = first->tensor;  // It keeps `managed` alive.
  const Managed& managed = *first->managed;
  const bool about_weights = is_about_weights(call, weight);
  const bool needs_exact = is_outside_calls() && may_be_written_back(call, weight);
  const std::optional<at::ScalarType> theirs = dtype_of_activations(call);
  if (needs_exact && call.is_recorded() && is_rounded(*first) && (about_weights || !theirs)) {
    (*managed.unit)[managed.index].rounded_before_pass =
        managed.engine->context().progress().passes();
  }
  if (traits.kind == OpKind::Composite) {
    call.decompose();  // A copy that it makes comes back here.
  } else if (traits.kind == OpKind::Like) {
    use_dtype_as_built(call);
    run_paged(call);
  } else if (needs_exact && !call.is_recorded() && std::ranges::any_of(operands, is_rounded)) {
    use_exact_values(call);
    about_weights ? run_paged(call) : run_in_precision(call);
  } else if (!theirs || (about_weights && expects_dtypes_as_built())) {
    run_on_parameters(call, managed);
  } else {
    run_with_activations(call, managed, *theirs);
  }
}

}  // namespace fsdp::detail

#include "dispatch/recorder.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>

#include "collectives/async_result.h"
#include "compat/aliasing.h"
#include "compat/dispatch.h"
#include "compat/storage.h"
#include "tape/pages.h"
#include "tape/tape.h"

namespace fsdp::detail {
namespace {

bool is_large(const at::Tensor& tensor) {
  return tensor.has_storage() && tensor.storage().nbytes() > kSmallBytes;
}

Position position_of(const Operand& operand) {
  return {.number = operand.argument, .in_list = operand.position};
}

c10::Device device_of_result(const TrappedCall& call) {
  if (const c10::IValue given = call.argument("device"); !given.isNone()) {
    const c10::Device device = given.toDevice();
    if (device.is_cpu() || device.is_meta()) {
      return device.type();
    }
    return device.has_index() ? device : c10::impl::VirtualGuardImpl(device.type()).getDevice();
  }
  const auto* const elsewhere =
      std::ranges::find_if(call.operands(), [](const Operand& o) { return !o.tensor.is_cpu(); });
  return elsewhere == call.operands().end() ? at::kCPU : elsewhere->tensor.device();
}

std::optional<at::Generator> generator_of(const TrappedCall& call) {
  if (!call.traits().random || device_of_result(call).is_meta()) {
    return std::nullopt;
  }
  const c10::IValue given = call.argument("generator");
  return !given.isNone() && given.toGenerator().defined()
             ? given.toGenerator()
             : at::globalContext().defaultGenerator(device_of_result(call));
}

bool takes_only_shapes(const TrappedCall& call) {
  return call.traits().kind == OpKind::Like || call.traits().makes_new;
}

bool reads_contents(const TrappedCall& call, const Operand& operand) {
  const bool replaces = (call.traits().overwrites && operand.argument == 0) ||
                        call.op().schema().arguments()[operand.argument].is_out();
  const bool replaces_all = replaces && operand.tensor.is_non_overlapping_and_dense() &&
                            operand.tensor.nbytes() == operand.tensor.storage().nbytes();
  return !takes_only_shapes(call) && !replaces_all;
}

bool is_ordinary(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && tensor.has_storage() && !tensor.is_quantized() &&
         !tensor.is_nested() && !tensor.is_conj() && !tensor.is_neg();
}

bool fits_on_tape(const TrappedCall& call) {
  const c10::Device device = device_of_result(call);
  return !device.is_meta() && !at::autocast::is_autocast_enabled(device.type()) &&
         call.traits().kind != OpKind::Rebind &&
         std::ranges::all_of(call.operands(), [](const Operand& o) {
           return is_ordinary(o.tensor) &&
                  !compat::is_absent(o.tensor) != Tape::is_withheld(o.tensor) &&
                  (!o.written || Tape::is_admitted(o.tensor));
         });
}

// Numbers that were wrapped as tensors take part in type promotion as numbers, and stay as they
// are.
bool is_number(const Operand& operand) {
  return operand.tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

// The operator on the meta device.
struct Rehearsal {
  Tensors operands;
  torch::jit::Stack results;

  [[nodiscard]] std::optional<std::size_t> operand_behind(const at::Tensor& result) const {
    const auto found = std::ranges::find_if(
        operands, [&](const auto& o) { return compat::share_storage(o, result); });
    return found == operands.end() ? std::nullopt : std::optional(found - operands.begin());
  }
};

// Fails if the operator has no meta kernel, resizes an operand, or would throw anyway.
std::optional<Rehearsal> rehearse(const TrappedCall& call) {
  const compat::PlainScope plain;
  Rehearsal rehearsal{{}, {call.arguments().begin(), call.arguments().end()}};
  for (const Operand& operand : call.operands()) {
    Strided shape = Strided::of(operand.tensor);
    shape.device = at::kMeta;
    rehearsal.operands.push_back(is_number(operand) ? operand.tensor
                                                    : shape.over(shape.new_storage()));
    position_of(operand).set(rehearsal.results, rehearsal.operands.back());
  }
  if (const auto device = call.op().schema().argumentIndexWithName("device")) {
    rehearsal.results[*device] = c10::Device(at::kMeta);
  }
  try {
    call.op().callBoxed(rehearsal.results);
  } catch (const c10::NotImplementedError&) {
    if (!call.name().ends_with('_') || call.op().schema().returns().size() != 1) {
      return std::nullopt;
    }
    rehearsal.results = {rehearsal.operands.front()};  // In place, so there is no shape to learn.
  } catch (const std::exception&) {
    return std::nullopt;
  }
  for (std::size_t i = 0; i < call.operands().size(); ++i) {
    if (rehearsal.operands[i].sizes() != call.operands()[i].tensor.sizes()) {
      return std::nullopt;
    }
  }
  return rehearsal;
}

template <typename Function>
void for_each_result(std::span<const c10::IValue> results, const Function& function) {
  for (std::size_t number = 0; number < results.size(); ++number) {
    for_each_tensor(results[number], [&](const at::Tensor& tensor, int position) {
      function(tensor, Position{.number = number, .in_list = position});
    });
  }
}

void run_at_once(const TrappedCall& call) {
  for (const Operand& operand : call.operands()) {
    if (!takes_only_shapes(call)) {
      wait_for_values(operand.tensor);
    }
  }
  if (const auto generator = generator_of(call)) {
    Tape::settle(*generator);
  }
  call.redispatch();
  for_each_result(call.results(), [&](const at::Tensor& result, Position /*position*/) {
    const auto is_alias = [&](const Operand& operand) {
      return compat::share_storage(operand.tensor, result);
    };
    if (is_ordinary(result) && result.storage().resizable() &&
        std::ranges::none_of(call.operands(), is_alias)) {
      Tape::admit(result);
    }
  });
}

void put_on_tape(const TrappedCall& call, Rehearsal rehearsal) {
  Step step{
      call.op(), {call.arguments().begin(), call.arguments().end()}, c10::get_default_dtype()};
  std::vector<Tape::Access> accesses;
  for (const Operand& operand : call.operands()) {
    if (!is_number(operand)) {
      accesses.push_back(
          {position_of(operand), operand.tensor, reads_contents(call, operand), operand.written});
    }
    if (operand.written && !operand.tensor.is_inference()) {
      operand.tensor.unsafeGetTensorImpl()->bump_version();
    }
  }
  torch::jit::Stack results = rehearsal.results;
  for_each_result(rehearsal.results, [&](const at::Tensor& result, Position position) {
    if (const auto operand = rehearsal.operand_behind(result)) {
      position.set(results, call.operands()[*operand].tensor);
    } else {
      step.outputs.push_back({.position = position, .tensor = Strided::of(result)});
      step.outputs.back().tensor.device = device_of_result(call);
    }
  });
  const std::vector<Step::Output> places = step.outputs;
  const Tensors outputs = Tape::append(std::move(step), accesses, generator_of(call));
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    places[i].position.set(results, outputs[i]);
  }
  call.finish_with_all(results);
}

// Untouched pages cost nothing, and the first operator that fills the tensor frees them. Until
// then its raw pointer works, which `torch::tensor` needs.
bool allocate_untouched(const TrappedCall& call, const Rehearsal& rehearsal) {
  if (call.name().find("empty") == std::string::npos || call.traits().writes ||
      !device_of_result(call).is_cpu() || !is_large(rehearsal.results.front().toTensor())) {
    return false;
  }
  const Strided shape = Strided::of(rehearsal.results.front().toTensor());
  const c10::Storage pages = map_pages(shape.storage_bytes);
  if (pages) {
    call.finish_with(shape.over(pages));
    Tape::admit(call.results()[0].toTensor());
  }
  return static_cast<bool>(pages);
}

// A later write may withhold their storage.
void note_views(const TrappedCall& call) {
  for_each_result(call.results(), [](const at::Tensor& result, Position /*position*/) {
    if (Tape::is_admitted(result)) {
      Tape::admit(result);
    }
  });
}

bool is_worth_deferring(const TrappedCall& call, bool makes_large) {
  bool reads_large = false;
  for (const Operand& operand : call.operands()) {
    if (Tape::is_withheld(operand.tensor) && !takes_only_shapes(call)) {
      return true;
    }
    makes_large |= operand.written && is_large(operand.tensor);
    reads_large |= !operand.written && !takes_only_shapes(call) && is_large(operand.tensor);
  }
  // The tape would have to keep a copy of what it reads.
  return call.traits().random || (makes_large && !reads_large);
}

}  // namespace

void run_deferred(const TrappedCall& call) {
  const OpKind kind = call.traits().kind;
  if ((kind == OpKind::Metadata && !takes_only_shapes(call)) || kind == OpKind::View ||
      (kind == OpKind::Rebind && !call.name().starts_with("aten::resize"))) {
    call.redispatch();
    note_views(call);
    return;
  }
  for (const Operand& operand : call.operands()) {
    if (operand.managed != nullptr) {
      call.refuse(
          *operand.managed,
          "came while an fsdp::DeferredInit guard lives. End that before you use the model.");
    }
  }
  if (kind == OpKind::Composite || kind == OpKind::Export) {
    call.decompose();
    return;
  }

  std::optional<Rehearsal> rehearsal = fits_on_tape(call) ? rehearse(call) : std::nullopt;
  if (!rehearsal) {
    run_at_once(call);
    return;
  }
  if (allocate_untouched(call, *rehearsal)) {
    return;
  }
  bool makes_large = false;
  bool aliases = false;
  bool ordinary = call.traits().returns_data;
  for_each_result(rehearsal->results, [&](const at::Tensor& result, Position /*position*/) {
    ordinary &= is_ordinary(result);
    aliases |= ordinary && rehearsal->operand_behind(result);
    makes_large |= is_large(result);
  });
  if (aliases && !call.traits().writes) {
    call.decompose();  // A view that its schema doesn't declare.
  } else if (ordinary && is_worth_deferring(call, makes_large)) {
    put_on_tape(call, std::move(*rehearsal));
  } else {
    run_at_once(call);
  }
}

}  // namespace fsdp::detail

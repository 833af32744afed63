#include "runtime/shard_ops/agreement.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "runtime/meeting.h"
#include "runtime/shard_ops/rows.h"
#include "support/fail.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

constexpr const char* kAboutShapes =
    "A shard's sizes() are those of this rank's rows. For a tensor of its shape call zeros_like or "
    "randn_like, for the whole call fsdp::whole_parameter, and if the rows are what you mean, open "
    "an fsdp::LocalScope.";

bool writes_partial(const TrappedCall& call) {
  return std::ranges::any_of(call.operands(),
                             [](const Operand& o) { return o.written && o.is_partial(); });
}

bool is_telling(const c10::Argument& argument, const c10::IValue& value, bool random) {
  const std::string& name = argument.name();
  if (name.starts_with("dim") || name == "dtype" || name == "ord" ||
      argument.default_value() == value) {
    return false;
  }
  return value.isIntList() || (value.isInt() && value.toInt() != 0) ||
         (random && value.isDouble() && value.toDouble() != 0);
}

std::string describe_numbers(const TrappedCall& call) {
  std::string text;
  const auto arguments = call.arguments();
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isScalar() || arguments[i].isIntList()) {
      text += fmt::format("\n{} = {}", call.op().schema().arguments()[i].name(),
                          c10::str(arguments[i]));
    }
  }
  return text;
}

std::uint64_t digest_of_values(const at::Tensor& tensor) {
  const at::Tensor values = tensor.detach().to_dense().clone(at::MemoryFormat::Contiguous).cpu();
  std::vector<std::uint64_t> words((values.nbytes() / sizeof(std::uint64_t)) + 1);
  if (values.numel() > 0) {
    std::memcpy(words.data(), values.const_data_ptr(), values.nbytes());
  }
  return stable_hash(words);
}

const Operand* lead_of(const TrappedCall& call, const Operand& operand) {
  const auto* const lead = std::ranges::find_if(call.operands(), [&](const Operand& other) {
    return other.is_split() && other.position == operand.position;
  });
  return lead == call.operands().end() ? nullptr : lead;
}

// One row could also be meant for all.
bool has_shape_of_rows(const TrappedCall& call, const Operand& operand) {
  if (call.traits().kind != OpKind::ElementWise || operand.managed != nullptr) {
    return false;
  }
  const Operand* const lead = lead_of(call, operand);
  return lead != nullptr && operand.tensor.dim() > 0 && operand.tensor.size(0) != 1 &&
         operand.tensor.sizes() == lead->tensor.sizes() &&
         lead->managed->parameter().own_rows != lead->managed->parameter().extent().rows;
}

std::string describe_operand(const TrappedCall& call, const Operand& operand) {
  if (operand.managed != nullptr) {
    return "\n" + operand.managed->describe();
  }
  if (has_shape_of_rows(call, operand)) {
    return "\na plain tensor with the shape of its shard";
  }
  // Each rank writes its own rows, which must come from one and the same tensor.
  return writes_partial(call) && !operand.written
             ? fmt::format("\na plain tensor of shape [{}] whose values have the digest {:x}",
                           fmt::join(operand.tensor.sizes(), ", "),
                           digest_of_values(operand.tensor))
             : "\na plain tensor";
}

bool is_cut_evenly(const Managed& managed) {
  const Layout& layout = managed.unit->layout();
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    if (layout.rows(managed.index, rank).count != managed.parameter().own_rows) {
      return false;
    }
  }
  return layout.ranks() > 1;
}

}  // namespace

bool may_depend_on_rows(const TrappedCall& call) {
  const OpTraits& traits = call.traits();
  if (call.operands().size() > 1 || !call.operands().front().is_split() || call.is_recorded() ||
      traits.kind == OpKind::ElementWise || traits.kind == OpKind::Like ||
      call.op().hasTag(at::Tag::reduction)) {
    return false;
  }
  const auto arguments = call.arguments();
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    if (is_telling(call.op().schema().arguments()[i], arguments[i], traits.random)) {
      return true;
    }
  }
  return false;
}

std::string purpose_of(const TrappedCall& call, const Managed& managed) {
  return fmt::format("calling {} on {} in {}", call.name(), managed.describe(),
                     managed.unit->label());
}

void require_agreement(const TrappedCall& call) {
  const Managed& managed = *std::ranges::find_if(call.operands(), &Operand::is_partial)->managed;
  const bool doubtful = may_depend_on_rows(call);
  std::string purpose = purpose_of(call, managed);
  for (const Operand& operand : call.operands()) {
    purpose += describe_operand(call, operand);
  }
  purpose += doubtful || writes_partial(call) ? describe_numbers(call) : "";
  try {
    const Meeting meeting(*managed.engine, purpose);
  } catch (const UsageError& error) {
    if (!reason_of(error).starts_with("every rank")) {
      throw;
    }
    fail_on(managed.engine->rank(), "{}. {} A gradient for a shard comes from fsdp::grad.",
            reason_of(error), kAboutShapes);
  }
  refuse_plain_rows(call);
  // Ranks with different numbers of rows and the same arguments have shown that these are sound.
  if (doubtful && is_cut_evenly(managed)) {
    call.refuse(managed,
                "has arguments that may have been computed from its shard's size(0), and the ranks "
                "can't tell, since all have equally many rows. Do this before fully_shard, in an "
                "fsdp::FullParameters scope, or on fsdp::whole_parameter or fsdp::full_tensor.");
  }
}

void refuse_plain_rows(const TrappedCall& call) {
  for (const Operand& operand : call.operands()) {
    if (has_shape_of_rows(call, operand)) {
      call.refuse(*lead_of(call, operand)->managed,
                  fmt::format("got a plain tensor with the shape of its shard. {}", kAboutShapes));
    }
  }
}

}  // namespace fsdp::detail

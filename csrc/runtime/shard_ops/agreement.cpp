#include "runtime/shard_ops/agreement.h"

#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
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

bool is_cut_evenly(const Managed& managed) {
  const Layout& layout = managed.unit->layout();
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    if (layout.rows(managed.index, rank).count != managed.parameter().own_rows) {
      return false;
    }
  }
  return layout.ranks() > 1;
}

bool writes_partial(const TrappedCall& call) {
  return std::ranges::any_of(call.operands(),
                             [](const Operand& o) { return o.written && o.is_partial(); });
}

bool counts_rows(const std::string& argument) {
  return argument == "end" || argument == "length";
}

bool is_telling(const c10::Argument& argument, const c10::IValue& value, bool random) {
  const std::string& name = argument.name();
  if (name.starts_with("dim") || name == "dtype" || name == "ord" || name == "mean" ||
      argument.default_value() == value) {
    return false;
  }
  return value.isIntList() || (value.isInt() && (value.toInt() != 0 || counts_rows(name))) ||
         (random && value.isDouble() && value.toDouble() != 0);
}

// A number such as 0.02, which somebody wrote down. One that was computed from a shape has many
// digits, or else is what one of the usual formulas gives for this shard.
bool looks_like_a_constant(double value, const Parameter& parameter) {
  if (std::stod(fmt::format("{:.2g}", value)) != value) {
    return false;
  }
  const at::IntArrayRef sizes = parameter.sizes;
  const std::int64_t fan_in = c10::multiply_integers(sizes.slice(1));
  const std::int64_t fan_out =
      parameter.own_rows *
      c10::multiply_integers(sizes.slice(std::min<std::size_t>(2, sizes.size())));
  for (const std::int64_t count :
       {parameter.own_rows, fan_out, fan_in + fan_out, parameter.own_rows * fan_in}) {
    const auto n = static_cast<double>(count);
    for (const double formula :
         {1 / n, std::sqrt(1 / n), std::sqrt(2 / n), std::sqrt(3 / n), std::sqrt(6 / n)}) {
      if (std::abs(std::abs(value) - formula) < 1e-9 * formula) {
        return false;
      }
    }
  }
  return true;
}

// With `but_constants`, those that look like one don't count.
bool has_telling_argument(const TrappedCall& call, bool but_constants) {
  const auto arguments = call.arguments();
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    if (is_telling(call.op().schema().arguments()[i], arguments[i], call.traits().random) &&
        !(but_constants && arguments[i].isDouble() &&
          looks_like_a_constant(arguments[i].toDouble(),
                                call.operands().front().managed->parameter()))) {
      return true;
    }
  }
  return false;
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

// One row could also be meant for all, which shows unless every rank has just one.
bool has_shape_of_rows(const TrappedCall& call, const Operand& operand) {
  if (call.traits().kind != OpKind::ElementWise || operand.managed != nullptr) {
    return false;
  }
  const Operand* const lead = lead_of(call, operand);
  return lead != nullptr && operand.tensor.dim() > 0 &&
         (operand.tensor.size(0) != 1 || operand.written || is_cut_evenly(*lead->managed)) &&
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

}  // namespace

bool may_depend_on_rows(const TrappedCall& call) {
  const OpTraits& traits = call.traits();
  return call.operands().size() == 1 && call.operands().front().is_split() && !call.is_recorded() &&
         traits.kind != OpKind::ElementWise && traits.kind != OpKind::Like &&
         !call.op().hasTag(at::Tag::reduction) &&
         has_telling_argument(call, /*but_constants=*/false);
}

void refuse_view_by_own_rows(const TrappedCall& call) {
  const Operand& self = call.operands().front();
  if (!self.is_split() || self.managed->parameter().sizes.empty()) {
    return;
  }
  const std::int64_t rows = self.managed->parameter().own_rows;
  if (rows == self.managed->parameter().sizes[0] || (rows == 1 && !is_cut_evenly(*self.managed))) {
    return;
  }
  const auto arguments = call.arguments();
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    const std::string& name = call.op().schema().arguments()[i].name();
    const bool is_shape = (name == "size" || name == "shape") && arguments[i].isList() &&
                          !arguments[i].toListRef().empty();
    if ((is_shape && arguments[i].toListRef()[0] == rows) ||
        (counts_rows(name) && arguments[i] == rows)) {
      call.refuse(*self.managed, fmt::format("was given {}, its shard's size(0), for the whole. {}",
                                             rows, kAboutShapes));
    }
  }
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
  if (doubtful && is_cut_evenly(managed) && has_telling_argument(call, /*but_constants=*/true)) {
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

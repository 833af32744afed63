#include "dispatch/shard_ops/purpose.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "engine/engine.h"
#include "support/constant_digest.h"

namespace fsdp::detail {
namespace {

std::string describe_call(std::string_view what, const Managed& managed) {
  return fmt::format("calling {} on {} in {}", what, managed.describe(), managed.unit->label());
}

// A fixed route repeats its purposes, and compares histories only when they reach the weights.
std::string describe_sharded(const Managed& managed) {
  if (managed.engine->agreement().coordinator().replay()) {
    return "\n" + managed.describe();
  }
  return fmt::format("\n{}, which other numbers or operators have made (digest {:x})",
                     managed.describe(), managed.contents.history.with_factors());
}

}  // namespace

const Managed& first_sharded(const TrappedCall& call) {
  return *std::ranges::find_if(call.operands(), &Operand::is_sharded)->managed;
}

std::string purpose_of(std::string_view what, const Managed& managed) {
  return describe_call(what, managed) + describe_sharded(managed);
}

std::string purpose_of(const TrappedCall& call, bool values) {
  std::string purpose = describe_call(call.name(), first_sharded(call));
  for (const Operand& operand : call.operands()) {
    if (operand.is_sharded()) {
      purpose += describe_sharded(*operand.managed);
    } else if (values && !operand.written && operand.managed == nullptr) {
      wait_for_values(operand.tensor);
      purpose += fmt::format(
          "\na plain tensor of shape [{}] whose values have the digest {:x} (each rank takes its "
          "rows, so all need the same: broadcast it, or get a gradient from fsdp::grad)",
          fmt::join(operand.tensor.sizes(), ", "), digest_of(operand.tensor.to_dense()));
    }
  }
  return fmt::format("{}\nnumbers with the digest {:x}", purpose, digest_of_call(call));
}

std::uint64_t digest_of_call(const TrappedCall& call) {
  std::uint64_t digest = call.traits().digest;
  for (const c10::IValue& argument : call.arguments()) {
    for (const c10::IValue& value :
         argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      digest = value.isTensor() ? digest : hash_together(digest, digest_of_constant(value));
    }
  }
  return digest;
}

}  // namespace fsdp::detail

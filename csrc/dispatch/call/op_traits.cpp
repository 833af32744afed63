#include "dispatch/call/op_traits.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>

#include "support/hash.h"

namespace fsdp::detail {
namespace {

using Names = std::initializer_list<std::string_view>;

bool among(std::string_view name, Names names) {
  return std::ranges::find(names, name) != names.end();
}

// ATen has no tags for these kinds.
bool reads_only_metadata(std::string_view name) {
  return name.starts_with("new_") || name.starts_with("sym_") ||
         among(name, {"detach", "detach_", "data", "size", "stride", "is_same_size", "is_set_to",
                      "is_complex", "is_floating_point", "is_leaf", "output_nr", "_version",
                      "requires_grad_", "retain_grad", "result_type"});
}

bool is_untagged_pointwise(std::string_view name) {
  if (name.ends_with('_')) {
    name.remove_suffix(1);
  }
  return among(
      name, {"copy",        "_to_copy",     "clone",    "fill",    "zero",        "masked_fill",
             "_pin_memory", "floor_divide", "absolute", "divide",  "true_divide", "multiply",
             "subtract",    "rsub",         "negative", "greater", "less",        "greater_equal",
             "less_equal",  "not_equal",    "isclose"});
}

bool is_product(std::string_view name) {
  return name.starts_with("conv") || name.starts_with("lstm") || name.starts_with("gru") ||
         name.starts_with("rnn_") ||
         among(name, {"linear", "bilinear", "matmul", "mm", "bmm", "mv", "dot", "inner", "addmm",
                      "addbmm", "baddbmm", "addmv", "einsum", "tensordot", "linalg_multi_dot",
                      "_grouped_mm", "embedding_bag", "scaled_dot_product_attention"});
}

bool steps_a_list(std::string_view name) {
  return (name.starts_with("_foreach_") &&
          !among(name, {"_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm"})) ||
         name.starts_with("_fused_adam") || name.starts_with("_fused_sgd") ||
         name.starts_with("_fused_adagrad");
}

// Not every overload of an element-wise operator has the tag.
bool is_pointwise(const c10::OperatorHandle& op) {
  std::string name = op.schema().name();
  if (op.hasTag(at::Tag::pointwise) ||
      (name == "aten::where" && op.schema().arguments().size() > 1)) {
    return true;
  }
  if (name.ends_with('_')) {
    name.pop_back();
  }
  const auto functional =
      c10::Dispatcher::singleton().findSchema({name, op.schema().overload_name()});
  return functional && functional->hasTag(at::Tag::pointwise);
}

OpKind kind_of(const c10::OperatorHandle& op, std::string_view aten_name) {
  const auto& returns = op.schema().returns();
  const bool composite = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  const bool aliases =
      !returns.empty() && returns[0].alias_info() != nullptr && !op.schema().is_mutable();
  if (reads_only_metadata(aten_name)) {
    return OpKind::Metadata;
  }
  if (aten_name.ends_with("_like") && !op.schema().is_mutable()) {
    return OpKind::Like;
  }
  // `set_data` is not dispatched, but it begins by asking for the last of these.
  if (among(aten_name,
            {"set_", "set_data", "resize_", "resize_as_", "_has_compatible_shallow_copy_type"})) {
    return OpKind::Rebind;
  }
  if (aten_name == "cudnn_is_acceptable") {
    return OpKind::Repack;
  }
  if (among(aten_name, {"is_pinned", "record_stream"})) {
    return OpKind::Allocation;
  }
  if (among(aten_name, {"resolve_conj", "resolve_neg"})) {
    return OpKind::Export;
  }
  // A composite that may alias, such as `reshape` or `to`, may also copy.
  if (!aten_name.empty() && (aliases || op.hasTag(at::Tag::inplace_view) ||
                             among(aten_name, {"type_as", "_unsafe_view"}))) {
    return composite && !op.schema().is_mutable() ? OpKind::Composite : OpKind::View;
  }
  if (aten_name == "equal" || op.hasTag(at::Tag::reduction) ||
      op.hasTag(at::Tag::nondeterministic_seeded)) {
    return OpKind::Whole;
  }
  return is_pointwise(op) || is_untagged_pointwise(aten_name) || steps_a_list(aten_name)
             ? OpKind::ElementWise
             : OpKind::Whole;
}

Combine combine_of(std::string_view name) {
  if (among(name, {"sum", "prod", "max", "min", "amax", "amin", "all", "any", "norm",
                   "linalg_vector_norm"})) {
    return Combine::Again;
  }
  if (name == "count_nonzero" || name == "nansum") {  // A rank's own sum may be NaN.
    return Combine::Sum;
  }
  if (name == "_foreach_norm") {
    return Combine::Norms;
  }
  if (name == "_amp_foreach_non_finite_check_and_unscale_") {
    return Combine::Overflow;
  }
  return name == "mean" ? Combine::Mean : Combine::Never;
}

OpTraits inspect(const c10::OperatorHandle& op) {
  constexpr std::string_view kAten = "aten::";
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view name =
      schema.name().starts_with(kAten) ? std::string_view(schema.name()).substr(kAten.size()) : "";

  OpTraits traits{
      .kind = kind_of(op, name),
      .combine = combine_of(name),
      .returns_data = schema.is_mutable(),
      .writes = schema.is_mutable(),
      .random = op.hasTag(at::Tag::nondeterministic_seeded),
      .copies = among(name, {"clone", "_to_copy"}),
      .detaches = among(name, {"detach", "data"}),
      .recurrent = among(name, {"lstm", "gru", "rnn_tanh", "rnn_relu"}),
      .batch_norm = name == "batch_norm",
      .product = is_product(name),
      .derivative = schema.name().find("backward") != std::string::npos,
      .makes_new = name.starts_with("new_"),
      .overwrites = among(name, {"copy_", "fill_", "zero_", "_foreach_zero_", "_foreach_copy_",
                                 "normal_", "uniform_", "random_", "bernoulli_", "exponential_",
                                 "log_normal_", "cauchy_", "geometric_"}),
      .communicates =
          schema.name().starts_with("c10d::") || schema.name().starts_with("_c10d_functional::"),
      .zeroes = name.ends_with("zero_"),
      .in_place = schema.is_mutable() && name.ends_with('_'),
      .keeps_dtype = !schema.is_mutable() && among(name, {"sqrt", "div", "mul", "add"}),
      .results = schema.returns().size(),
      .digest = stable_hash(schema.name())};
  for (const c10::Argument& result : schema.returns()) {
    traits.returns_data |= result.type()->isSubtypeOf(*c10::TensorType::get()) ||
                           result.type()->isSubtypeOf(*c10::ListType::ofTensors());
  }
  const bool takes_a_pattern = among(name, {"view_as", "expand_as", "reshape_as", "type_as"}) ||
                               (name == "to" && schema.overload_name() == "other");
  for (const c10::Argument& argument : schema.arguments()) {
    const c10::AliasInfo* const alias = argument.alias_info();
    // A fused optimizer's step counts are zero-dim, and each rank's own.
    if ((takes_a_pattern && argument.name() == "other") || argument.name() == "state_steps") {
      traits.access.push_back(Access::None);
    } else {
      traits.access.push_back(alias != nullptr && alias->isWrite() ? Access::Write : Access::Read);
    }
  }
  return traits;
}

}  // namespace

const OpTraits& traits_of(const c10::OperatorHandle& op) {
  struct Known {
    bool is_aten = false;
    std::string name;
    OpTraits traits;
  };
  // A library that is unloaded frees its handles for others, so its names are checked too.
  thread_local ska::flat_hash_map<c10::OperatorHandle, std::unique_ptr<Known>> known;
  std::unique_ptr<Known>& slot = known[op];
  Known& entry = slot ? *slot : *(slot = std::make_unique<Known>());
  if (!entry.is_aten && entry.name != op.operator_name().name) {
    const std::string& name = op.operator_name().name;
    entry = {.is_aten = name.starts_with("aten::"), .name = name, .traits = inspect(op)};
  }
  return entry.traits;
}

}  // namespace fsdp::detail

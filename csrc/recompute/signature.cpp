#include "recompute/signature.h"

#include <algorithm>
#include <initializer_list>
#include <string>
#include <string_view>
#include <unordered_map>

namespace fsdp::detail::recompute {
namespace {

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

Access access_of(std::string_view op, const c10::Argument& argument, bool is_norm) {
  if (is_norm && is_one_of(argument.name(), {"running_mean", "running_var"})) {
    return Access::Statistic;
  }
  if (is_norm && is_one_of(argument.name(), {"momentum", "exponential_average_factor"})) {
    return Access::Unused;
  }
  if (argument.alias_info() == nullptr || !argument.alias_info()->isWrite()) {
    return Access::Read;
  }
  if (argument.is_out() ||
      is_one_of(op, {"copy_", "zero_", "fill_", "normal_", "uniform_", "bernoulli_", "random_",
                     "exponential_", "geometric_", "cauchy_", "log_normal_"})) {
    return Access::Overwrite;
  }
  return is_one_of(op, {"embedding_renorm_", "renorm_", "clamp_", "clamp_min_", "clamp_max_"})
             ? Access::Limit
             : Access::Update;
}

Signature make_signature(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string name = schema.name().starts_with("aten::") ? schema.name().substr(6) : "";
  Signature signature;
  signature.schema = &schema;
  signature.name = hash_together(stable_hash(schema.name()), stable_hash(schema.overload_name()));
  for (const char* const flag : {"training", "use_input_stats"}) {
    if (const auto index = schema.argumentIndexWithName(flag);
        index && !name.empty() && schema.argumentIndexWithName("running_mean")) {
      signature.training_flag = *index;
    }
  }
  if (is_one_of(name, {"addmm", "addbmm", "baddbmm", "addmv"})) {
    signature.beta = schema.argumentIndexWithName("beta");
  }
  for (const c10::Argument& argument : schema.arguments()) {
    signature.arguments.push_back(access_of(name, argument, signature.training_flag.has_value()));
  }
  signature.keeps_values = op.hasTag(at::Tag::inplace_view) || name == "record_stream";
  signature.may_view = !schema.is_mutable() && !schema.returns().empty() &&
                       schema.returns().front().alias_info() != nullptr;
  signature.may_draw = op.hasTag(at::Tag::nondeterministic_seeded);
  signature.leaves_unset = name.starts_with("empty") || name.starts_with("new_empty");
  signature.makes_blank =
      signature.leaves_unset || is_one_of(name, {"zeros", "ones", "full", "zeros_like", "ones_like",
                                                 "full_like", "new_zeros", "new_ones", "new_full"});
  return signature;
}

}  // namespace

Access Signature::access_to(std::size_t argument, c10::ArrayRef<c10::IValue> given) const {
  if (argument == 0 && beta && given[*beta].toScalar().equal(0)) {
    return Access::Unused;
  }
  const Access access = arguments[argument];
  const bool only_in_training = access == Access::Statistic || access == Access::Unused;
  return only_in_training && training_flag && !given[*training_flag].toBool() ? Access::Read
                                                                              : access;
}

const Signature& signature_of(const c10::OperatorHandle& op) {
  thread_local std::unordered_map<const c10::OperatorHandle*, Signature> signatures;
  auto known = signatures.find(&op);
  if (known == signatures.end()) {
    known = signatures.emplace(&op, make_signature(op)).first;
  }
  return known->second;
}

}  // namespace fsdp::detail::recompute

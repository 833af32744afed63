#pragma once

// Policies for `ShardOptions::auto_wrap`, which pick the submodules that become units of their own.

#include <torch/nn/module.h>

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

namespace fsdp {

struct ShardOptions;

namespace wrap {

/// A submodule that a policy is asked about. A policy sees children before their parent. It never
/// sees the module that was given to `fully_shard`, which takes whatever is left.
struct Candidate {
  /// The submodule.
  const torch::nn::Module* module = nullptr;

  /// Its name below the module that was given to `fully_shard`, such as "blocks.0.attention".
  std::string path;

  /// The number of elements in its parameters, except those that are ignored or already in a unit.
  std::int64_t numel = 0;
};

/// Decides which submodules become units. Make one with `by_type`, `by_size`, `by_name` or
/// `custom`.
struct Policy {
  /// Returns true if the candidate should become a unit. It may change that unit's `mesh`,
  /// `reshard_after_forward`, `mp_policy` and `offload_policy`, which start as the root's. Setting
  /// any other option throws `UsageError`.
  std::function<bool(const Candidate&, ShardOptions&)> selects;

  /// The policy's name in error messages.
  std::string description;
};

/// Picks the modules for which your function returns true. The function may also take the unit's
/// options and change them, as `Policy::selects` describes.
Policy custom(std::function<bool(const Candidate&, ShardOptions&)> selects);
Policy custom(std::function<bool(const Candidate&)> selects);

/// Picks modules that have at least `min_numel` parameter elements that are not in a unit yet.
Policy by_size(std::int64_t min_numel);

/// Picks modules whose whole path matches a pattern, such as `blocks.*` or `**.attention`. The
/// wildcards `*` and `?` don't match a dot, and `**` does.
Policy by_name(const std::string& pattern);

/// Picks modules of these types, or of types derived from them. A holder type such as
/// `torch::nn::Linear` stands for its implementation.
template <typename... Types>
Policy by_type() {
  Policy policy = custom([](const Candidate& candidate) {
    return (... || (candidate.module->template as<Types>() != nullptr));
  });
  std::string names;
  ((names += (names.empty() ? "" : ", ") + c10::demangle(typeid(Types).name())), ...);
  policy.description = "by_type<" + names + ">";
  return policy;
}

}  // namespace wrap
}  // namespace fsdp

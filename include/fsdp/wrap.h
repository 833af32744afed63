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

/// A policy sees children before their parent, and never the root, which is always a unit.
struct Candidate {
  const torch::nn::Module* module = nullptr;
  std::string path;

  /// The elements of its parameters that are not ignored, and that no unit has taken yet.
  std::int64_t numel = 0;
};

struct Policy {
  /// The options start as the root's. It may change `mesh` and `reshard_after_forward` for the
  /// unit.
  std::function<bool(const Candidate&, ShardOptions&)> selects;
  std::string description;
};

Policy custom(std::function<bool(const Candidate&, ShardOptions&)> selects);
Policy custom(std::function<bool(const Candidate&)> selects);

/// Modules with at least so many elements left.
Policy by_size(std::int64_t min_numel);

/// Modules whose whole path matches. `*` and `?` stay within one name, and `**` crosses dots:
/// "blocks.*", "**.attention".
Policy by_name(const std::string& pattern);

/// Modules of these types, or of types derived from them. A holder stands for its implementation.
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

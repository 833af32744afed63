#pragma once

// What libfsdp knows of each module. A C++ module can carry only a mark, so that names its record.

#include <fsdp/hooks.h>
#include <fsdp/policies.h>
#include <torch/nn/module.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace fsdp::detail {

class UnitOwner;

/// On a module in `ShardOptions::ignored_modules`.
inline constexpr std::string_view kIgnoredModule = "_fsdp_ignored";

struct ModuleRecord {
  /// Below the highest module that was given to `fully_shard`.
  std::string path;

  /// It was given to `fully_shard` itself, or auto-wrap picked it.
  bool is_root = false;
  /// One, and a further one for each set of axes along which it has slices.
  std::vector<std::weak_ptr<UnitOwner>> own_units;
  MixedPrecisionPolicy precision;

  /// The units of its parameters and of those below it, down to the next roots.
  std::vector<std::weak_ptr<UnitOwner>> boundary;

  std::mutex hooks_mutex;
  std::uint64_t next_hook = 0;
  std::map<std::uint64_t, std::shared_ptr<ForwardPreHook>> pre_hooks;
  std::map<std::uint64_t, std::shared_ptr<ForwardHook>> hooks;
};

/// Null if the module has none.
std::shared_ptr<ModuleRecord> find_record(const torch::nn::Module& module);
std::shared_ptr<ModuleRecord> make_record(torch::nn::Module& module);

/// "'blocks.3' (Block)", or just the type for an empty path.
std::string describe_module(const torch::nn::Module& module, const std::string& path);

std::string join_path(const std::string& path, const std::string& name);

}  // namespace fsdp::detail

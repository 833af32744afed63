#pragma once

// Looks through module trees for what `fully_shard` will take. It changes nothing.

#include <torch/nn/module.h>

#include <functional>
#include <string>
#include <unordered_set>
#include <vector>

#include "param/managed.h"

namespace fsdp::detail {

/// A module whose code finds its parameters by name, as Python's does. No member needs them to
/// become handles, so they become the shards.
class ModuleWithoutMembers final : public torch::nn::Module {
 public:
  using Module::Module;
};

/// The modules of one call: usually one, with an empty path.
struct Root {
  torch::nn::Module* module = nullptr;
  std::string path;
};

using Roots = std::vector<Root>;

/// The modules and tensors that this call is told to ignore. Earlier calls have marked theirs.
using Ignored = std::unordered_set<const void*>;

/// Visits each module once, children before their parent, and passes over the ignored ones.
void for_each_module(const Roots& roots, const Ignored& ignored,
                     const std::function<void(torch::nn::Module&, const std::string& path)>& visit);

struct ModuleScan {
  /// A parameter, with every entry of a module's table that holds it: several if it is tied.
  struct Found {
    std::string name;
    std::vector<at::Tensor*> entries;
    bool has_member = true;

    [[nodiscard]] const at::Tensor& tensor() const { return *entries.front(); }
    [[nodiscard]] Outline outline(const UnitOptions& options) const;
  };

  std::vector<Found> fresh;
  std::vector<Found> taken;  ///< By earlier calls.
  std::vector<at::Tensor> buffers;

  /// One line for each thing that all ranks must have alike.
  std::string description;
};

/// The parameters that become one unit.
struct UnitSpec {
  std::vector<ModuleScan::Found> parameters;
  UnitOptions options;
  std::string suffix{};  ///< For the unit's type.
};

/// Slices along other axes are gathered among other ranks, so they make a unit of their own. Throws
/// if they don't fit the mesh, or a parameter can't be cut as the options say.
std::vector<UnitSpec> split_into_units(const std::vector<ModuleScan::Found>& parameters,
                                       const UnitOptions& options, int rank);

/// Throws if a parameter can't be sharded.
ModuleScan scan_modules(const Roots& roots, const Ignored& ignored, int rank);

}  // namespace fsdp::detail

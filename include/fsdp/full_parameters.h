#pragma once

#include <fsdp/module_ref.h>

#include <memory>

namespace fsdp {

/// Options for `FullParameters`.
struct FullParametersOptions {
  /// Whether the units of submodules are gathered too. If false, only the module's own unit is.
  bool recurse = true;

  /// Whether writes to the parameters are kept when the scope ends. If false, they are discarded.
  bool writeback = true;
};

/// A guard that gathers a module's parameters, like `summon_full_params` in PyTorch's FSDP. While
/// it lives, `parameters()` returns the whole tensors, and you may use their raw pointers.
///
/// Every rank must enter the scope, but any of them may write. When the scope ends, each changed
/// element takes its value from the lowest rank that changed it. An exception discards the writes.
class FullParameters {
 public:
  /// Gathers the parameters.
  explicit FullParameters(ModuleRef module, const FullParametersOptions& options = {});
  ~FullParameters() noexcept(false);
  FullParameters(const FullParameters&) = delete;
  FullParameters& operator=(const FullParameters&) = delete;

 private:
  class Scope;
  std::unique_ptr<Scope> scope_;
};

}  // namespace fsdp

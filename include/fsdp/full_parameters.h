#pragma once

#include <fsdp/module_ref.h>

#include <memory>

namespace fsdp {

struct FullParametersOptions {
  /// If false, only the module's own unit is gathered, not those below it.
  bool recurse = true;

  /// If false, writes in the scope are thrown away at its end.
  bool writeback = true;
};

/// For a scope, `parameters()` and the member tensors are the whole parameters, with memory behind
/// their raw pointers. Every rank must enter the scope, but any may write: at its end each changed
/// element takes the value of the lowest rank that changed it. An exception discards the writes.
class FullParameters {
 public:
  explicit FullParameters(ModuleRef module, const FullParametersOptions& options = {});
  ~FullParameters() noexcept(false);
  FullParameters(const FullParameters&) = delete;
  FullParameters& operator=(const FullParameters&) = delete;

 private:
  class Scope;
  std::unique_ptr<Scope> scope_;
};

}  // namespace fsdp

#pragma once

#include <fsdp/error.h>
#include <torch/nn/module.h>

#include <concepts>
#include <memory>

namespace fsdp {

/// A parameter type that accepts a module, a module holder or a shared pointer to a module. You
/// don't need to construct one yourself. It doesn't keep the module alive.
class ModuleRef {
 public:
  // NOLINTBEGIN(*-explicit-constructor): converting is what this type is for.
  /// Refers to the module. An empty holder or a null pointer throws `UsageError`.
  ModuleRef(const torch::nn::Module& module)
      : module_(const_cast<torch::nn::Module*>(&module)) {
  }  // NOLINT(*-const-cast): as parameters()

  template <std::derived_from<torch::nn::Module> M>
  ModuleRef(const std::shared_ptr<M>& pointer) : ModuleRef(checked(pointer.get())) {}

  template <typename M>
  ModuleRef(const torch::nn::ModuleHolder<M>& holder)
      : ModuleRef(checked(holder.is_empty() ? nullptr : holder.get())) {}
  // NOLINTEND(*-explicit-constructor)

  /// Returns the module.
  torch::nn::Module& operator*() const { return *module_; }

  /// Gives access to the module's members.
  torch::nn::Module* operator->() const { return module_; }

 private:
  static const torch::nn::Module& checked(const torch::nn::Module* module) {
    if (module == nullptr) {
      throw UsageError("libfsdp: expected a module, found an empty holder or a null pointer");
    }
    return *module;
  }

  torch::nn::Module* module_;
};

}  // namespace fsdp

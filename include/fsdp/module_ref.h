#pragma once

#include <fsdp/error.h>
#include <torch/nn/module.h>

#include <concepts>
#include <memory>

namespace fsdp {

/// An argument that takes a module, a module holder or a shared pointer. It owns nothing.
class ModuleRef {
 public:
  // NOLINTBEGIN(*-explicit-constructor): converting is what this type is for.
  ModuleRef(const torch::nn::Module& module)
      : module_(const_cast<torch::nn::Module*>(&module)) {
  }  // NOLINT(*-const-cast): as parameters()

  template <std::derived_from<torch::nn::Module> M>
  ModuleRef(const std::shared_ptr<M>& pointer) : ModuleRef(checked(pointer.get())) {}

  template <typename M>
  ModuleRef(const torch::nn::ModuleHolder<M>& holder)
      : ModuleRef(checked(holder.is_empty() ? nullptr : holder.get())) {}
  // NOLINTEND(*-explicit-constructor)

  torch::nn::Module& operator*() const { return *module_; }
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

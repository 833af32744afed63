#pragma once

// The marks that libfsdp leaves on modules and tensors. This header stands alone: it needs neither
// c10d nor the library, so a compiler or tool can use it in a build without distributed support.

#include <c10/core/DispatchKey.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/module.h>

#include <string>
#include <string_view>
#include <unordered_map>

namespace fsdp::annotations {

/// On every module whose parameters `fully_shard` has taken. PyTorch's FSDP uses the same names.
inline constexpr std::string_view kManagedModule = "_is_fsdp_managed_module";

/// On the same modules: their parameters keep their names and are not merged into a flat one.
inline constexpr std::string_view kUseOrigParams = "_fsdp_use_orig_params";

/// On managed parameters, whole or shard, on their views and gradients, on what is computed
/// element by element from a shard, and on the results of collectives. Such a tensor's memory may
/// be reached only through operators.
inline constexpr c10::DispatchKey kManagedTensor = c10::DispatchKey::DeferredInit;

/// Internal: the key by which the functions below reach a module's marks.
struct Marks {
  std::unordered_map<std::string, std::size_t>* index = nullptr;
};

}  // namespace fsdp::annotations

// A C++ module has no attributes. So a mark is a key in the index of its table of buffers, with no
// buffer behind it: `buffers()`, printing and saving pass over it, and a `clone()` starts without.
//
// We know of no better place. A real buffer would be saved with the model, and even an undefined
// one makes `clone()` throw, since that counts them. A table by address would give a new module the
// marks of an old one, as nothing tells when a module on the stack has gone, and it would need the
// library.
//
// Module befriends every Cloneable, which gives this one the table.
template <>
class torch::nn::Cloneable<fsdp::annotations::Marks> {
 public:
  static auto& table(Module& module) { return module.buffers_; }
};

// In the same way, this inserts nothing, and only hands out the index.
template <>
template <>
inline at::Tensor& torch::OrderedDict<std::string, at::Tensor>::insert(
    fsdp::annotations::Marks& key, at::Tensor& value) {
  key.index = &index_;
  return value;
}

namespace fsdp::annotations {

/// Internal: it reaches a module's table of buffers.
using MarkTable = torch::nn::Cloneable<Marks>;

/// Internal: its keys are the module's marks and the names of its buffers.
inline std::unordered_map<std::string, std::size_t>& mark_index(const torch::nn::Module& module) {
  Marks marks;
  at::Tensor unused;
  // NOLINTNEXTLINE(*-const-cast): a const module hands out its tensors too.
  MarkTable::table(const_cast<torch::nn::Module&>(module)).insert(marks, unused);
  return *marks.index;
}

/// Whether the module itself has that mark.
inline bool has_mark(const torch::nn::Module& module, std::string_view mark) {
  return mark_index(module).contains(std::string(mark));
}

/// Gives the module a mark, which must not be the name of one of its buffers.
inline void set_mark(torch::nn::Module& module, std::string_view mark) {
  mark_index(module).emplace(mark, 0);
}

/// Whether `fully_shard` has taken the module's parameters.
inline bool is_managed(const torch::nn::Module& module) {
  return has_mark(module, kManagedModule);
}

/// Whether the module has the mark `kUseOrigParams`.
inline bool uses_original_parameters(const torch::nn::Module& module) {
  return has_mark(module, kUseOrigParams);
}

/// Whether the tensor has the key `kManagedTensor`.
inline bool is_managed(const at::Tensor& tensor) {
  return tensor.key_set().has(kManagedTensor);
}

}  // namespace fsdp::annotations

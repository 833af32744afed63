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

struct Marks {
  std::unordered_map<std::string, std::size_t>* index = nullptr;
};

}  // namespace fsdp::annotations

// A C++ module has no attributes. So a mark is a key in the index of its table of buffers, with no
// buffer behind it: `buffers()`, printing and saving pass over it, and a `clone()` starts without.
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

using MarkTable = torch::nn::Cloneable<Marks>;

/// Its keys are the module's marks and the names of its buffers.
inline std::unordered_map<std::string, std::size_t>& mark_index(const torch::nn::Module& module) {
  Marks marks;
  at::Tensor unused;
  // NOLINTNEXTLINE(*-const-cast): a const module hands out its tensors too.
  MarkTable::table(const_cast<torch::nn::Module&>(module)).insert(marks, unused);
  return *marks.index;
}

inline bool has_mark(const torch::nn::Module& module, std::string_view mark) {
  return mark_index(module).contains(std::string(mark));
}

inline void set_mark(torch::nn::Module& module, std::string_view mark) {
  mark_index(module).emplace(mark, 0);
}

inline bool is_managed(const torch::nn::Module& module) {
  return has_mark(module, kManagedModule);
}

inline bool uses_original_parameters(const torch::nn::Module& module) {
  return has_mark(module, kUseOrigParams);
}

inline bool is_managed(const at::Tensor& tensor) {
  return tensor.key_set().has(kManagedTensor);
}

}  // namespace fsdp::annotations

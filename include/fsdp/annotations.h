#pragma once

// The marks that libfsdp leaves on modules and tensors. This header stands alone: it needs neither
// c10d nor the library, so a compiler or tool can use it in a build without distributed support.

#include <c10/core/DispatchKey.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/module.h>

#include <string>
#include <string_view>

namespace fsdp::annotations {

/// On every module whose parameters `fully_shard` has taken. PyTorch's FSDP uses the same names.
inline constexpr std::string_view kManagedModule = "_is_fsdp_managed_module";

/// On the same modules: their parameters keep their names and are not merged into a flat one.
inline constexpr std::string_view kUseOrigParams = "_fsdp_use_orig_params";

/// On managed parameters, whole or shard, on their views and gradients, and on the results of
/// collectives. Such a tensor's memory may be reached only through operators.
inline constexpr c10::DispatchKey kManagedTensor = c10::DispatchKey::DeferredInit;

struct Marks;

}  // namespace fsdp::annotations

// A C++ module has no attributes. So a mark is an undefined buffer, which `buffers()`, printing and
// saving all pass over. Module befriends every Cloneable, which gives this one its table.
template <>
class torch::nn::Cloneable<fsdp::annotations::Marks> {
 public:
  static auto& table(Module& module) { return module.buffers_; }
  static const auto& table(const Module& module) { return module.buffers_; }
};

namespace fsdp::annotations {

using MarkTable = torch::nn::Cloneable<Marks>;

inline bool has_mark(const torch::nn::Module& module, std::string_view mark) {
  return MarkTable::table(module).contains(std::string(mark));
}

inline void set_mark(torch::nn::Module& module, std::string_view mark) {
  if (!has_mark(module, mark)) {
    MarkTable::table(module).insert(std::string(mark), at::Tensor());
  }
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

#include "compat/pickling.h"

#include <torch/csrc/jit/serialization/pickler_helper.h>

#include "compat/gpus.h"

namespace fsdp::compat {

// The pickler reads raw storage, but first asks a device's function for extra metadata.
void before_pickling(void (*check)(const at::Tensor&)) {
  for (const c10::DeviceType type : {c10::kCPU, gpus().type}) {
    auto& functions = torch::jit::GetBackendMetaSerialization().at(static_cast<std::size_t>(type));
    const auto nothing = [](const at::Tensor&, std::unordered_map<std::string, bool>&) {};
    const auto before = functions.value_or(std::pair(nothing, nothing));
    functions.emplace(
        [check, save = before.first](const at::Tensor& tensor, auto& metadata) {
          check(tensor);
          save(tensor, metadata);
        },
        before.second);
  }
}

}  // namespace fsdp::compat

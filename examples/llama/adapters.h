#pragma once

// Low-rank adapters (LoRA), under the names and in the files that PEFT uses.

#include <torch/nn/modules/linear.h>

#include <filesystem>
#include <string>

namespace llama {

/// A linear layer, with an adapter beside it unless `rank` is 0.
class ProjectionImpl : public torch::nn::LinearImpl {
 public:
  ProjectionImpl(const torch::nn::LinearOptions& options, std::int64_t rank);
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): no module's forward is virtual.
  torch::Tensor forward(const torch::Tensor& x);

 private:
  torch::nn::Linear down_{nullptr}, up_{nullptr};
};
TORCH_MODULE(Projection);

bool is_adapter(const std::string& parameter_name);

/// Throws if the folder holds a model, which an adapter beside it would change.
void check_adapter_folder(const std::filesystem::path& folder);

/// Every rank must call it.
void export_adapters(torch::nn::Module& model, std::int64_t rank, const std::filesystem::path& base,
                     const std::filesystem::path& folder);

}  // namespace llama

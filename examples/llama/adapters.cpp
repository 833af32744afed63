#include "llama/adapters.h"

#include <fsdp/fsdp.h>

#include <fstream>
#include <nlohmann/json.hpp>

namespace llama {

ProjectionImpl::ProjectionImpl(const torch::nn::LinearOptions& options, std::int64_t rank)
    : LinearImpl(options) {
  if (rank > 0) {
    using torch::nn::Linear, torch::nn::LinearOptions;
    down_ =
        register_module("lora_A", Linear(LinearOptions(options.in_features(), rank).bias(false)));
    up_ =
        register_module("lora_B", Linear(LinearOptions(rank, options.out_features()).bias(false)));
  }
}

torch::Tensor ProjectionImpl::forward(const torch::Tensor& x) {
  return down_ ? LinearImpl::forward(x) + up_(down_(x)) : LinearImpl::forward(x);
}

bool is_adapter(const std::string& parameter_name) {
  return parameter_name.find(".lora_") != std::string::npos;
}

void check_adapter_folder(const std::filesystem::path& folder) {
  for (const char* const name :
       {"config.json", "model.safetensors", "model.safetensors.index.json"}) {
    if (std::filesystem::exists(folder / name)) {
      throw std::runtime_error(folder.string() +
                               " holds a model. Export the adapters to another folder");
    }
  }
}

void export_adapters(torch::nn::Module& model, std::int64_t rank, const std::filesystem::path& base,
                     const std::filesystem::path& folder) {
  fsdp::save_pretrained(folder, model,
                        {.max_file_bytes = std::numeric_limits<std::int64_t>::max(),
                         .rename = [](const std::string& name) {
                           return is_adapter(name) ? "base_model.model." + name : "";
                         }});
  if (fsdp::init().rank() != 0) {
    return;
  }
  std::filesystem::rename(folder / "model.safetensors", folder / "adapter_model.safetensors");
  const nlohmann::json config = {{"peft_type", "LORA"},
                                 {"task_type", "CAUSAL_LM"},
                                 {"base_model_name_or_path", std::filesystem::absolute(base)},
                                 {"r", rank},
                                 {"lora_alpha", rank},
                                 {"target_modules", ".*_proj"}};
  if (std::ofstream file(folder / "adapter_config.json"); !(file << config.dump(2) << std::flush)) {
    throw std::runtime_error("can't write adapter_config.json in " + folder.string());
  }
}

}  // namespace llama

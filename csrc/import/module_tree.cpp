#include "import/module_tree.h"

#include <algorithm>
#include <unordered_set>

#include "state/files/json.h"

namespace fsdp::detail::importing {
namespace {

constexpr int kMaxModuleDepth = 64;

template <typename Function>
void registering(const std::string& name, const Function& function) {
  try {
    function();
  } catch (const c10::Error&) {
    throw Malformed("the name '{:.200}' is empty in part, or is used twice", name);
  }
}

}  // namespace

std::pair<std::string, std::string> split_path(const std::string& path) {
  const std::size_t dot = path.rfind('.');
  return {dot == std::string::npos ? "" : path.substr(0, dot), path.substr(dot + 1)};
}

torch::nn::Module& ModuleTree::module_at(const std::string& path) {
  if (std::ranges::count(path, '.') >= kMaxModuleDepth) {
    throw Malformed("its modules are nested more than {} deep", kMaxModuleDepth);
  }
  if (!path.empty() && !modules_.contains(path)) {
    const auto names = split_path(path);
    torch::nn::Module& parent = module_at(names.first);
    const auto module =
        std::make_shared<torch::nn::Module>(classes_.contains(path) ? classes_.at(path) : "Module");
    registering(path, [&] { modules_[path] = parent.register_module(names.second, module); });
  }
  return path.empty() ? *root_ : *modules_.at(path);
}

void ModuleTree::add_parameter(const std::string& name, const at::Tensor& tensor) {
  const auto names = split_path(name);
  torch::nn::Module& module = module_at(names.first);
  registering(name,
              [&] { module.register_parameter(names.second, tensor, tensor.requires_grad()); });
}

void ModuleTree::add_buffer(const std::string& name, const at::Tensor& tensor) {
  const auto names = split_path(name);
  torch::nn::Module& module = module_at(names.first);
  registering(name, [&] { module.register_buffer(names.second, tensor); });
}

void ModuleTree::require_unchanged() const {
  std::unordered_set<const torch::nn::Module*> present;
  std::as_const(*root_).apply([&](const torch::nn::Module& module) { present.insert(&module); });
  for (const auto& [path, module] : modules_) {
    if (!present.contains(module.get())) {
      fail(
          "the module '{}' has been replaced or removed, but the imported graph would go on using "
          "it. Change the model in Python, and save it again.",
          path);
    }
  }
}

}  // namespace fsdp::detail::importing

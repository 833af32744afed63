#pragma once

// The modules of an imported model. They hold its parameters and buffers, and have no code.

#include <torch/nn/module.h>

#include <map>
#include <memory>
#include <string>

namespace fsdp::detail::importing {

class ModuleTree {
 public:
  /// `classes` has the names of Python's classes, by path. The root must outlive the tree.
  ModuleTree(torch::nn::Module& root, std::map<std::string, std::string> classes)
      : root_(&root), classes_(std::move(classes)) {}

  // These make the modules on the way. They throw Malformed for a name that LibTorch refuses.
  torch::nn::Module& module_at(const std::string& path);
  void add_parameter(const std::string& name, const at::Tensor& tensor);
  void add_buffer(const std::string& name, const at::Tensor& tensor);

  /// By path, without the root.
  [[nodiscard]] const auto& modules() const { return modules_; }

  /// Throws if the program has put another module in the place of one, which no graph would call.
  void require_unchanged() const;

 private:
  torch::nn::Module* root_;
  std::map<std::string, std::string> classes_;
  std::map<std::string, std::shared_ptr<torch::nn::Module>> modules_;
};

/// "a.b" and "c" for "a.b.c".
std::pair<std::string, std::string> split_path(const std::string& path);

}  // namespace fsdp::detail::importing

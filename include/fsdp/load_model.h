#pragma once

// Opens a model that was written in Python, from a file of `torch.export` or TorchScript.

#include <ATen/core/ivalue.h>
#include <fsdp/wrap.h>
#include <torch/nn/module.h>

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace fsdp {

/// A model from Python, as a tree of modules with Python's names. Each module's `name()` is that of
/// its Python class. Only the root can be called, and no module may be replaced.
class ImportedModel : public torch::nn::Module {
 public:
  /// Keyword arguments, by name.
  using Keywords = std::unordered_map<std::string, c10::IValue>;

  using Module::Module;

  /// Calls the model. For an exported one, `inputs` that are left over after the positional
  /// arguments stand for its keyword arguments, in the order of the export, and an argument that
  /// export turned into a constant may be left out.
  ///
  /// If Python's result is a tuple, list or dict, this returns its elements, and otherwise the one
  /// result.
  virtual std::vector<c10::IValue> forward(std::vector<c10::IValue> inputs,
                                           const Keywords& keywords = {}) = 0;
};

/// Options for `load_model`. They apply only to files of `torch.export`.
struct LoadModelOptions {
  /// Picks the modules that run under `activation_checkpoint`, as in `wrap::by_name("layers.*")`.
  wrap::Policy activation_checkpoint = {};

  /// The same model, exported after `eval()`. Its graph runs while the model is in evaluation mode,
  /// on the parameters and buffers of the first file.
  std::filesystem::path eval_file = {};

  /// Maps the name of a parameter to that of the one it is tied to, or to its own if there is none.
  /// An export on the meta device doesn't record ties, and `load_model` says when it needs this.
  std::map<std::string, std::string> ties = {};

  /// Export keeps the `forward` of a `torch.autograd.Function` and loses its `backward`, so such a
  /// model is refused. Set this if the derivative of each such `forward` is the gradient you want.
  bool differentiate_custom_functions = false;
};

/// Opens a `.pt2` file of `torch.export.save`, or a scripted or traced model of `torch.jit.save`.
/// The parameters stay in the file until they are first used, and after `fully_shard` each rank
/// reads only its own rows. It doesn't communicate. It throws `CheckpointError` for a file that it
/// can't run.
std::shared_ptr<ImportedModel> load_model(const std::filesystem::path& path,
                                          const LoadModelOptions& options = {});

/// Adapts a TorchScript module that the program holds. The two share their tensors. From then on,
/// call the module only through the result.
std::shared_ptr<ImportedModel> as_module(const torch::jit::Module& module);

namespace wrap {

/// Picks the modules of an imported model that have this Python class, such as
/// "LlamaDecoderLayer".
Policy by_class(const std::string& name);

}  // namespace wrap
}  // namespace fsdp

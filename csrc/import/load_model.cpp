#include <fsdp/load_model.h>
#include <fsdp/options.h>

#include "import/exported_model.h"
#include "import/scripted_file.h"
#include "import/scripted_model.h"

namespace fsdp {

std::shared_ptr<ImportedModel> load_model(const std::filesystem::path& path,
                                          const LoadModelOptions& options) {
  namespace importing = detail::importing;
  std::shared_ptr<ImportedModel> model;
  importing::reading(path, [&](importing::ModelFile& file) {
    if (file.zip().has("archive_format")) {
      model = importing::load_exported(file, options);
    } else if (!file.zip().has("constants.pkl")) {
      throw detail::Malformed(
          "it has no graph. It may be a file of torch.save, which holds only weights or refers to "
          "Python classes. Use torch.export.save");
    } else if (options.activation_checkpoint.selects || !options.eval_file.empty() ||
               !options.ties.empty()) {
      detail::fail("'{}' is TorchScript, and LoadModelOptions apply only to torch.export",
                   path.string());
    } else {
      model = importing::adapt_scripted(importing::read_scripted(file));
    }
  });
  return model;
}

std::shared_ptr<ImportedModel> as_module(const torch::jit::Module& module) {
  try {
    return detail::importing::adapt_scripted(module);
  } catch (const detail::Malformed& error) {
    detail::fail("as_module can't adapt this module: {}", error.what());
  }
}

wrap::Policy wrap::by_class(const std::string& name) {
  Policy policy = custom([=](const Candidate& each) { return each.module->name() == name; });
  policy.description = fmt::format("by_class(\"{}\")", name);
  return policy;
}

}  // namespace fsdp

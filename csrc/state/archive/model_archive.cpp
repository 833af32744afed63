#include <fsdp/annotations.h>
#include <fsdp/archive.h>

#include <unordered_map>

#include "compat/module.h"
#include "module/records.h"
#include "state/archive/archive_file.h"
#include "state/dict_argument.h"
#include "state/gather.h"
#include "state/model_load.h"
#include "state/model_state.h"

namespace fsdp {
namespace {

constexpr int kMaxArchiveDepth = 256;

void list_archive(torch::serialize::InputArchive& archive, const std::string& path, int depth,
                  StateDict& state) {
  TORCH_CHECK(depth < kMaxArchiveDepth, "its modules contain themselves");
  for (const std::string& key : archive.keys()) {
    const std::string name = detail::join_path(path, key);
    at::Tensor tensor;
    torch::serialize::InputArchive child;
    if (archive.try_read(key, tensor) && tensor.defined()) {
      detail::require_within_storage(name, tensor);
      state.insert(name, tensor);
    } else if (archive.try_read(key, child)) {
      list_archive(child, name, depth + 1, state);
    }
  }
}

}  // namespace

// The module's own `save` writes it, so the archive has whatever form its `load` expects.
void export_archive(ModuleRef module, const std::filesystem::path& file) {
  const detail::ModelState model = detail::sharded_model_state(*module, "export_archive");
  detail::Session session(model.engine, "calling export_archive" + model.description);
  const std::vector<detail::Item> dense = detail::without_sparse(model.items);
  const detail::Tensors wholes =
      detail::gather_whole(session, dense, {.rank0_only = true, .cpu_offload = true});
  session.peers().together([&] {
    if (session.rank() != 0) {
      return;
    }
    std::unordered_map<const c10::TensorImpl*, at::Tensor> whole_of;
    for (std::size_t i = 0; i < wholes.size(); ++i) {
      const at::Tensor& local = model.items[i].tensor;
      const at::Tensor whole =
          dense[i].local.defined() ? wholes[i] : detail::plain_copy(local, at::kCPU);
      whole_of[local.unsafeGetTensorImpl()] = whole.set_requires_grad(local.requires_grad());
    }
    detail::Swaps<at::Tensor> swaps;
    module->apply([&](torch::nn::Module& child) {
      for (auto* const table :
           {&compat::parameter_table(child), &annotations::MarkTable::table(child)}) {
        for (auto& entry : *table) {
          if (const auto whole = whole_of.find(entry->unsafeGetTensorImpl());
              whole != whole_of.end()) {
            swaps.put(entry.value(), whole->second);
          }
        }
      }
    });
    detail::write_archive(file, [&](auto& archive) { module->save(archive); });
  });
}

LoadReport import_archive(ModuleRef module, const std::filesystem::path& file,
                          const ImportOptions& options) {
  const detail::ModelState model =
      detail::sharded_model_state(*module, "import_archive", detail::Intent::Load);
  StateDict state;
  {
    detail::Session session(model.engine, "calling import_archive" + model.description);
    session.peers().together([&] {
      if (session.rank() == 0) {
        detail::read_archive(file, "a module", [&](auto& all) { list_archive(all, "", 0, state); });
      }
    });
  }
  return detail::load_dict(
      model, state, {.strict = options.strict, .rank0_only = true},
      {.caller = "import_archive", .place = fmt::format("'{}'", file.string())});
}

}  // namespace fsdp

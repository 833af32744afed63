#include "state/checkpoint/pretrained.h"

#include <set>

#include "state/checkpoint/background.h"
#include "state/checkpoint/pretrained_keys.h"
#include "state/checkpoint/saved_folder.h"
#include "state/files/model_folder.h"
#include "state/gather.h"
#include "state/model_load.h"

namespace fsdp {
namespace {

// A tied tensor goes under the first of its names that the renaming keeps.
std::vector<detail::Item> items_to_export(const detail::ModelState& model, const Rename& rename) {
  std::vector<detail::Item> items;
  std::set<std::size_t> taken;
  for (const auto& [key, item] : model.keys) {
    if (std::string name = rename ? rename(key) : key; !name.empty() && taken.insert(item).second) {
      items.push_back(model.items[item]);
      items.back().name = std::move(name);
    }
  }
  return items;
}

}  // namespace

LoadReport detail::load_converted(const std::filesystem::path& path, ModuleRef module,
                                  const LoadPretrainedOptions& options,
                                  const std::function<Conversion(Source& stored)>& convert) {
  const ModelState model = any_model_state(*module, "load_pretrained", Intent::Load);
  std::string purpose = fmt::format("calling load_pretrained\nstrict = {}", options.strict);
  for (const auto& [key, item] : model.keys) {
    const std::string name = options.rename ? options.rename(key) : key;
    purpose += fmt::format("\n'{}' from '{}'", key, name);
    if (!name.empty()) {
      require_dense(model.items[item], "load_pretrained");
    }
  }
  wait_for_background();
  Session session(model.engine, purpose + model.description);
  report_failed_saves(session.peers());
  SavedFolder folder(session, path);
  std::unique_ptr<Source> stored;
  Conversion conversion;
  std::unique_ptr<ModelLoad> load;
  LoadReport report;
  session.peers().together([&] {
    stored = folder.model("");
    try {
      conversion = folder.is_foreign() ? convert(*stored) : Conversion();
      Source& source = conversion.source ? *conversion.source : *stored;
      load = std::make_unique<ModelLoad>(
          model, source, options.rename ? options.rename : renaming_by_prefix(model, source));
    } catch (const UsageError&) {
      refuse_if_quantized(path);
      throw;
    }
    const Source& source = conversion.source ? *conversion.source : *stored;
    report = load->report();
    forget_stored_tables(report, source);
    std::erase_if(report.missing,
                  [&](const auto& key) { return conversion.optional.contains(key); });
    require_loadable(report, source, path, options.strict);
  });
  session.finish_by_writing([&] { explain_partial_load([&] { load->apply(); }); });
  return report;
}

LoadReport load_pretrained(const std::filesystem::path& path, ModuleRef module,
                           const LoadPretrainedOptions& options) {
  return detail::load_converted(path, module, options,
                                [](detail::Source& /*stored*/) { return detail::Conversion(); });
}

void save_pretrained(const std::filesystem::path& folder, ModuleRef module,
                     const SavePretrainedOptions& options) {
  if (options.max_file_bytes < 1 || !c10::isFloatingType(options.dtype.value_or(at::kFloat))) {
    detail::fail("save_pretrained needs a positive max_file_bytes and a floating-point dtype");
  }
  const detail::ModelState model = detail::sharded_model_state(*module, "save_pretrained");
  const std::vector<detail::Item> items = items_to_export(model, options.rename);
  std::string purpose = fmt::format("calling save_pretrained\nthe folder '{}'", folder.string());
  std::vector<detail::SafetensorsWriter::Entry> entries;
  for (const detail::Item& item : items) {
    detail::require_dense(item, "save_pretrained");
    entries.push_back({item.name, item.built_type().with_floats_as(options.dtype)});
    purpose += fmt::format("\n'{}' as {}", item.name, entries.back().type.text());
  }
  detail::wait_for_background();
  detail::Session session(model.engine, purpose + model.description);
  detail::report_failed_saves(session.peers());
  std::unique_ptr<detail::ModelFolderWriter> writer;
  session.peers().together([&] {
    if (session.rank() == 0) {
      writer = std::make_unique<detail::ModelFolderWriter>(folder, entries, options.max_file_bytes);
    }
  });
  detail::gather_items(session, items, /*rank0_only=*/true,
                       [&](std::size_t item, std::int64_t /*first_row*/, const at::Tensor& rows) {
                         const detail::Item& each = items[item];
                         writer->append(
                             item, each.is_encoded() ? each.unit->decoded(each.index, rows) : rows);
                       });
  session.peers().together([&] {
    if (writer) {
      writer->commit();
    }
  });
}

}  // namespace fsdp

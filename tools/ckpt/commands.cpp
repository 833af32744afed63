#include "commands.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <set>

#include "state/files/manifest.h"
#include "state/files/tensor_store.h"

namespace fsdp::ckpt {
namespace {

using namespace detail;

constexpr std::size_t kFaultsShown = 20;

// A name from a file must not act on the terminal.
void say(std::string line, std::ostream& stream = std::cout) {
  std::ranges::replace_if(line, [](unsigned char c) { return std::iscntrl(c) != 0; }, '?');
  stream << line << '\n';
}

std::string size_text(std::int64_t bytes) {
  constexpr double kMebibyte = 1024 * 1024;
  const double mebibytes = static_cast<double>(bytes) / kMebibyte;
  return mebibytes < 1 ? fmt::format("{} bytes", bytes) : fmt::format("{:.1f} MiB", mebibytes);
}

std::string summary_of(const Manifest& manifest, const std::vector<std::string>& keys,
                       const std::string& prefix) {
  constexpr std::int64_t kCeiling = 1ULL << 62U;  // The sizes are only claims so far.
  std::int64_t bytes = 0;
  for (const std::string& key : keys) {
    bytes = std::min(bytes + manifest.catalog.tensors.at(prefix + key).type.bytes(), kCeiling);
  }
  return fmt::format("{} tensors, {}", keys.size(), size_text(bytes));
}

void show_details(const Manifest& manifest) {
  for (const auto& [name, keys] : manifest.optimizers) {
    const Json& outline = manifest.details.at("optimizers").at(name);
    say(fmt::format("optimizer '{}': {}, {}", name, outline.at("type").get<std::string>(),
                    summary_of(manifest, keys, optimizer_tensor_name(name, ""))));
    for (const Json& group : list_in(outline.at("param_groups"))) {
      say(fmt::format("  a group of {} parameters: {}", group.at("params").size(),
                      group.at("options").dump()));
    }
  }
  const Json& values = manifest.details.at("values");
  for (const auto& [name, value] : object_in(values.at("plain"))) {
    say(fmt::format("value '{}': {}", name, value.dump()));
  }
  for (const Json& name : list_in(values.at("tensors"))) {
    say(fmt::format("value '{}': a tensor", name.get<std::string>()));
  }
}

// From the names in the merged file to those in the folder.
std::map<std::string, std::string> names_to_merge(const Manifest& manifest,
                                                  const MergeOptions& options) {
  std::map<std::string, std::string> names;
  if (options.all) {
    for (const auto& [name, tensor] : manifest.catalog.tensors) {
      names[name] = name;
    }
    return names;
  }
  const auto model = !options.model && manifest.models.size() == 1
                         ? manifest.models.begin()
                         : manifest.models.find(options.model.value_or(""));
  if (model == manifest.models.end()) {
    std::vector<std::string> known;
    for (const auto& [name, keys] : manifest.models) {
      known.push_back(name);
    }
    fail("choose one of the models '{}' with --model, or pass --all", fmt::join(known, "', '"));
  }
  for (const std::string& key : model->second) {
    names[key] = model_tensor_name(model->first, key);
  }
  return names;
}

void write_merged(const fs::path& path, const Catalog& catalog,
                  const std::map<std::string, std::string>& names, const std::string& dtype) {
  std::vector<SafetensorsWriter::Entry> entries;
  entries.reserve(names.size());
  for (const auto& [key, name] : names) {
    entries.push_back({key, catalog.tensors.at(name).type.with_floats_as(dtype_named(dtype))});
  }
  TensorStore store(catalog);
  SafetensorsWriter writer(path, entries, SafetensorsWriter::Kind::Plain);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const std::string& name = names.at(entries[i].name);
    const TensorType& type = catalog.tensors.at(name).type;
    store.check(name, type.rows());
    for (const RowRange chunk : chunks_of(type.rows(), type.row_bytes())) {
      const at::Tensor rows = at::empty(type.sizes_of_rows(chunk.count), type.dtype);
      store.read(name, chunk.first, rows);
      writer.append(i, rows);
    }
  }
  writer.finish();
}

}  // namespace

void inspect(const fs::path& path, bool list_tensors) {
  const Manifest manifest = read_any(path);
  const bool ours = !manifest.checksum.empty();
  say(fmt::format("{}: {}, in {} file(s)", path.string(),
                  ours ? "a libfsdp checkpoint" : "safetensors with no manifest",
                  manifest.catalog.files.size()));
  if (manifest.step) {
    say(fmt::format("step {}", *manifest.step));
  }
  for (const auto& [name, keys] : manifest.models) {
    say(fmt::format("model '{}': {}", name,
                    summary_of(manifest, keys, model_tensor_name(name, ""))));
  }
  if (ours) {
    interpreting(manifest.path(), [&] { show_details(manifest); });
  }
  for (const auto& [name, tensor] : manifest.catalog.tensors) {
    if (list_tensors) {
      say(fmt::format("tensor '{}': {} in {} piece(s)", name, tensor.type.text(),
                      tensor.parts_with(tensor.type.rows()).size()));
    }
  }
}

void verify(const fs::path& path) {
  const Manifest manifest = read_any(path);
  const Catalog& catalog = manifest.catalog;
  TensorStore store(catalog);
  std::size_t faults = 0;
  for (const auto& [name, tensor] : catalog.tensors) {
    try {
      store.check(name, tensor.type.rows());
    } catch (const CheckpointError& error) {
      if (++faults <= kFaultsShown) {
        say("fsdp-ckpt: " + reason_of(error), std::cerr);
      }
    }
  }
  if (faults > 0) {
    fail<CheckpointError>("{} of {} tensors are damaged", faults, catalog.tensors.size());
  }
  const bool ours = !manifest.checksum.empty();
  say(fmt::format("{}: {} tensors in {} file(s) {}", path.string(), catalog.tensors.size(),
                  catalog.files.size(),
                  ours ? "match their checksums"
                       : "are well formed. They have no checksums, and nothing says whether a last "
                         "piece is missing."));
  for (const std::string& name : ours ? names_in(catalog.folder) : std::vector<std::string>()) {
    if (name.ends_with(kSafetensors) &&
        std::ranges::count(catalog.files, name, &Catalog::Listing::name) == 0) {
      say(fmt::format("warning: '{}' is no part of it, but PyTorch's reader would take it in",
                      name));
    }
  }
}

void merge(const fs::path& path, const MergeOptions& options) {
  const Manifest manifest = read_any(path);
  const auto names = names_to_merge(manifest, options);
  const fs::path output = fs::absolute(options.output);
  if (!output.has_filename() || fs::is_directory(output)) {
    fail("'{}' is a folder; name a file, such as model.safetensors", options.output.string());
  }
  if (is_checkpoint(output.parent_path())) {
    fail(
        "'{}' would lie in a checkpoint, and PyTorch's reader would take it for a piece. Put it "
        "elsewhere.",
        options.output.string());
  }
  if (is_present(output) && !options.force) {
    fail("'{}' exists. To replace it, pass --force.", options.output.string());
  }
  const fs::path partial =
      output.parent_path() / fmt::format(".{}.{}", output.filename().string(), ::getpid());
  try {
    write_merged(partial, manifest.catalog, names, options.dtype);
    fs::rename(partial, output);
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw;
  }
  File::open_folder(output.parent_path()).sync();
  say(fmt::format("{}: {} tensors, {}", options.output.string(), names.size(),
                  size_text(File::open(output).size())));
}

}  // namespace fsdp::ckpt

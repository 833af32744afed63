#include "state/files/history.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <tuple>

#include "state/files/manifest.h"
#include "state/files/staging.h"

namespace fsdp::detail {
namespace {

struct Checkpoint {
  fs::path folder;
  std::optional<std::int64_t> step;
  std::int64_t saved_at = 0;
  std::vector<Catalog::Listing> files;
};

// From the earliest to the latest.
std::vector<Checkpoint> checkpoints_in(const fs::path& parent) {
  std::set<std::string> names;
  for (const std::string& entry : names_in(parent)) {
    names.insert(committed_name(entry));
  }
  std::vector<Checkpoint> found;
  for (const std::string& name : names) {
    if (name.empty() || name == "lost+found") {
      continue;
    }
    const fs::path folder = committed_folder(parent / name);
    try {
      if (is_checkpoint(folder)) {
        Manifest manifest = read_manifest(folder);
        found.push_back(
            {parent / name, manifest.step, manifest.saved_at, std::move(manifest.catalog.files)});
      }
    } catch (const CheckpointError& error) {
      if (is_present(folder)) {  // Else another rank has just removed it.
        fail<CheckpointError>(
            "can't tell which checkpoint is the latest until '{}' is moved away: {}",
            folder.string(), reason_of(error));
      }
    }
  }
  const bool by_step =
      std::ranges::all_of(found, [](const Checkpoint& one) { return one.step.has_value(); });
  std::ranges::stable_sort(found, {}, [&](const Checkpoint& one) {
    return std::pair(by_step ? one.step : std::nullopt, one.saved_at);
  });
  return found;
}

}  // namespace

std::optional<fs::path> latest_in(const fs::path& parent) {
  const std::vector<Checkpoint> found = checkpoints_in(parent);
  return found.empty() ? std::nullopt : std::optional(found.back().folder);
}

void prune_checkpoints(const fs::path& parent, int count, const fs::path& spare) {
  std::error_code gone;
  std::set<fs::path> spared{fs::canonical(spare, gone)};
  std::vector<fs::path> folders;
  for (const Checkpoint& found : checkpoints_in(parent)) {
    if (fs::is_symlink(found.folder, gone)) {
      spared.insert(fs::canonical(found.folder, gone));
    } else if (std::isdigit(static_cast<unsigned char>(found.folder.native().back())) != 0 &&
               !first_incomplete(committed_folder(found.folder), found.files)) {
      folders.push_back(found.folder);
    }
  }
  spared.erase(fs::path());
  for (std::int64_t i = 0; i < std::ssize(folders) - count; ++i) {
    if (!spared.contains(fs::canonical(folders[i], gone))) {
      remove_folder(folders[i]);
    }
  }
}

}  // namespace fsdp::detail

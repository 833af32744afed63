#include "state/files/history.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <set>
#include <tuple>

#include "state/files/manifest.h"
#include "state/files/staging.h"

namespace fsdp::detail {

std::vector<fs::path> checkpoints_in(const fs::path& parent) {
  std::set<std::tuple<std::optional<std::int64_t>, std::int64_t, fs::path>> found;
  for (const std::string& entry : names_in(parent)) {
    const std::string name = committed_name(entry);
    if (name.empty()) {
      continue;
    }
    const fs::path folder = committed_folder(parent / name);
    // A folder that we may not read, such as lost+found, is none of ours.
    if (::access(folder.c_str(), R_OK | X_OK) != 0) {
      continue;
    }
    try {
      if (is_checkpoint(folder)) {
        const Manifest manifest = read_manifest(folder);
        found.emplace(manifest.step, manifest.saved_at, parent / name);
      }
    } catch (const CheckpointError& error) {
      if (is_present(folder)) {  // Else another rank has just removed it.
        fail<CheckpointError>(
            "can't tell which checkpoint is the latest until '{}' is moved away: {}",
            folder.string(), reason_of(error));
      }
    }
  }
  std::vector<fs::path> folders(found.size());
  std::ranges::transform(found, folders.begin(), [](const auto& one) { return std::get<2>(one); });
  return folders;
}

void prune_checkpoints(const fs::path& parent, int count, const fs::path& spare) {
  std::vector<fs::path> folders = checkpoints_in(parent);
  std::erase_if(folders, [](const fs::path& folder) {
    std::error_code gone;
    return std::isdigit(static_cast<unsigned char>(folder.native().back())) == 0 ||
           fs::is_symlink(folder, gone);
  });
  for (std::int64_t i = 0; i < std::ssize(folders) - count; ++i) {
    if (folders[i] != spare) {
      remove_folder(folders[i]);
    }
  }
}

}  // namespace fsdp::detail

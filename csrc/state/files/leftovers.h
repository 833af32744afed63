#pragma once

// Which files of a folder a save has written, and how they are removed. A *list* is a checkpoint's
// manifest or a model folder's index. Every file that a save puts in the folder is at all times
// named by a list: the current one, the next one in a staging folder, or a retired one under a
// hidden name. So whatever a kill leaves behind can be told from the user's files.

#include <optional>
#include <string>
#include <vector>

#include "state/files/catalog.h"

namespace fsdp::detail {

struct FolderKind {
  /// Goes into the hidden names, so that a save clears only leftovers whose files it knows.
  std::string_view word;
  std::string_view list_name;
  bool (*is_data_file)(const std::string& name);
  /// Throws a CheckpointError for a file that is no list of this kind.
  std::vector<Catalog::Listing> (*read_list)(const fs::path& path);
};

// Beside its data files and its list, a staging folder may hold a file that is being written, and
// one that says that the save has made the folder around it.
inline constexpr std::string_view kDraftFile = "draft";
inline constexpr std::string_view kMadeFolderFile = "made-folder";

// Each gives a new hidden name.
std::string staging_name(const FolderKind& kind);
std::string retired_list_name(const FolderKind& kind);

/// A running save holds this on its staging folder.
class StagingLock {
 public:
  explicit StagingLock(const fs::path& path)
      : folder_(File::open_folder(path)), state_(folder_.try_lock()) {}
  ~StagingLock() { folder_.unlock(); }
  StagingLock(const StagingLock&) = delete;
  StagingLock& operator=(const StagingLock&) = delete;

  [[nodiscard]] File::Lock state() const { return state_; }

 private:
  File folder_;
  File::Lock state_;
};

/// The data files that the current list names, less any that is gone or has been replaced.
std::vector<std::string> current_files(const fs::path& folder, const FolderKind& kind);

bool has_leftovers(const fs::path& folder, const FolderKind& kind);

struct Clearing {
  /// A lock may not show on other hosts, so a save from one of them could still be running.
  bool from_other_hosts = true;
  std::string own_staging = {};  ///< Is left alone.
};

/// Removes what ended saves and removals have left, and the current list doesn't name. If another
/// save is running in the folder, it does nothing and returns false.
bool clear_leftovers(const fs::path& folder, const FolderKind& kind, const Clearing& clearing = {});

/// Removes the current list at once, then its files, and then the folder if it is empty. Several
/// processes may do so together.
void remove_current_files(const fs::path& folder, const FolderKind& kind);

}  // namespace fsdp::detail

#pragma once

// Replaces the files that a folder's list names, and touches nothing else in it. The new files are
// written to a hidden staging folder inside it, and one rename of the list commits them. So a
// reader that follows the list always finds the old files or the new ones.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "state/files/leftovers.h"

namespace fsdp::detail {

class Staging {
 public:
  /// Creates and syncs a list at the path, with the prefix before each file's name.
  using WriteList = std::function<void(const fs::path& path, const std::string& prefix)>;

  /// Makes the folder if need be, clears away what killed saves have left in it, and makes the
  /// staging folder. Throws if any of `needed` is there, and is not one of the list's files.
  Staging(const fs::path& target, const FolderKind& kind, const std::vector<std::string>& needed);
  /// Removes all that it has made and not committed.
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  [[nodiscard]] const fs::path& path() const { return path_; }

  /// The files are in the staging folder, and synced.
  void commit(const std::vector<std::string>& files, const WriteList& write_list);

  /// For one file that needs no list. It replaces any of that name, and the old list's files.
  void commit_alone(const std::string& file);

 private:
  void require_room(const std::vector<std::string>& needed) const;
  void link_or_copy(const fs::path& from, const fs::path& to) const;
  void publish(const fs::path& from, std::string_view name) const;
  void discard() noexcept;

  fs::path target_;
  FolderKind kind_;
  fs::path path_;
  std::optional<StagingLock> lock_;
};

}  // namespace fsdp::detail

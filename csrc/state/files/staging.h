#pragma once

// Replaces a folder atomically. The new one is written under a hidden name beside it, and the two
// are exchanged. Where the file system can't do that, the old one is first renamed aside, and
// readers look there for a folder that is absent.

#include <optional>
#include <string>

#include "state/files/file.h"

namespace fsdp::detail {

class Staging {
 public:
  struct Kind {
    /// Goes into the hidden name, so that a save clears only leftovers whose files it knows.
    std::string_view word;
    /// Picks the files that the new folder replaces. The old folder's others move into it.
    bool (*is_ours)(const std::string& name);
  };

  /// Makes the hidden folder, and clears away what killed saves have left.
  Staging(const fs::path& target, const Kind& kind);
  /// Unless committed, removes the hidden folder.
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  [[nodiscard]] const fs::path& target() const { return target_; }
  [[nodiscard]] const fs::path& path() const { return path_; }

  /// The files in the hidden folder must have been synced.
  void commit();

 private:
  [[nodiscard]] std::string tag() const { return fmt::format(".fsdp-{}-", kind_.word); }
  void clear_leftovers() const;
  void exchange();

  fs::path target_;
  Kind kind_;
  fs::path path_;
  std::optional<File> lock_;  // Tells other saves that the hidden folder is no leftover.
};

/// The folder itself, unless a save was killed while it stood aside.
fs::path committed_folder(const fs::path& folder);

/// The folder that an entry of its parent stands for: itself, or for one that stands aside, the
/// name that it had. Empty for any other hidden entry.
std::string committed_name(const std::string& entry);

/// Makes the folder vanish at once, and then frees it. Several processes may do so together.
void remove_folder(const fs::path& folder);

/// As far as it can. pip's LibTorch exports a `std::filesystem::remove_all` of its own, which
/// crashes.
void remove_tree(const fs::path& folder);

}  // namespace fsdp::detail

#pragma once

// Where a host keeps the in-memory checkpoints of one job. It lies on a file system in memory, so
// it outlives the ranks. Each rank has two *slots* there, which its saves overwrite in turn. A slot
// holds that rank's file, those that it keeps for others, the manifest, and last of all a *label*.

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "state/files/file.h"

namespace fsdp::detail {

/// Tells the saves of a job apart, and puts them in order.
struct SaveNumber {
  std::int64_t attempt = 0;  ///< Grows with each start of the job.
  std::int64_t count = 0;    ///< Of the saves in that attempt.

  auto operator<=>(const SaveNumber&) const = default;
};

struct Label {
  SaveNumber number{};
  std::int64_t ranks = 0;
  std::int64_t disk = 0;  ///< What `disk_mark` gave at the time.
};

/// A digest of what the checkpoints' folder would resume from. A save in memory counts only while
/// that stays the same, so it never overrides a later save to disk, nor a folder that was emptied.
/// With `claim`, it writes the file that tells this folder from a new one of its name.
std::int64_t disk_mark(const fs::path& parent, bool claim);

/// Removes that file.
void release_disk_mark(const fs::path& parent);

class MemoryFolder {
 public:
  /// `job` is the full path of its checkpoints on disk. Throws if another user has taken the name.
  explicit MemoryFolder(const std::string& job);

  struct Slot {
    fs::path folder;
    Label label;
    std::vector<int> files;  ///< By the rank that wrote them.
  };
  /// Of all ranks that have run on this host.
  [[nodiscard]] std::vector<Slot> complete_slots() const;
  [[nodiscard]] std::int64_t latest_attempt() const;

  /// Makes the slot if need be, and takes its label off.
  [[nodiscard]] fs::path open_slot(SaveNumber number, int rank) const;
  static void close_slot(const fs::path& slot, const std::string& manifest, const Label& label);

  /// An empty folder in which the rank can put together what it loads.
  [[nodiscard]] fs::path make_workspace() const;

  // Neither throws.
  void remove_attempts_before(std::int64_t attempt, std::optional<SaveNumber> but = {}) const;
  void remove_slots_of(std::int64_t attempt, int rank) const;

  /// Removes the folder, and then this one if nothing else is in it. It doesn't throw.
  void remove(const fs::path& folder) const;

 private:
  [[nodiscard]] fs::path slot_at(SaveNumber number, int rank) const;
  void make(const fs::path& folder) const;
  void require_ours() const;

  fs::path path_;
};

}  // namespace fsdp::detail

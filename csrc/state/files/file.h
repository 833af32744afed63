#pragma once

// Files and folders. Every failure is a CheckpointError that names the path.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "support/fail.h"

namespace fsdp::detail {

namespace fs = std::filesystem;

class File {
 public:
  /// Tells whether a path still leads to the same contents: the inode, the size and the time.
  using Identity = std::tuple<std::uint64_t, std::int64_t, std::int64_t, std::int64_t>;
  enum class Lock : std::uint8_t { Taken, Busy, Unsupported };

  /// For reading. Anything but a regular file is refused, since a pipe would block.
  static File open(const fs::path& path);
  /// For writing. It must not exist.
  static File create(const fs::path& path);
  /// For writing. If it exists, its contents stay, and so do the pages or blocks that hold them.
  static File reuse(const fs::path& path);
  static File open_folder(const fs::path& path);

  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] Identity identity() const;
  [[nodiscard]] std::int64_t size() const { return std::get<1>(identity()); }

  void read(std::int64_t offset, void* data, std::int64_t bytes) const;
  [[nodiscard]] std::string read_text(std::int64_t offset, std::int64_t bytes) const;
  void write(std::int64_t offset, std::string_view bytes) const;

  void shorten_to(std::int64_t bytes) const;
  /// Gives it that size, with room for all of it.
  void allocate(std::int64_t bytes) const;

  // Two hints: to allocate the blocks all at once, and to begin writing to disk before `sync`.
  void reserve(std::int64_t bytes) const;
  void start_sync() const;

  void sync() const;

  /// The lock ends with this object, or with the process.
  [[nodiscard]] Lock try_lock() const;
  /// Also for the copies that forked children hold, which would outlast this object.
  void unlock() const;

 private:
  File(fs::path path, int flags, const char* action);

  fs::path path_;
  int descriptor_;
};

/// Throws "can't <action> '<path>': <the system's words for the code>".
[[noreturn]] void fail_to(std::string_view action, const fs::path& path, int code);

/// Whether anything has that name. Throws if that can't be told.
bool is_present(const fs::path& path);

/// Absolute, and without links, dots or a closing slash. It need not exist.
fs::path resolved(const fs::path& folder);

// Another process may have removed these already.
void remove_file(const fs::path& path);
void sync_if_present(const fs::path& folder);

/// Whether it is there, and this process has permission to read it.
bool may_read(const fs::path& path);

/// Sorted. A folder that doesn't exist has none.
std::vector<std::string> names_in(const fs::path& folder);

std::string read_whole(const fs::path& path, std::int64_t max_bytes);

/// Creates the file, and syncs it.
void write_whole(const fs::path& path, std::string_view text);

}  // namespace fsdp::detail

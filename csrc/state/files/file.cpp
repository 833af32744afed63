#include "state/files/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

namespace fsdp::detail {
namespace {

constexpr mode_t kReadWriteForAll = 0666;  // Less the umask.

struct stat status_of(int descriptor, const fs::path& path) {
  struct stat status{};
  if (::fstat(descriptor, &status) != 0) {
    fail_to("read", path, errno);
  }
  return status;
}

}  // namespace

void fail_to(std::string_view action, const fs::path& path, int code) {
  fail<CheckpointError>("can't {} '{}': {}", action, path.string(),
                        std::generic_category().message(code));
}

File::File(fs::path path, int flags, const char* action)
    : path_(std::move(path)),
      descriptor_(
          ::open(path_.c_str(), flags | O_CLOEXEC, kReadWriteForAll)) {  // NOLINT(*-bitwise)
  if (descriptor_ < 0) {
    fail_to(action, path_, errno);
  }
}

File File::open(const fs::path& path) {
  File file(path, O_RDONLY | O_NONBLOCK, "open");
  if (!S_ISREG(status_of(file.descriptor_, path).st_mode)) {
    fail<CheckpointError>("'{}' is not a regular file", path.string());
  }
  return file;
}

File File::create(const fs::path& path) {
  return {path, O_WRONLY | O_CREAT | O_EXCL, "create"};
}

File File::reuse(const fs::path& path) {
  return {path, O_WRONLY | O_CREAT, "create"};
}

File File::open_folder(const fs::path& path) {
  return {path, O_RDONLY | O_DIRECTORY, "open the folder"};
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
  path_.swap(other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) {
    ::close(descriptor_);  // A writer has heard of any error from `sync`.
  }
}

File::Identity File::identity() const {
  const struct stat status = status_of(descriptor_, path_);
  return {status.st_ino, status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

void File::read(std::int64_t offset, void* data, std::int64_t bytes) const {
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count =
        ::pread(descriptor_, static_cast<char*>(data) + done, bytes - done, offset + done);
    if (count == 0) {
      fail<CheckpointError>("'{}' is truncated: it has {} bytes; expected at least {}",
                            path_.string(), size(), offset + bytes);
    }
    if (count < 0 && errno != EINTR) {
      fail_to("read", path_, errno);
    }
    done += std::max<ssize_t>(count, 0);
  }
}

std::string File::read_text(std::int64_t offset, std::int64_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, text.data(), bytes);
  return text;
}

void File::write(std::int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count > 0) {
      offset += count;
      bytes.remove_prefix(count);
    } else if (count == 0 || errno != EINTR) {
      fail_to("write", path_, count == 0 ? ENOSPC : errno);
    }
  }
}

void File::shorten_to(std::int64_t bytes) const {
  if (size() > bytes && ::ftruncate(descriptor_, bytes) != 0) {
    fail_to("write", path_, errno);
  }
}

void File::allocate(std::int64_t bytes) const {
  shorten_to(bytes);
  if (const int error = size() == bytes ? 0 : ::posix_fallocate(descriptor_, 0, bytes)) {
    fail_to("write", path_, error);
  }
}

void File::reserve(std::int64_t bytes) const {
  ::fallocate(descriptor_, FALLOC_FL_KEEP_SIZE, 0, bytes);
}

void File::start_sync() const {
  ::sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
}

void File::sync() const {
  // Some file systems can't sync a folder, and say so with EINVAL.
  if (::fsync(descriptor_) != 0 && errno != EINVAL) {
    fail_to("write", path_, errno);
  }
}

File::Lock File::try_lock() const {
  if (::flock(descriptor_, LOCK_EX | LOCK_NB) == 0) {
    return Lock::Taken;
  }
  return errno == EWOULDBLOCK ? Lock::Busy : Lock::Unsupported;
}

void File::unlock() const {
  ::flock(descriptor_, LOCK_UN);
}

bool is_present(const fs::path& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) == 0) {
    return true;
  }
  if (errno != ENOENT && errno != ENOTDIR) {
    fail_to("look for", path, errno);
  }
  return false;
}

fs::path resolved(const fs::path& folder) {
  if (folder.empty()) {
    fail<CheckpointError>("the folder's path is empty");
  }
  std::error_code error;
  fs::path path = fs::absolute(folder, error);
  if (!error) {
    path = fs::weakly_canonical(path, error);
  }
  if (error) {
    fail_to("find the folder", folder, error.value());
  }
  return path.has_filename() ? path : path.parent_path();
}

void remove_file(const fs::path& path) {
  if (::unlink(path.c_str()) != 0 && errno != ENOENT) {
    fail_to("remove", path, errno);
  }
}

void sync_if_present(const fs::path& folder) {
  try {
    File::open_folder(folder).sync();
  } catch (const CheckpointError&) {
    if (is_present(folder)) {
      throw;
    }
  }
}

bool may_read(const fs::path& path) {
  return ::faccessat(AT_FDCWD, path.c_str(), R_OK, AT_EACCESS) == 0;
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::end(entry);
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    fail_to("list the folder", folder, error.value());
  }
  std::ranges::sort(names);
  return names;
}

std::string read_whole(const fs::path& path, std::int64_t max_bytes) {
  const File file = File::open(path);
  const std::int64_t size = file.size();
  if (size > max_bytes) {
    fail<CheckpointError>("'{}' has {} bytes; the limit is {}", path.string(), size, max_bytes);
  }
  return file.read_text(0, size);
}

void write_whole(const fs::path& path, std::string_view text) {
  const File file = File::create(path);
  file.write(0, text);
  file.sync();
}

}  // namespace fsdp::detail

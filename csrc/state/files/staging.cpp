#include "state/files/staging.h"

#include <fcntl.h>
#include <ftw.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <random>

#include "state/files/checksum.h"

namespace fsdp::detail {
namespace {

// Hidden names are ".<name><tag>", and a tag that ends in a hyphen is followed by the host and a
// random number.
constexpr std::string_view kAsideTag = ".fsdp-previous";
constexpr std::string_view kRemovingTag = ".fsdp-removing-";

constexpr mode_t kOpenToAll = 0777;  // Less the umask.

// A lock on a folder may hold only among the processes of one host.
std::string host_mark() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  ::gethostname(name.data(), name.size() - 1);
  return checksum_of(name.data()).substr(0, 8) + "-";
}

fs::path hidden(const fs::path& folder, std::string_view tag) {
  std::string name = fmt::format(".{}{}", folder.filename().string(), tag);
  if (tag.ends_with('-')) {
    name += fmt::format("{}{:08x}", host_mark(), std::random_device()());
  }
  return folder.parent_path() / name;
}

// Empty unless the entry is hidden with that tag.
std::string name_behind(const std::string& entry, std::string_view tag) {
  const std::size_t at = entry.rfind(tag);
  return entry.starts_with('.') && at != std::string::npos && at > 0 ? entry.substr(1, at - 1) : "";
}

// Without links, dots or a closing slash.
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

void rename_entry(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) {
    const int code = errno;
    fail_to(fmt::format("rename '{}' to", from.string()), to, code);
  }
}

void make_durable_folders(const fs::path& folder) {
  fs::path path;
  for (const fs::path& part : folder) {
    path /= part;
    if (is_present(path)) {
      continue;
    }
    if (::mkdir(path.c_str(), kOpenToAll) != 0 && errno != EEXIST) {
      fail_to("create the folder", path, errno);
    }
    File::open_folder(path.parent_path()).sync();
  }
}

bool is_real_folder(const fs::path& path) {
  std::error_code absent;
  return fs::is_directory(fs::symlink_status(path, absent));
}

bool is_same_entry(const fs::path& one, const fs::path& other) {
  struct stat first{};
  struct stat second{};
  return ::lstat(one.c_str(), &first) == 0 && ::lstat(other.c_str(), &second) == 0 &&
         first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

// NOLINTBEGIN(misc-no-recursion): as deep as the user's folders.

// As far as it can. `hand_over` moves the rest.
void link_tree(const fs::path& from, const fs::path& to) {
  std::error_code error;
  if (!is_real_folder(from)) {
    fs::create_hard_link(from, to, error);
  } else if (::access(from.c_str(), R_OK | X_OK) == 0 && fs::create_directory(to, error)) {
    for (const std::string& name : names_in(from)) {
      link_tree(from / name, to / name);
    }
    fs::permissions(to, fs::status(from, error).permissions(), error);
    File::open_folder(to).sync();
  }
}

// Sees to it that the entry is at `to`, and not at `from`. Returns whether the first came true.
bool hand_over(const fs::path& from, const fs::path& to) {
  std::error_code error;
  if (!is_present(to)) {
    fs::rename(from, to, error);
    return !error;
  }
  bool there = is_same_entry(from, to);
  if (is_real_folder(from) && is_real_folder(to)) {
    there = true;
    fs::permissions(from, fs::perms::owner_all, fs::perm_options::add, error);
    for (const std::string& name : names_in(from)) {
      there &= hand_over(from / name, to / name);
    }
  }
  if (there) {
    fs::remove(from, error);
  }
  return there;
}

// NOLINTEND(misc-no-recursion)

// Removes a folder that is done with. Returns whether the user's files in it are all in the target.
// Those that aren't stay, for the next save to try again.
bool dissolve(const fs::path& folder, const fs::path& target, const Staging::Kind& kind) {
  std::error_code ignored;
  bool all_there = true;
  for (const std::string& name : names_in(folder)) {
    if (kind.is_ours(name)) {
      fs::remove(folder / name, ignored);
    } else {
      all_there &= hand_over(folder / name, target / name);
    }
  }
  fs::remove(folder, ignored);
  return all_there;
}

}  // namespace

Staging::Staging(const fs::path& target, const Kind& kind)
    : target_(resolved(target)), kind_(kind), path_(hidden(target_, tag())) {
  std::error_code ignored;
  if (is_present(target_) && !fs::is_directory(target_, ignored)) {
    fail_to("save to", target, ENOTDIR);
  }
  const fs::path here = fs::current_path(ignored).lexically_relative(target_);
  if (!here.empty() && *here.begin() != "..") {
    fail<CheckpointError>(
        "can't save to '{}': a save replaces its folder, and that one holds the working "
        "directory. Name a folder inside it.",
        target.string());
  }
  // Replacing it would get around its permissions.
  if (is_present(target_) && ::faccessat(AT_FDCWD, target_.c_str(), W_OK, AT_EACCESS) != 0) {
    fail_to("save to", target, errno);
  }
  make_durable_folders(target_.parent_path());
  clear_leftovers();
  if (::mkdir(path_.c_str(), kOpenToAll) != 0) {
    fail_to("save to", target, errno);
  }
  lock_ = File::open_folder(path_);
  static_cast<void>(lock_->try_lock());
  if (const fs::file_status old = fs::status(target_, ignored); fs::is_directory(old)) {
    fs::permissions(path_, old.permissions(), ignored);
  }
}

Staging::~Staging() {
  try {
    dissolve(path_, target_, kind_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next save tries again.
  }
}

void Staging::clear_leftovers() const {
  const fs::path parent = target_.parent_path();
  const fs::path aside = hidden(target_, kAsideTag);
  if (is_present(aside)) {
    rename_entry(aside, is_present(target_) ? hidden(target_, tag()) : target_);
  }
  for (const std::string& entry : names_in(parent)) {
    try {
      if (!name_behind(entry, kRemovingTag).empty()) {
        remove_tree(parent / entry);
      } else if (const std::string name = name_behind(entry, tag()); !name.empty()) {
        const File folder = File::open_folder(parent / entry);
        const File::Lock lock = folder.try_lock();
        const bool surely_dead =
            lock == File::Lock::Taken && entry.find(tag() + host_mark()) != std::string::npos;
        if (surely_dead || (lock != File::Lock::Busy && name == target_.filename())) {
          dissolve(parent / entry, parent / name, kind_);
        }
      }
    } catch (const CheckpointError&) {  // NOLINT(bugprone-empty-catch): gone, or someone else's.
    }
  }
}

void Staging::commit() {
  // With links, the user's files are in the folder at every moment. What can't be linked is moved
  // afterwards.
  for (const std::string& name : names_in(target_)) {
    if (!kind_.is_ours(name)) {
      link_tree(target_ / name, path_ / name);
    }
  }
  File::open_folder(path_).sync();
  is_present(target_) ? exchange() : rename_entry(path_, target_);
  // The old files go only when a power cut can no longer bring back the old name.
  const fs::path old = std::exchange(path_, {});
  File::open_folder(target_.parent_path()).sync();
  if (!dissolve(old, target_, kind_)) {
    fail<CheckpointError>(
        "'{}' is saved, but some of its other files could not follow, and are in '{}'",
        target_.string(), old.string());
  }
}

// Afterwards `path_` is the old folder.
void Staging::exchange() {
  if (::renameat2(AT_FDCWD, path_.c_str(), AT_FDCWD, target_.c_str(), RENAME_EXCHANGE) == 0) {
    return;
  }
  if (errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP) {
    fail_to("replace the folder", target_, errno);
  }
  const fs::path aside = hidden(target_, kAsideTag);
  rename_entry(target_, aside);
  try {
    rename_entry(path_, target_);
  } catch (const CheckpointError&) {
    rename_entry(aside, target_);
    throw;
  }
  path_ = aside;
}

fs::path committed_folder(const fs::path& folder) {
  if (is_present(folder)) {
    return folder;
  }
  const fs::path aside = hidden(resolved(folder), kAsideTag);
  return is_present(aside) ? aside : folder;
}

std::string committed_name(const std::string& entry) {
  return entry.starts_with('.') ? name_behind(entry, kAsideTag) : entry;
}

void remove_tree(const fs::path& folder) {
  constexpr int kMaxOpenFolders = 16;
  const auto remove_entry = [](const char* path, const struct stat*, int, FTW*) {
    static_cast<void>(::remove(path));
    return 0;
  };
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it is safe without FTW_CHDIR.
  ::nftw(folder.c_str(), remove_entry, kMaxOpenFolders, FTW_DEPTH + FTW_PHYS);
}

void remove_folder(const fs::path& folder) {
  // The one that stands aside goes first, or it would stand in for the other.
  for (const fs::path& path : {hidden(folder, kAsideTag), folder}) {
    const fs::path doomed = hidden(folder, kRemovingTag);
    if (::rename(path.c_str(), doomed.c_str()) != 0 && errno != ENOENT) {
      fail_to("remove", path, errno);
    }
    remove_tree(doomed);  // What it leaves, the next save tries again.
  }
}

}  // namespace fsdp::detail

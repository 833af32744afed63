#include "state/files/staging.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <set>

namespace fsdp::detail {
namespace {

constexpr mode_t kOpenToAll = 0777;  // Less the umask.

void rename_entry(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) {
    const int code = errno;
    fail_to(fmt::format("rename '{}' to", from.string()), to, code);
  }
}

// Returns whether the last of them is new.
bool make_durable_folders(const fs::path& folder) {
  fs::path path;
  bool made = false;
  for (const fs::path& part : folder) {
    path /= part;
    if (is_present(path)) {
      continue;
    }
    made = ::mkdir(path.c_str(), kOpenToAll) == 0;
    if (!made && errno != EEXIST) {
      fail_to("create the folder", path, errno);
    }
    File::open_folder(path.parent_path()).sync();
  }
  return made;
}

}  // namespace

Staging::Staging(const fs::path& target, const FolderKind& kind,
                 const std::vector<std::string>& needed)
    : target_(resolved(target)), kind_(kind), path_(target_ / staging_name(kind)) {
  std::error_code ignored;
  if (is_present(target_) && !fs::is_directory(target_, ignored)) {
    fail_to("save to", target, ENOTDIR);
  }
  require_room({});                 // Nothing can be cleared beside a list that can't be read.
  clear_leftovers(target_, kind_);  // They may be what fills the disk.
  try {
    const bool made = make_durable_folders(target_);
    if (::mkdir(path_.c_str(), kOpenToAll) != 0) {
      fail_to("save to", target, errno);
    }
    lock_.emplace(path_);
    if (made) {
      File::create(path_ / kMadeFolderFile);
    }
    // Of two saves that start together, at least one now sees the other's lock.
    if (lock_->state() == File::Lock::Busy ||
        !clear_leftovers(target_, kind_, {.own_staging = path_.filename()})) {
      fail<CheckpointError>("can't save to '{}': another process is saving to it", target.string());
    }
    require_room(needed);
  } catch (const std::exception&) {
    discard();
    throw;
  }
}

Staging::~Staging() {
  discard();
}

void Staging::discard() noexcept {
  if (!lock_) {
    return;
  }
  lock_.reset();
  try {
    clear_leftovers(target_, kind_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next save tries again.
  }
}

void Staging::require_room(const std::vector<std::string>& needed) const {
  std::vector<std::string> files;
  try {
    files = current_files(target_, kind_);
  } catch (const CheckpointError& error) {
    fail<CheckpointError>(
        "can't save to '{}', since its '{}' doesn't tell which files to replace: {}. Move it away, "
        "or name another folder.",
        target_.string(), kind_.list_name, reason_of(error));
  }
  const std::set<std::string> replaceable(files.begin(), files.end());
  for (const std::string& name : needed) {
    if (!replaceable.contains(name) && is_present(target_ / name)) {
      fail<CheckpointError>(
          "can't save to '{}': it holds '{}', which is no part of a {} there. Move it away, or "
          "name another folder.",
          target_.string(), name, kind_.word);
    }
  }
}

// Some file systems have no hard links.
void Staging::link_or_copy(const fs::path& from, const fs::path& to) const {
  if (::link(from.c_str(), to.c_str()) == 0) {
    return;
  }
  if (errno == EEXIST) {
    fail_to("create", to, errno);
  }
  const fs::path draft = path_ / kDraftFile;
  if (std::error_code error; !fs::copy_file(from, draft, error)) {
    fail_to("copy", from, error.value());
  }
  File::open(draft).sync();
  rename_entry(draft, to);
}

// What it names must reach the disk before it, and it before the old files go.
void Staging::publish(const fs::path& from, std::string_view name) const {
  File::open_folder(target_).sync();
  rename_entry(from, target_ / name);
  File::open_folder(target_).sync();
}

void Staging::commit(const std::vector<std::string>& files, const WriteList& write_list) {
  const fs::path list = path_ / kind_.list_name;
  const std::string own = path_.filename();
  require_room(files);
  write_list(list, "");
  File::open_folder(path_).sync();
  if (is_present(target_ / kind_.list_name)) {
    // The old files have the names that the new ones need. So until they are gone, the list names
    // the new ones where they lie.
    link_or_copy(target_ / kind_.list_name, target_ / retired_list_name(kind_));
    write_list(path_ / kDraftFile, own + "/");
    publish(path_ / kDraftFile, kind_.list_name);
    clear_leftovers(target_, kind_, {.own_staging = own});
    for (const std::string& file : files) {
      link_or_copy(path_ / file, target_ / file);
    }
  } else {
    for (const std::string& file : files) {
      rename_entry(path_ / file, target_ / file);
    }
  }
  publish(list, kind_.list_name);
  discard();
}

void Staging::commit_alone(const std::string& file) {
  publish(path_ / file, file);
  discard();
  remove_current_files(target_, kind_);
}

}  // namespace fsdp::detail

#include "state/files/leftovers.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <list>
#include <random>
#include <set>

#include "state/files/checksum.h"

namespace fsdp::detail {
namespace {

using Listings = std::vector<Catalog::Listing>;

std::string staging_prefix(const FolderKind& kind) {
  return fmt::format(".fsdp-{}-staging-", kind.word);
}

std::string retired_prefix(const FolderKind& kind) {
  return fmt::format(".fsdp-{}-retired-", kind.word);
}

std::string own_host_prefix(const FolderKind& kind) {
  std::array<char, HOST_NAME_MAX + 1> name{};
  ::gethostname(name.data(), name.size() - 1);
  return fmt::format("{}{}-", staging_prefix(kind), checksum_of(name.data()).substr(0, 8));
}

std::vector<std::string> starting_with(std::vector<std::string> names, const std::string& prefix) {
  std::erase_if(names, [&](const std::string& name) { return !name.starts_with(prefix); });
  return names;
}

// An index that another program wrote may name any file.
Listings data_files_in(const fs::path& list, const FolderKind& kind) {
  Listings files = is_present(list) ? kind.read_list(list) : Listings();
  std::erase_if(files, [&](const Catalog::Listing& file) {
    const fs::path path = file.name;
    return !kind.is_data_file(path.filename()) ||
           (path.has_parent_path() && !file.name.starts_with(staging_prefix(kind)));
  });
  return files;
}

// A list that can't be read was cut short, before any of its files was put in the folder. Or
// another process has just cleared it away.
Listings data_files_left_by(const fs::path& list, const FolderKind& kind) {
  try {
    return data_files_in(list, kind);
  } catch (const CheckpointError&) {
    return {};
  }
}

bool is_as_listed(const fs::path& folder, const Catalog::Listing& file) {
  try {
    const File found = File::open(folder / file.name);
    return !file.seal || header_checksum_of(found) == file.seal->header_checksum;
  } catch (const CheckpointError&) {
    return false;
  }
}

// The last goes first, so that a reader who goes by the pieces alone finds its tensors too short.
void remove_files_of(const fs::path& list, const fs::path& folder, const FolderKind& kind,
                     const std::set<std::string>& in_use) {
  Listings files = data_files_left_by(list, kind);
  std::ranges::reverse(files);
  for (const Catalog::Listing& file : files) {
    if (!in_use.contains(file.name) && is_as_listed(folder, file)) {
      remove_file(folder / file.name);
    }
  }
  if (!files.empty()) {
    sync_if_present(folder);  // A power cut must not bring the files back without their list.
  }
  remove_file(list);
}

}  // namespace

std::string staging_name(const FolderKind& kind) {
  return fmt::format("{}{:08x}", own_host_prefix(kind), std::random_device()());
}

std::string retired_list_name(const FolderKind& kind) {
  return fmt::format("{}{:08x}", retired_prefix(kind), std::random_device()());
}

std::vector<std::string> current_files(const fs::path& folder, const FolderKind& kind) {
  std::vector<std::string> names;
  for (const Catalog::Listing& file : data_files_in(folder / kind.list_name, kind)) {
    if (is_as_listed(folder, file)) {
      names.push_back(file.name);
    }
  }
  return names;
}

bool has_leftovers(const fs::path& folder, const FolderKind& kind) {
  return std::ranges::any_of(names_in(folder), [&](const std::string& name) {
    return name.starts_with(staging_prefix(kind)) || name.starts_with(retired_prefix(kind));
  });
}

bool clear_leftovers(const fs::path& folder, const FolderKind& kind, const Clearing& clearing) {
  const std::vector<std::string> names = names_in(folder);
  const std::vector<std::string> retired = starting_with(names, retired_prefix(kind));
  std::vector<std::string> stagings = starting_with(names, staging_prefix(kind));
  std::erase(stagings, clearing.own_staging);
  if (retired.empty() && stagings.empty()) {
    return true;
  }
  std::list<StagingLock> locks;
  for (const std::string& name : stagings) {
    try {
      const File::Lock lock = locks.emplace_back(folder / name).state();
      const bool has_ended = lock == File::Lock::Taken && name.starts_with(own_host_prefix(kind));
      if (lock == File::Lock::Busy || (!has_ended && !clearing.from_other_hosts)) {
        return false;
      }
    } catch (const CheckpointError&) {
      if (is_present(folder / name)) {
        throw;
      }
    }
  }

  std::set<std::string> in_use;
  for (const Catalog::Listing& file : data_files_in(folder / kind.list_name, kind)) {
    in_use.insert(file.name);
  }
  for (const std::string& name : retired) {
    remove_files_of(folder / name, folder, kind, in_use);
  }
  bool goes_if_empty = !retired.empty();
  for (const std::string& name : stagings) {
    const fs::path staging = folder / name;
    remove_files_of(staging / kind.list_name, folder, kind, in_use);
    for (const std::string& file : names_in(staging)) {
      goes_if_empty |= file == kMadeFolderFile;
      if (file == kDraftFile || file == kMadeFolderFile ||
          (kind.is_data_file(file) && !in_use.contains(fs::path(name) / file))) {
        remove_file(staging / file);
      }
    }
    ::rmdir(staging.c_str());
  }
  if (goes_if_empty) {
    ::rmdir(folder.c_str());
  }
  return true;
}

void remove_current_files(const fs::path& folder, const FolderKind& kind) {
  if (!clear_leftovers(folder, kind)) {
    return;
  }
  const fs::path list = folder / kind.list_name;
  if (::rename(list.c_str(), (folder / retired_list_name(kind)).c_str()) != 0 && errno != ENOENT) {
    fail_to("remove", list, errno);
  }
  sync_if_present(folder);
  clear_leftovers(folder, kind);
}

}  // namespace fsdp::detail

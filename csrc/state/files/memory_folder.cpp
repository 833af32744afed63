#include "state/files/memory_folder.h"

#include <c10/util/env.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <random>
#include <sstream>

#include "state/files/checksum.h"
#include "state/files/history.h"
#include "state/files/manifest.h"

namespace fsdp::detail {
namespace {

constexpr const char* kLabelFile = "label";
constexpr const char* kClaimFile = "libfsdp-in-memory.txt";
constexpr std::string_view kClaimOpening =
    "A job may keep a later checkpoint in memory. Without this file it won't resume from that. ";

// Empty if there is no such file.
std::string first_line_of(const fs::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

// 0 for a workspace.
std::int64_t attempt_in(const std::string& name) {
  std::int64_t attempt = 0;
  std::istringstream(name) >> attempt;
  return attempt;
}

}  // namespace

std::int64_t disk_mark(const fs::path& parent, bool claim) {
  if (claim && !is_present(parent / kClaimFile)) {
    std::error_code error;
    if (fs::create_directories(parent, error); error) {
      fail_to("create the folder", parent, error.value());
    }
    std::random_device random;
    write_whole(parent / kClaimFile,
                fmt::format("{}{:08x}{:08x}\n", kClaimOpening, random(), random()));
  }
  const std::optional<fs::path> latest = latest_in(parent);
  return static_cast<std::int64_t>(digest_of(first_line_of(parent / kClaimFile) +
                                             (latest ? beginning_of_manifest(*latest) : "")));
}

void release_disk_mark(const fs::path& parent) {
  if (std::error_code ignored; first_line_of(parent / kClaimFile).starts_with(kClaimOpening)) {
    fs::remove(parent / kClaimFile, ignored);
  }
}

MemoryFolder::MemoryFolder(const std::string& job)
    : path_(resolved(c10::utils::get_env("FSDP_MEMORY_DIR").value_or("/dev/shm")) /
            fmt::format("libfsdp-{}-{}", ::geteuid(), checksum_of(job))) {
  require_ours();
}

// Anyone may make a name in /dev/shm.
void MemoryFolder::require_ours() const {
  if (struct stat status{}; ::lstat(path_.c_str(), &status) == 0 &&
                            (!S_ISDIR(status.st_mode) || status.st_uid != ::geteuid())) {
    fail<CheckpointError>(
        "'{}' is not a folder of this user's. Set FSDP_MEMORY_DIR to another place.",
        path_.string());
  }
}

// Another rank may remove this folder in between, if it finds it empty.
void MemoryFolder::make(const fs::path& folder) const {
  do {  // NOLINT(cppcoreguidelines-avoid-do-while)
    if (::mkdir(path_.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
      fail_to("create the folder", path_, errno);
    }
    require_ours();
    if (::mkdir(folder.c_str(), S_IRWXU) == 0 || errno == EEXIST) {
      return;
    }
  } while (errno == ENOENT);
  fail_to("create the folder", folder, errno);
}

std::vector<MemoryFolder::Slot> MemoryFolder::complete_slots() const {
  std::vector<Slot> slots;
  for (const std::string& name : names_in(path_)) {
    Slot slot{.folder = path_ / name, .label = {}, .files = {}};
    std::istringstream words(first_line_of(slot.folder / kLabelFile));
    Label& label = slot.label;
    if (words >> label.number.attempt >> label.number.count >> label.ranks >> label.disk) {
      for (const std::string& file : names_in(slot.folder)) {
        if (is_piece_file(file)) {
          std::istringstream(file.substr(file.find('-') + 1)) >> slot.files.emplace_back();
        }
      }
      slots.push_back(std::move(slot));
    }
  }
  return slots;
}

std::int64_t MemoryFolder::latest_attempt() const {
  std::int64_t latest = 0;
  for (const std::string& name : names_in(path_)) {
    latest = std::max(latest, attempt_in(name));
  }
  return latest;
}

fs::path MemoryFolder::slot_at(SaveNumber number, int rank) const {
  return path_ / fmt::format("{}-{}-{}", number.attempt, rank, number.count % 2);
}

fs::path MemoryFolder::open_slot(SaveNumber number, int rank) const {
  fs::path slot = slot_at(number, rank);
  make(slot);
  remove_file(slot / kLabelFile);
  remove_file(slot / kManifestFile);
  return slot;
}

void MemoryFolder::close_slot(const fs::path& slot, const std::string& manifest,
                              const Label& label) {
  write_whole(slot / kManifestFile, manifest);
  write_whole(slot / kLabelFile, fmt::format("{} {} {} {}\n", label.number.attempt,
                                             label.number.count, label.ranks, label.disk));
}

fs::path MemoryFolder::make_workspace() const {
  fs::path folder = path_ / fmt::format("loading-{:08x}", std::random_device()());
  make(folder);
  return folder;
}

void MemoryFolder::remove(const fs::path& folder) const {
  std::error_code ignored;
  fs::remove(folder / kLabelFile, ignored);
  fs::remove_all(folder, ignored);
  fs::remove(path_, ignored);
}

void MemoryFolder::remove_attempts_before(std::int64_t attempt,
                                          std::optional<SaveNumber> but) const {
  std::error_code ignored;
  for (fs::directory_iterator each(path_, ignored); each != fs::end(each);
       each.increment(ignored)) {
    const bool is_spared = but && first_line_of(each->path() / kLabelFile)
                                      .starts_with(fmt::format("{} {} ", but->attempt, but->count));
    if (attempt_in(each->path().filename()) < attempt && !is_spared) {
      remove(each->path());
    }
  }
}

void MemoryFolder::remove_slots_of(std::int64_t attempt, int rank) const {
  remove(slot_at({attempt, 0}, rank));
  remove(slot_at({attempt, 1}, rank));
}

}  // namespace fsdp::detail

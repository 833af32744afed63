#include "state/files/history.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <tuple>

#include "state/files/manifest.h"

namespace fsdp::detail {
namespace {

constexpr std::string_view kDigits = "0123456789";

// What stands before and after the number.
struct Series {
  std::string prefix;
  std::string suffix;

  bool operator==(const Series&) const = default;

  [[nodiscard]] bool fits(const std::string& name) const {
    return name.size() > prefix.size() + suffix.size() && name.starts_with(prefix) &&
           name.ends_with(suffix) &&
           name.find_first_not_of(kDigits, prefix.size()) >= name.size() - suffix.size();
  }
};

std::optional<Series> series_of(const std::string& name, std::optional<std::int64_t> step) {
  std::optional<Series> by_step;
  std::optional<Series> by_ending;
  for (std::size_t first = name.find_first_of(kDigits); first != std::string::npos;) {
    const std::size_t end = std::min(name.find_first_not_of(kDigits, first), name.size());
    const Series series{.prefix = name.substr(0, first), .suffix = name.substr(end)};
    if (step && name.substr(first, end - first) == fmt::format("{:0{}}", *step, end - first)) {
      by_step = series;
    }
    if (end == name.size()) {
      by_ending = series;
    }
    first = name.find_first_of(kDigits, end);
  }
  return by_step ? by_step : by_ending;
}

// The folder in the parent that the caller named, even if it is a link to another place.
fs::path as_named(const fs::path& folder) {
  fs::path path = folder;
  while (path.has_relative_path() && (!path.has_filename() || path.filename() == ".")) {
    path = path.parent_path();
  }
  if (!path.has_filename() || path.filename() == "..") {
    return resolved(folder);
  }
  return (path.has_parent_path() ? resolved(path.parent_path()) : resolved(".")) / path.filename();
}

struct Checkpoint {
  fs::path folder;
  std::int64_t sequence = 0;
  std::optional<std::int64_t> step;
  std::int64_t saved_at = 0;
  bool has_optimizer = false;
  std::vector<Catalog::Listing> files;

  [[nodiscard]] std::optional<Series> series() const { return series_of(folder.filename(), step); }
};

std::optional<Checkpoint> read_checkpoint(const fs::path& folder) {
  // Pieces without a manifest are damage, unless they are on their way in or out.
  if (!is_checkpoint(folder) ||
      (!is_present(folder / kManifestFile) && has_leftovers(folder, kCheckpointFolder))) {
    return std::nullopt;
  }
  Manifest manifest = read_manifest(folder);
  return Checkpoint{.folder = folder,
                    .sequence = manifest.sequence,
                    .step = manifest.step,
                    .saved_at = manifest.saved_at,
                    .has_optimizer = !manifest.optimizers.empty(),
                    .files = std::move(manifest.catalog.files)};
}

std::optional<Checkpoint> checkpoint_at(const fs::path& folder) {
  try {
    return read_checkpoint(folder);
  } catch (const CheckpointError&) {  // NOLINT(bugprone-empty-catch): another rank may be pruning.
  }
  try {
    return read_checkpoint(folder);
  } catch (const CheckpointError& error) {
    fail<CheckpointError>("can't tell which checkpoint is the latest until '{}' is moved away: {}",
                          folder.string(), reason_of(error));
  }
}

// In the order of saving. The step and the time decide only where the sequence numbers can't:
// among checkpoints of format 1, which have none, and among those that were saved at once.
std::vector<Checkpoint> checkpoints_in(const fs::path& parent,
                                       const std::optional<Series>& series = std::nullopt) {
  std::vector<Checkpoint> found;
  std::set<std::int64_t> lacking_a_step;
  for (const std::string& name : names_in(parent)) {
    if (series ? !series->fits(name) : name.starts_with('.') || name == "lost+found") {
      continue;
    }
    if (auto one = checkpoint_at(parent / name); one && (!series || one->series() == series)) {
      if (!one->step) {
        lacking_a_step.insert(one->sequence);
      }
      found.push_back(*std::move(one));
    }
  }
  std::ranges::stable_sort(found, {}, [&](const Checkpoint& one) {
    return std::tuple(one.sequence, lacking_a_step.contains(one.sequence) ? std::nullopt : one.step,
                      one.saved_at);
  });
  return found;
}

// There must be one.
const Checkpoint& latest_of(const std::vector<Checkpoint>& found) {
  const auto backwards = std::views::reverse(found);
  const auto resumable = std::ranges::find_if(backwards, &Checkpoint::has_optimizer);
  return resumable == backwards.end() ? found.back() : *resumable;
}

// A save must work without permission to list the parent of its folder.
std::vector<std::string> names_if_readable(const fs::path& parent) {
  return may_read(parent) ? names_in(parent) : std::vector<std::string>();
}

}  // namespace

std::int64_t next_sequence(const fs::path& folder) {
  std::int64_t last = sequence_of(folder);
  for (const fs::path& parent :
       std::set{as_named(folder).parent_path(), resolved(folder).parent_path()}) {
    for (const std::string& name : names_if_readable(parent)) {
      last = std::max(last, sequence_of(parent / name));
    }
  }
  return last + 1;
}

std::optional<fs::path> latest_in(const fs::path& parent) {
  const std::vector<Checkpoint> found = checkpoints_in(parent);
  return found.empty() ? std::nullopt : std::optional(latest_of(found).folder);
}

void clear_leftovers_of_series(const fs::path& folder, std::optional<std::int64_t> step) {
  const fs::path named = as_named(folder);
  const std::optional<Series> series = series_of(named.filename(), step);
  if (!series) {
    return;
  }
  std::error_code absent;
  for (const std::string& name : names_if_readable(named.parent_path())) {
    const fs::path other = named.parent_path() / name;
    try {
      if (series->fits(name) && fs::is_directory(fs::symlink_status(other, absent))) {
        clear_leftovers(other, kCheckpointFolder, {.from_other_hosts = false});
      }
    } catch (const CheckpointError&) {  // NOLINT(bugprone-empty-catch): gone, or someone else's.
    }
  }
}

void prune_series(const fs::path& folder, std::optional<std::int64_t> step, int count) {
  const fs::path named = as_named(folder);
  const fs::path parent = named.parent_path();
  const std::optional<Series> series = series_of(named.filename(), step);
  if (!series) {
    return;
  }
  std::error_code gone;
  std::set<fs::path> spared{named};
  for (const std::string& name : names_in(parent)) {
    if (fs::is_symlink(parent / name, gone)) {
      spared.insert({parent / name, fs::canonical(parent / name, gone)});
    }
  }
  std::vector<Checkpoint> found = checkpoints_in(parent, series);
  std::erase_if(found, [&](const Checkpoint& one) {
    return first_incomplete(one.folder, one.files) ||
           (one.folder != named && fs::is_symlink(one.folder, gone));
  });
  for (std::int64_t i = 0; i < std::ssize(found) - count; ++i) {
    if (!spared.contains(found[i].folder)) {
      remove_current_files(found[i].folder, kCheckpointFolder);
    }
  }
}

void prune_latest_series(const fs::path& parent, int count) {
  std::vector<Checkpoint> found = checkpoints_in(parent);
  std::erase_if(found, [](const Checkpoint& one) { return !one.series(); });
  if (!found.empty()) {
    const Checkpoint& latest = latest_of(found);
    clear_leftovers_of_series(latest.folder, latest.step);
    prune_series(latest.folder, latest.step, count);
  }
}

}  // namespace fsdp::detail

#include <ATen/ops/from_file.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <map>
#include <mutex>

#include "state/checkpoint/background.h"
#include "state/checkpoint/in_memory.h"
#include "support/hosts.h"

namespace fsdp::detail {

struct MemorySeries {
  fs::path parent;
  MemoryFolder folder;
  std::weak_ptr<Engine> engine;
  int rank = 0;
  std::optional<SaveNumber> resumed{};
  SaveNumber next{};  // Its attempt is 0 until the first save.
  pid_t process = ::getpid();
  // Mapping a file's pages takes about as long as sending them.
  std::map<fs::path, std::pair<std::uint64_t, at::Tensor>> mappings{};

  const at::Tensor& mapping_of(const fs::path& path) {
    const auto [inode, size, seconds, nanoseconds] = File::open(path).identity();
    auto& [mapped_inode, bytes] = mappings[path];
    if (!bytes.defined() || bytes.numel() != size || mapped_inode != inode) {
      bytes = map_file(path);
      mapped_inode = inode;
    }
    return bytes;
  }
};

namespace {

// Other handlers, which run later, make the status 1 for these.
bool is_about_to_fail(const MemorySeries& series) {
  const std::shared_ptr<Engine> engine = series.engine.lock();
  return has_unheard_failure() ||
         (engine && (engine->context().has_failed() || engine->context().is_aborted_unheard()));
}

// A job that has ended well won't resume, and its hosts need their memory back. One that has only
// resumed leaves what the disk has not replaced.
void free_at_exit(int status, void* argument) {
  const MemorySeries& series = *static_cast<const MemorySeries*>(argument);
  if (status != 0 || series.process != ::getpid() || is_about_to_fail(series)) {
    return;
  }
  try {
    bool is_all_free = series.next.attempt != 0;
    if (is_all_free) {
      series.folder.remove_slots_of(series.next.attempt, series.rank);
    } else if (const auto slots = series.folder.complete_slots();
               !slots.empty() || series.resumed) {
      const std::int64_t disk = disk_mark(series.parent, /*claim=*/false);
      is_all_free =
          std::ranges::none_of(slots, [&](const auto& s) { return s.label.disk == disk; });
      if (is_all_free) {
        series.folder.remove_attempts_before(series.folder.latest_attempt() + 1);
      }
    }
    if (is_all_free && series.rank == 0) {
      release_disk_mark(series.parent);
    }
  } catch (const CheckpointError&) {  // NOLINT(bugprone-empty-catch): another rank has removed it.
  }
}

MemorySeries& memory_series_of(const std::string& job, const std::shared_ptr<Engine>& engine) {
  static std::mutex mutex;
  static auto* const all = new std::map<std::string, MemorySeries>;  // It is used at exit.
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] = all->try_emplace(
      job, MemorySeries{job, MemoryFolder(job), engine, engine ? engine->rank() : 0});
  if (is_new) {
    ::on_exit(free_at_exit, &entry->second);
  }
  return entry->second;
}

// The clock orders the attempts of hosts that have never met, and the count if it is set back.
void begin_attempt(Peers& peers, MemorySeries& series) {
  std::int64_t attempt = std::chrono::duration_cast<std::chrono::milliseconds>(
                             std::chrono::system_clock::now().time_since_epoch())
                             .count();
  peers.together([&] { attempt = std::max(attempt, series.folder.latest_attempt() + 1); });
  series.next = {peers.distinct_messages({attempt}).back().front(), 0};
  peers.together(
      [&] { series.folder.remove_attempts_before(series.next.attempt, series.resumed); });
}

// By rank. On a single host there are none.
std::vector<int> keepers_of(const std::vector<int>& hosts) {
  const std::vector<std::vector<int>> members = members_of(hosts);
  std::vector<int> keepers(members.size() > 1 ? hosts.size() : 0);
  for (std::size_t host = 0; !keepers.empty() && host < members.size(); ++host) {
    const std::vector<int>& next = members[(host + 1) % members.size()];
    for (std::size_t place = 0; place < members[host].size(); ++place) {
      keepers[members[host][place]] = next[place % next.size()];
    }
  }
  return keepers;
}

}  // namespace

std::string job_of(Peers& peers, const fs::path& parent) {
  std::string job;
  peers.together([&] { job = peers.rank() == 0 ? resolved(parent) : ""; });
  return peers.from(0, job);
}

at::Tensor map_file(const fs::path& path) {
  return at::from_file(path.native(), /*shared=*/true, File::open(path).size(), at::kByte);
}

void note_resumed(const std::string& job, const std::shared_ptr<Engine>& engine,
                  std::optional<SaveNumber> number) {
  try {
    memory_series_of(job, engine).resumed = number;
  } catch (const CheckpointError&) {  // NOLINT(bugprone-empty-catch): the folder is another user's.
  }
}

MemorySave::MemorySave(Peers& peers, const std::shared_ptr<Engine>& engine, SaveJob job,
                       const fs::path& parent)
    : job_(std::move(job)) {
  const std::string name = job_of(peers, parent);
  peers.together([&] { series_ = &memory_series_of(name, engine); });
  if (series_->next.attempt == 0) {
    begin_attempt(peers, *series_);
  }
  peers.together([&] {
    slot_ = series_->folder.open_slot(series_->next, peers.rank());
    job_.write(File::reuse(slot_ / piece_file_name(peers.rank())));
  });
}

void MemorySave::run(Peers& peers) {
  const Manifest& manifest = job_.finish(peers);
  const std::vector<int> keepers = keepers_of(peers.hosts());
  std::string text;
  Message facts;  // The disk's mark, and the size of each file.
  peers.together([&] {
    if (peers.rank() == 0) {
      text = text_of_manifest(manifest);
      facts.push_back(disk_mark(series_->parent, /*claim=*/true));
      for (const Catalog::Listing& file : manifest.catalog.files) {
        facts.push_back(file.seal.value_or(Seal()).bytes);
      }
    }
  });
  text = peers.from(0, text);
  facts = peers.distinct_messages(facts).back();

  std::vector<Peers::Transfer> transfers;
  peers.together([&] {
    for (int rank = 0; rank < std::ssize(keepers); ++rank) {
      const fs::path file = slot_ / piece_file_name(rank);
      if (rank == peers.rank()) {
        transfers.push_back({true, keepers[rank], series_->mapping_of(file)});
      } else if (keepers[rank] == peers.rank()) {
        File::reuse(file).allocate(facts[rank + 1]);
        transfers.push_back({false, rank, series_->mapping_of(file)});
      }
    }
  });
  peers.transfer(transfers);
  peers.together([&] {
    MemoryFolder::close_slot(slot_, text,
                             {.number = series_->next, .ranks = peers.size(), .disk = facts[0]});
  });
  if (series_->next.count++ == 0) {
    series_->folder.remove_attempts_before(series_->next.attempt);
  }
}

}  // namespace fsdp::detail

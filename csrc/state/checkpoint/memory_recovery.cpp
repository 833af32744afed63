// The ranks of a restarted job may be on other hosts than before, and there may be more or fewer.
// So each host says what it has, and sends that to the ranks that need it.

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "state/checkpoint/in_memory.h"
#include "state/files/checksum.h"
#include "support/hosts.h"

namespace fsdp::detail {
namespace {

using Slots = std::vector<MemoryFolder::Slot>;

// What the hosts have of one save.
struct Holdings {
  std::int64_t ranks = 0;
  std::map<int, std::set<int>> hosts_with;  // By file.
};

// The ranks of one host all say the same.
std::map<SaveNumber, Holdings> survey(Peers& peers, int host, const Slots& slots) {
  constexpr std::size_t kWords = 4;
  Message own{host};
  for (const auto& [folder, label, files] : slots) {
    for (const int file : files) {
      if (file < label.ranks) {
        own.insert(own.end(), {label.number.attempt, label.number.count, label.ranks, file});
      }
    }
  }
  std::map<SaveNumber, Holdings> saves;
  for (const Message& words : peers.distinct_messages(own)) {
    for (std::size_t i = 1; i < words.size(); i += kWords) {
      Holdings& holdings = saves[{words[i], words[i + 1]}];
      holdings.ranks = words[i + 2];
      holdings.hosts_with[static_cast<int>(words[i + 3])].insert(static_cast<int>(words[0]));
    }
  }
  return saves;
}

// A parameter's optimizer state lies in the same files as its rows do, and all else in rank 0's and
// this rank's. A load also has each rank look at every `size`th file.
std::set<int> files_to_load(const Catalog& catalog, const Subjects& subjects, const Peers& peers) {
  std::set<int> files{0};
  for (int file = peers.rank(); file < std::ssize(catalog.files); file += peers.size()) {
    files.insert(file);
  }
  for (const auto& [name, model] : subjects.models) {
    for (const auto& [key, item] : model.keys) {
      const auto tensor = catalog.tensors.find(model_tensor_name(name, key));
      if (tensor != catalog.tensors.end()) {
        for (const Piece& piece : tensor->second.parts_with(model.items[item].own_rows())) {
          files.insert(static_cast<int>(piece.file));
        }
      }
    }
  }
  return files;
}

class Recovery {
 public:
  Recovery(Peers& peers, const std::vector<int>& hosts, const Slots& slots, Holdings holdings)
      : peers_(&peers), members_(members_of(hosts)), holdings_(std::move(holdings)) {
    for (const MemoryFolder::Slot& slot : slots) {
      for (const int file : slot.files) {
        local_[file] = slot.folder / piece_file_name(file);
      }
    }
  }

  void fill(const fs::path& folder, const Subjects& subjects) {
    const int rank = peers_->rank();
    std::string text;
    peers_->together([&] {
      if (rank == sender_of(0, 0)) {
        text = read_whole(local_.at(0).parent_path() / kManifestFile, kMaxManifestBytes);
      }
    });
    text = peers_->from(sender_of(0, 0), text);

    Message missing;
    std::vector<Peers::Transfer> transfers;
    peers_->together([&] {
      write_whole(folder / kManifestFile, text);
      const Catalog catalog = read_manifest(folder).catalog;
      if (std::ssize(catalog.files) != holdings_.ranks) {
        fail<CheckpointError>("the manifest in memory doesn't match its label");
      }
      for (const int file : files_to_load(catalog, subjects, *peers_)) {
        const fs::path path = folder / piece_file_name(file);
        if (local_.contains(file)) {
          fs::create_symlink(local_.at(file), path);
          continue;
        }
        File::create(path).allocate(catalog.files[file].seal.value_or(Seal()).bytes);
        transfers.push_back({false, sender_of(file, rank), map_file(path)});
        missing.insert(missing.end(), {file, transfers.back().bytes.numel()});
      }
    });
    const std::vector<Message> wishes =
        peers_->distinct_messages(missing.empty() ? missing : signed_by(rank, missing));
    peers_->together([&] {
      for (const Message& wish : wishes) {
        add_sends(wish, transfers);
      }
    });
    peers_->transfer(transfers);
  }

 private:
  // The ranks that have a file take turns, since all hosts need rank 0's.
  [[nodiscard]] int sender_of(int file, int receiver) const {
    const std::vector<int>& ranks = members_[*holdings_.hosts_with.at(file).begin()];
    return ranks[(file + receiver) % ranks.size()];
  }

  // A wish is a rank, and then each file that it lacks with its size.
  void add_sends(const Message& wish, std::vector<Peers::Transfer>& transfers) const {
    for (std::size_t i = 1; i < wish.size(); i += 2) {
      const auto receiver = static_cast<int>(wish[0]);
      if (const auto file = static_cast<int>(wish[i]);
          sender_of(file, receiver) == peers_->rank()) {
        if (File::open(local_.at(file)).size() != wish[i + 1]) {
          fail<CheckpointError>("'{}' has not the size in the manifest", local_.at(file).string());
        }
        transfers.push_back({true, receiver, map_file(local_.at(file))});
      }
    }
  }

  Peers* peers_;
  std::vector<std::vector<int>> members_;
  Holdings holdings_;
  std::map<int, fs::path> local_;
};

}  // namespace

void Recovered::require_unchanged() const {
  const Slots now = memory.complete_slots();
  for (const MemoryFolder::Slot& slot : sources) {
    const auto same = std::ranges::find(now, slot.folder, &MemoryFolder::Slot::folder);
    if (same == now.end() || same->label.number != number) {
      fail<CheckpointError>("'{}' was overwritten while it was being read", slot.folder.string());
    }
  }
}

std::unique_ptr<Recovered> recover_from_memory(Peers& peers, const std::string& job,
                                               const Subjects& subjects) {
  Message disk;
  Slots slots;
  peers.together([&] {
    slots = MemoryFolder(job).complete_slots();
    disk = peers.rank() == 0 ? Message{disk_mark(job, /*claim=*/false)} : Message();
  });
  disk = peers.distinct_messages(disk).back();
  std::erase_if(slots, [&](const MemoryFolder::Slot& slot) { return slot.label.disk != disk[0]; });

  std::string view;  // Containers on one host may each have a memory of their own.
  for (const MemoryFolder::Slot& slot : slots) {
    view += fmt::format("{} {} {};", slot.folder.string(), slot.label.number.count, slot.files);
  }
  const std::vector<int> hosts = peers.hosts(checksum_of(view));
  const std::map<SaveNumber, Holdings> saves = survey(peers, hosts[peers.rank()], slots);
  for (const auto& [found, holdings] : std::views::reverse(saves)) {
    const SaveNumber number = found;
    if (std::ssize(holdings.hosts_with) == holdings.ranks) {
      std::erase_if(slots,
                    [&](const MemoryFolder::Slot& slot) { return slot.label.number != number; });
      std::unique_ptr<Recovered> recovered;
      peers.together(
          [&] { recovered = std::make_unique<Recovered>(MemoryFolder(job), number, slots); });
      Recovery(peers, hosts, slots, holdings).fill(recovered->folder, subjects);
      return recovered;
    }
  }
  return nullptr;
}

}  // namespace fsdp::detail

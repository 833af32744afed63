// Runs the library's own code for thousands of ranks in one process, and prints a row of figures.
// The ranks of a vote and of a rendezvous are threads, and the watch runs on a simulated clock.
//
//   bench-simulation RANKS FOLDER

#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <iostream>
#include <mutex>
#include <thread>

#include "comm/bootstrap/rendezvous.h"
#include "comm/health/gossip.h"
#include "comm/transport/control.h"
#include "measure.h"
#include "state/files/manifest.h"
#include "support/neighbours.h"

namespace {

namespace lib = fsdp::detail;
using lib::Gossip;
using lib::Report;
using Work = c10::intrusive_ptr<c10d::Work>;

void on_each_rank(int size, const std::function<void(int rank)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back(work, rank);
  }
}

struct Mailbox {
  std::mutex mutex;
  std::condition_variable arrival;
  std::map<int, std::deque<at::Tensor>> by_sender;
};

class Receipt final : public c10d::Work {
 public:
  Receipt(Mailbox& mailbox, int sender, at::Tensor target)
      : mailbox_(&mailbox), sender_(sender), target_(std::move(target)) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    std::unique_lock lock(mailbox_->mutex);
    std::deque<at::Tensor>& letters = mailbox_->by_sender[sender_];
    mailbox_->arrival.wait(lock, [&] { return !letters.empty(); });
    target_.copy_(letters.front());
    letters.pop_front();
    return true;
  }

 private:
  Mailbox* mailbox_;
  int sender_;
  at::Tensor target_;
};

class MailBackend final : public c10d::Backend {
 public:
  MailBackend(std::vector<Mailbox>& mailboxes, int rank)
      : Backend(rank, static_cast<int>(mailboxes.size())), mailboxes_(&mailboxes) {}

  // NOLINTNEXTLINE(readability-const-return-type): as the base has it.
  [[nodiscard]] const std::string getBackendName() const override { return "mail"; }

  Work send(std::vector<at::Tensor>& tensors, int peer, int /*tag*/) override {
    Mailbox& mailbox = mailboxes_->at(peer);
    const std::scoped_lock lock(mailbox.mutex);
    mailbox.by_sender[getRank()].push_back(tensors[0].clone());
    mailbox.arrival.notify_one();
    sent_bytes += tensors[0].nbytes();
    return {};
  }

  Work recv(std::vector<at::Tensor>& tensors, int peer, int /*tag*/) override {
    return c10::make_intrusive<Receipt>(mailboxes_->at(getRank()), peer, tensors[0]);
  }

  std::size_t sent_bytes = 0;

 private:
  std::vector<Mailbox>* mailboxes_;
};

// Every second rank takes another path through the model, and so has another ballot.
std::size_t bytes_a_vote(int size) {
  constexpr std::size_t kBallotWords = 10;
  std::vector<Mailbox> mailboxes(size);
  std::vector<std::size_t> bytes(size);
  on_each_rank(size, [&](int rank) {
    const auto backend = c10::make_intrusive<MailBackend>(mailboxes, rank);
    const auto ballots =
        lib::ControlChannel(backend).distinct(lib::Message(kBallotWords, rank % 2));
    TORCH_CHECK(ballots.size() == 2, "rank ", rank, " has missed a ballot");
    bytes[rank] = backend->sent_bytes;
  });
  return std::ranges::max(bytes);
}

class CountingStore final : public c10d::HashStore {
 public:
  std::vector<std::uint8_t> get(const std::string& key) override {
    std::vector<std::uint8_t> value = HashStore::get(key);
    served_bytes += key.size() + value.size();
    return value;
  }

  std::int64_t add(const std::string& key, std::int64_t value) override {
    served_bytes += key.size() + sizeof value;
    return HashStore::add(key, value);
  }

  bool check(const std::vector<std::string>& keys) override {
    served_bytes += keys.front().size();
    return HashStore::check(keys);
  }

  std::atomic<std::size_t> served_bytes = 0;
};

// Ranks poll until the last has come, so this is for each second of the wait.
double store_bytes_a_rank(int size) {
  const auto store = c10::make_intrusive<CountingStore>();
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(10);
  std::atomic<double> waited = 0;
  on_each_rank(size, [&](int rank) {
    std::this_thread::sleep_for(std::chrono::seconds(rank == size - 1 ? 5 : 0));
    waited += bench::timed([&] { lib::rendezvous(store, rank, size, deadline); });
  });
  return static_cast<double>(store->served_bytes) / waited;
}

// Reports take a period for each hop, though the news of a death doesn't really wait for one.
double seconds_to_name(int size, bool dies) {
  const int victim = size / 2;
  std::vector<Gossip> ranks;
  std::vector<std::vector<int>> neighbours;
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back(rank, size, std::chrono::minutes(10));
    neighbours.push_back(lib::neighbours_of(rank, size));
  }
  const auto names_victim = [&](const Gossip& gossip) {
    return &gossip == &ranks[victim] ||
           diagnose(gossip.sightings())
               .starts_with(fmt::format("rank {} has {}", victim, dies ? "died" : "been silent"));
  };
  for (int period = 0;; ++period) {
    std::vector<std::vector<Report>> sent(size);
    for (int rank = 0; rank < size; ++rank) {
      ranks[rank].let_pass(Gossip::kPeriod);
      if (rank != victim || period == 0) {
        sent[rank] = ranks[rank].rumours();
        sent[rank].emplace_back().rank = rank;
      }
    }
    for (int rank = 0; rank < size; ++rank) {
      for (const int neighbour : neighbours[rank]) {
        std::ranges::for_each(sent[neighbour], [&](const Report& each) { ranks[rank].hear(each); });
      }
      if (dies && period == 1) {
        ranks[rank].lose(victim);
      }
    }
    if (std::ranges::all_of(ranks, names_victim)) {
      return std::chrono::duration<double>(period * Gossip::kPeriod).count();
    }
    TORCH_CHECK(period < 100, "some rank never names the victim");
  }
}

// Of 1,000 matrices that are each cut over all ranks, as DTensors are.
void write_manifest(int size, const std::filesystem::path& folder) {
  const lib::TensorType type{.dtype = at::kFloat, .sizes = {16'384, 4096}};
  lib::Manifest manifest{.catalog = {}};
  std::vector<lib::Piece> parts;
  for (int rank = 0; rank < size; ++rank) {
    const std::int64_t rows = type.sizes[0] / size;
    parts.push_back(lib::Piece::of_rows(rank, type, {rank * rows, rows}));
    manifest.catalog.files.push_back(
        {lib::piece_file_name(rank), lib::Seal{1'000'000'000, "0123456789abcdef"}});
    add_details_of_next_rank(manifest, {{"tensors", {{"generators.cpu", json_of(type)}}}});
  }
  const std::vector<lib::Piece> runs = as_runs(parts);
  for (int i = 0; i < 1000; ++i) {
    manifest.catalog.tensors[fmt::format("layers.{}.weight", i)] = {type, runs};
  }
  lib::write_whole(folder / lib::kManifestFile, text_of_manifest(manifest));
}

double seconds_to_find_own_pieces(int size, const std::filesystem::path& folder) {
  return bench::timed([&] {
    const lib::Manifest manifest = lib::read_any(folder, size - 1);
    for (const auto& [name, tensor] : manifest.catalog.tensors) {
      TORCH_CHECK(tensor.parts_with({tensor.type.rows().count - 1, 1}).size() == 1);
    }
  });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const int size = std::stoi(arguments.at(0));
  const std::filesystem::path folder = arguments.at(1);
  write_manifest(size, folder);
  const double reading = seconds_to_find_own_pieces(size, folder);
  std::cout << fmt::format(
      "| {} | {} | {:.1f} | {:.1f} | {} | {:.0f} | {:.0f} | {:.0f} |\n", size,
      lib::neighbours_of(0, size).size(), seconds_to_name(size, true), seconds_to_name(size, false),
      bytes_a_vote(size), store_bytes_a_rank(size),
      static_cast<double>(std::filesystem::file_size(folder / lib::kManifestFile)) / 1024,
      reading * 1e3);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

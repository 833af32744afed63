// Collectives across hosts, in which each byte crosses to a host once.
//
// Every rank owns a *piece* of the data. On each host one rank is the piece's *proxy*, and on the
// owner's host that is the owner. To *spread* the pieces, each owner sends its own to its proxies,
// and the other ranks copy it from there. To *collect* them, each proxy reduces the piece over its
// host and sends that to the owner. An all-reduce is the one after the other.
//
// A rank may never wait for a collective that its peers need, as for a prefetch that it doesn't
// use. So the stages run on a thread of their own.

#include <c10/core/thread_pool.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <utility>

#include "comm/shm/runner.h"
#include "compat/dispatch.h"
#include "support/align.h"
#include "support/hosts.h"
#include "support/interpreter.h"

namespace fsdp::shm {
namespace {

constexpr int kBetweenHostsTag = 0x66736500;

// In elements, or in bytes for a collective that only copies.
struct Extent {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

Extent piece_of(const Collective& call, std::int64_t owner, std::int64_t ranks) {
  if (call.kind == Collective::Kind::Broadcast) {
    return {0, owner == call.root ? call.count : 0};
  }
  if (call.kind == Collective::Kind::AllReduce) {
    const std::int64_t share = detail::divide_up(call.count, ranks);
    const std::int64_t first = std::min(owner * share, call.count);
    return {first, std::min(share, call.count - first)};
  }
  return {owner * call.count, call.count};
}

// Memory in the arena that grows to the largest need, since one collective runs at a time.
class Workspace {
 public:
  char* take(Arena& arena, std::int64_t bytes) {
    if (!block_ || Arena::size_of(block_) < bytes) {
      block_.reset();
      block_ = arena.allocate(bytes);
    }
    return block_.get();
  }

 private:
  Arena::Block block_;
};

// Runs one collective after another, each to its end.
class Stages {
 public:
  Stages(std::unique_ptr<Ring> ring, compat::Backend gloo, std::vector<int> hosts)
      : ring_(std::move(ring)),
        gloo_(std::move(gloo)),
        rank_(gloo_->getRank()),
        hosts_(std::move(hosts)),
        members_(detail::members_of(hosts_)),
        places_(hosts_.size()) {
    for (const std::vector<int>& ranks : members_) {
      for (std::size_t place = 0; place < ranks.size(); ++place) {
        places_[ranks[place]] = place;
      }
    }
  }

  [[nodiscard]] Ring& ring() const { return *ring_; }

  void run(const Collective& call, const at::Tensor& input, const at::Tensor& output) {
    const bool scatters = call.kind == Collective::Kind::ReduceScatter;
    const at::Tensor& whole = scatters ? input : output;
    const bool is_staged = !ring_->arena().holds(address_of(whole));
    char* const full =
        is_staged ? staged_.take(ring_->arena(), length_of(whole)) : address_of(whole);
    char* const own = full + (piece_of(call, rank_, std::ssize(hosts_)).first * width_of(call));
    if (char* const start = call.kind == Collective::Kind::AllGather ? own : full;
        start != address_of(input)) {
      std::copy_n(address_of(input), length_of(input), start);
    }
    if (scatters || call.kind == Collective::Kind::AllReduce) {
      collect(call, full, scatters ? address_of(output) : own);
    }
    if (!scatters) {
      spread(call, full);
      std::copy_n(full, is_staged ? length_of(output) : 0, address_of(output));
    }
  }

 private:
  static std::int64_t width_of(const Collective& call) {
    return static_cast<std::int64_t>(c10::elementSize(call.dtype));
  }

  // The proxy's place among the ranks of the host.
  [[nodiscard]] std::size_t proxy_of(int owner, int host) const {
    return places_[owner] % members_[host].size();
  }

  [[nodiscard]] bool is_proxy_of(int owner) const {
    return proxy_of(owner, hosts_[rank_]) == places_[rank_];
  }

  [[nodiscard]] std::vector<int> own_proxies() const {
    std::vector<int> ranks;
    for (int host = 0; host < std::ssize(members_); ++host) {
      if (host != hosts_[rank_]) {
        ranks.push_back(members_[host][proxy_of(rank_, host)]);
      }
    }
    return ranks;
  }

  void transfer(bool sends, char* data, std::int64_t bytes, int peer) {
    if (bytes > 0) {
      std::vector<at::Tensor> tensors{compat::tensor_at(data, c10::kCPU, at::kByte, bytes)};
      transfers_.push_back(sends ? gloo_->send(tensors, peer, kBetweenHostsTag)
                                 : gloo_->recv(tensors, peer, kBetweenHostsTag));
    }
  }

  void finish_transfers() {
    for (const auto& work : std::exchange(transfers_, {})) {
      work->wait();
    }
  }

  void spread(const Collective& call, char* full) {
    const auto size = static_cast<int>(hosts_.size());
    const std::int64_t width = width_of(call);
    for (int owner = 0; owner < size; ++owner) {
      if (const Extent piece = piece_of(call, owner, size); owner != rank_ && is_proxy_of(owner)) {
        transfer(/*sends=*/false, full + (piece.first * width), piece.count * width, owner);
      }
    }
    for (const Extent own = piece_of(call, rank_, size); const int proxy : own_proxies()) {
      transfer(/*sends=*/true, full + (own.first * width), own.count * width, proxy);
    }
    finish_transfers();
    const std::vector<Buffers> local = ring_->meet(call, {.input = full, .output = full});
    for (int owner = 0; owner < size; ++owner) {
      if (const Extent piece = piece_of(call, owner, size); !is_proxy_of(owner)) {
        std::copy_n(local[proxy_of(owner, hosts_[rank_])].output + (piece.first * width),
                    piece.count * width, full + (piece.first * width));
      }
    }
    ring_->meet(call, {.input = full, .output = full});  // Until then the others may read it.
  }

  void collect(const Collective& call, char* full, char* total) {
    const auto size = static_cast<int>(hosts_.size());
    const std::int64_t width = width_of(call);
    const std::int64_t own_count = piece_of(call, rank_, size).count;
    const std::int64_t room = detail::round_up(piece_of(call, 0, size).count * width, 64);
    const std::vector<int> proxies = own_proxies();
    std::vector<int> owners;
    for (int owner = 0; owner < size; ++owner) {
      if (owner != rank_ && is_proxy_of(owner)) {
        owners.push_back(owner);
      }
    }
    char* next = partials_.take(ring_->arena(), room * (std::ssize(proxies) + std::ssize(owners)));

    const std::vector<Buffers> local = ring_->meet(call, {.input = full, .output = full});
    const auto terms_of = [&](int owner) {
      std::vector<const char*> terms;
      terms.reserve(local.size());
      for (std::size_t i = 0; i < local.size(); ++i) {
        terms.push_back(local[(places_[rank_] + i) % local.size()].input +
                        (piece_of(call, owner, size).first * width));
      }
      return terms;
    };
    Collective partial = call;
    partial.output_dtype = call.dtype;
    std::vector<const char*> terms = terms_of(rank_);
    for (const int proxy : proxies) {
      transfer(/*sends=*/false, next, own_count * width, proxy);
      terms.push_back(std::exchange(next, next + room));
    }
    for (const int owner : owners) {
      const std::int64_t count = piece_of(call, owner, size).count;
      reduce(partial, terms_of(owner), count, next, /*ranks=*/1);
      transfer(/*sends=*/true, std::exchange(next, next + room), count * width, owner);
    }
    finish_transfers();
    reduce(call, terms, own_count, total, size);
    ring_->meet(call, {.input = full, .output = full});
  }

  std::unique_ptr<Ring> ring_;
  compat::Backend gloo_;
  int rank_;
  std::vector<int> hosts_;                 // By rank.
  std::vector<std::vector<int>> members_;  // By host.
  std::vector<std::size_t> places_;        // Of each rank among the members of its host.
  Workspace staged_;
  Workspace partials_;
  std::vector<c10::intrusive_ptr<c10d::Work>> transfers_;
};

class ThreadWork final : public c10d::Work {
 public:
  explicit ThreadWork(std::shared_future<void> done) : done_(std::move(done)) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    constexpr std::chrono::milliseconds kGlance(100);
    detail::interpreter().block([&] {
      while (done_.wait_for(kGlance) != std::future_status::ready) {
        detail::interpreter().check_interrupt();
      }
    });
    done_.get();
    return true;
  }

  bool isCompleted() override {
    return done_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

 private:
  std::shared_future<void> done_;
};

class TwoLevelRunner final : public Runner {
 public:
  explicit TwoLevelRunner(std::shared_ptr<Stages> stages) : stages_(std::move(stages)) {}

  // A collective that is still open may need a peer that never comes, and a forked child has no
  // such thread. So then the thread is not joined.
  ~TwoLevelRunner() override {
    if (stages_->ring().arena().is_inherited() || (last_ && !last_->isCompleted())) {
      static_cast<void>(thread_.release());  // NOLINT(bugprone-unused-return-value)
    }
  }
  TwoLevelRunner(const TwoLevelRunner&) = delete;
  TwoLevelRunner& operator=(const TwoLevelRunner&) = delete;

  [[nodiscard]] Ring& ring() override { return stages_->ring(); }

  c10::intrusive_ptr<c10d::Work> start(std::vector<Call> calls) override {
    const std::scoped_lock lock(mutex_);
    const auto done = std::make_shared<std::promise<void>>();
    last_ = c10::make_intrusive<ThreadWork>(done->get_future().share());
    thread_->run([done, stages = stages_, failure = failure_, calls = std::move(calls)]() mutable {
      try {
        if (!failure->error) {
          const compat::PlainScope plain;
          for (const auto& [collective, input, output] : calls) {
            stages->run(collective, input, output);
          }
          calls.clear();  // The caller may count the users of their tensors next.
          done->set_value();
          return;
        }
      } catch (const std::exception&) {
        failure->error = std::current_exception();
      }
      failure->calls.insert(failure->calls.end(), calls.begin(), calls.end());
      done->set_exception(failure->error);
    });
    return last_;
  }

 private:
  // After one the ranks are out of step, and a peer may yet touch the tensors.
  struct Failure {
    std::exception_ptr error;
    std::vector<Call> calls;
  };

  std::mutex mutex_;
  std::shared_ptr<Stages> stages_;
  std::shared_ptr<Failure> failure_ = std::make_shared<Failure>();
  c10::intrusive_ptr<c10d::Work> last_;
  std::unique_ptr<c10::ThreadPool> thread_ = std::make_unique<c10::ThreadPool>(1);
};

}  // namespace

std::shared_ptr<Runner> run_on_two_levels(std::unique_ptr<Ring> ring, compat::Backend gloo,
                                          std::vector<int> hosts) {
  return std::make_shared<TwoLevelRunner>(
      std::make_shared<Stages>(std::move(ring), std::move(gloo), std::move(hosts)));
}

}  // namespace fsdp::shm

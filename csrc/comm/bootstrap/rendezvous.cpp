// Rank 0 opens a *session* with a new number. Each rank registers in the latest one, and rank 0
// says when all have. If a rank finds its number registered already, the session is an earlier
// attempt's.
//
// Only rank 0 reads the list of those that are there. The others poll its *summary*, whose length
// doesn't grow with the ranks.

#include "comm/bootstrap/rendezvous.h"

#include <fmt/format.h>
#include <fsdp/error.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <future>
#include <sstream>
#include <thread>

#include "comm/health/address.h"
#include "support/fail.h"
#include "support/rank_list.h"

namespace fsdp::detail {
namespace {

using SteadyClock = std::chrono::steady_clock;

// The summaries of a complete session. Any other gives the number present, and names the absent.
constexpr const char* kOnOneHost = "all on one host";
constexpr const char* kOnSeveralHosts = "all on several hosts";

class Registration {
 public:
  Registration(Store store, int rank, int size)
      : store_(std::move(store)), rank_(rank), size_(size) {}

  // Returns true when all ranks are there.
  bool look() {
    const std::int64_t latest = store_->add("sessions", rank_ == 0 && number_ == 0 ? 1 : 0);
    if (latest != number_) {
      enter(latest);
    }
    if (place_ > 0 && rank_ == 0) {
      summary_ = summarize(session_->get_to_str("present"));
      session_->set("summary", summary_);
    } else if (place_ > 0 && session_->check({"summary"})) {
      summary_ = session_->get_to_str("summary");
    }
    return summary_ == kOnOneHost || summary_ == kOnSeveralHosts;
  }

  [[nodiscard]] Rendezvous result() const {
    return {.store = session_, .single_host = summary_ == kOnOneHost};
  }

  [[nodiscard]] std::string who_is_absent() const {
    if (number_ != 0 && place_ == 0) {
      return fmt::format("rank 0 did not arrive, or another process is rank {} too", rank_);
    }
    std::istringstream words(summary_);
    std::int64_t present = 0;
    std::string absent;
    std::getline(words >> present >> std::ws, absent);
    // A summary that lacks this rank is an earlier attempt's.
    return (place_ > 0 && present >= place_ ? absent : "rank 0") + " did not arrive";
  }

 private:
  void enter(std::int64_t number) {
    number_ = number;
    place_ = 0;
    summary_.clear();
    session_ = c10::make_intrusive<c10d::PrefixStore>(std::to_string(number), store_);
    if (session_->add(fmt::format("rank-{}", rank_), 1) == 1) {
      const std::string line = fmt::format("{} {}\n", rank_, network_identity());
      session_->append("present", {line.begin(), line.end()});
      place_ = session_->add("count", 1);
    }
  }

  [[nodiscard]] std::string summarize(const std::string& present) const {
    std::vector<std::string> networks(size_);
    std::istringstream lines(present);
    std::string network;
    for (int rank = 0; lines >> rank >> network;) {
      if (rank < size_) {
        networks[rank] = network;
      }
    }
    std::vector<int> absent;
    for (int rank = 0; rank < size_; ++rank) {
      if (networks[rank].empty()) {
        absent.push_back(rank);
      }
    }
    if (absent.empty()) {
      return std::ranges::count(networks, networks[0]) == size_ ? kOnOneHost : kOnSeveralHosts;
    }
    return fmt::format("{} {}", size_ - absent.size(), describe_ranks(absent));
  }

  Store store_;
  int rank_;
  int size_;
  std::int64_t number_ = 0;
  Store session_;
  std::int64_t place_ = 0;  // In the order of arrival, from 1. It is 0 until it has registered.
  std::string summary_;
};

}  // namespace

Rendezvous rendezvous(const Store& store, int rank, int size, Deadline deadline) {
  using std::chrono::milliseconds;
  Registration registration(store, rank, size);
  const SteadyClock::time_point start = SteadyClock::now();
  try {
    while (SteadyClock::now() < deadline) {
      if (registration.look()) {
        return registration.result();
      }
      // Looking less and less often spares the store while a large job trickles in.
      std::this_thread::sleep_for(std::clamp<SteadyClock::duration>(
          (SteadyClock::now() - start) / 20, milliseconds(1), milliseconds(250)));
    }
  } catch (const std::exception& error) {
    // Its server may only have been the first to reach the deadline.
    throw CommError(fmt::format("{} before the store closed ({})", registration.who_is_absent(),
                                reason_of(error)));
  }
  throw CommError(registration.who_is_absent() + " within the timeout");
}

void within(Deadline deadline, const std::string& server, std::function<void()> work) {
  constexpr std::chrono::milliseconds kMoment(500);
  constexpr std::chrono::milliseconds kGlance(100);
  std::packaged_task<void()> task(std::move(work));
  std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  interpreter().block([&] {
    while (done.wait_for(kGlance) != std::future_status::ready) {
      interpreter().check_interrupt();
      if (SteadyClock::now() > deadline + kMoment) {
        throw CommError(server + " did not answer within the timeout");
      }
    }
  });
  done.get();
}

}  // namespace fsdp::detail

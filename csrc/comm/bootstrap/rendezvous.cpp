// Rank 0 opens a *session* with a new number. Each rank registers in the latest one, and rank 0
// says when all have. If a rank finds its number registered already, the session is an earlier
// attempt's.

#include "comm/bootstrap/rendezvous.h"

#include <fmt/format.h>
#include <fsdp/error.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <future>
#include <map>
#include <sstream>
#include <thread>

#include "comm/health/address.h"
#include "support/fail.h"
#include "support/rank_list.h"

namespace fsdp::detail {
namespace {

using SteadyClock = std::chrono::steady_clock;

class Registration {
 public:
  Registration(Store store, int rank, int size)
      : store_(std::move(store)), rank_(rank), size_(size) {}

  // Returns true when all ranks are there.
  bool look() {
    const std::int64_t latest = store_->add("sessions", rank_ == 0 && number_ == 0 ? 1 : 0);
    if (latest != number_) {
      number_ = latest;
      networks_.clear();
      session_ = c10::make_intrusive<c10d::PrefixStore>(std::to_string(latest), store_);
      is_registered_ = session_->add(fmt::format("rank-{}", rank_), 1) == 1;
      if (const std::string line = fmt::format("{} {}\n", rank_, network_identity());
          is_registered_) {
        session_->append("present", {line.begin(), line.end()});
      }
    }
    if (!is_registered_) {
      return false;
    }
    const bool complete = session_->check({"complete"});
    std::istringstream lines(session_->get_to_str("present"));
    for (int rank = 0; lines >> rank;) {
      lines >> networks_[rank];
    }
    if (rank_ == 0 && absent().empty()) {
      session_->set("complete", "yes");
      return true;
    }
    return complete;
  }

  [[nodiscard]] Rendezvous result() const {
    const auto is_here = [&](const auto& entry) { return entry.second == networks_.at(rank_); };
    return {.store = session_, .single_host = std::ranges::all_of(networks_, is_here)};
  }

  [[nodiscard]] std::string who_is_absent() const {
    if (number_ != 0 && !is_registered_) {
      return fmt::format("rank 0 did not arrive, or another process is rank {} too", rank_);
    }
    const std::vector<int> ranks = is_registered_ ? absent() : std::vector<int>();
    return describe_ranks(ranks.empty() ? std::vector{0} : ranks) + " did not arrive";
  }

 private:
  [[nodiscard]] std::vector<int> absent() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < size_; ++rank) {
      if (!networks_.contains(rank)) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  }

  Store store_;
  int rank_;
  int size_;
  std::int64_t number_ = 0;
  Store session_;
  bool is_registered_ = false;
  std::map<int, std::string> networks_;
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

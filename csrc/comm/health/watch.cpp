#include "comm/health/watch.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <random>
#include <sstream>

#include "comm/health/address.h"

namespace fsdp::detail {
namespace {

using Duration = Watch::Duration;

// After a rank has gone, the others may yet finish a collective, or find their own errors.
constexpr Duration kGrace{1000};

// How long an error waits for the news that explains it.
constexpr Duration kTimeForNews{1000};

// A program that doesn't come back for its error may be stuck, as in a wait for its GPU.
constexpr Duration kTimeToCollect{3000};

// Signals are for the program's own threads.
std::thread thread_without_signals(const std::function<void()>& work) {
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread thread(work);
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return thread;
}

}  // namespace

Watch::Watch(int rank, Duration timeout, const std::string& remote, const Exchange& exchange)
    : rank_(rank), timeout_(timeout) {
  shared_report_.report().rank = rank;
  shared_report_.report().doing.assign("starting");
  meet_peers(remote, exchange);
  if (links_) {
    links_->send(shared_report_.report(), /*vital=*/true);
    thread_ = thread_without_signals([this] { run(); });
    add_process_listener(*this);
  }
}

Watch::~Watch() {
  dismiss();
  if (thread_.joinable()) {  // In a forked child, which has no such thread.
    thread_.detach();
  }
}

void Watch::meet_peers(const std::string& remote, const Exchange& exchange) {
  const std::vector<std::string> networks = exchange(network_identity());
  const auto size = static_cast<int>(networks.size());
  peers_.resize(size);
  if (size == 1) {
    return;
  }
  const bool one_host = std::ranges::count(networks, networks[0]) == size;
  const std::string own_address = one_host ? kLoopback : outward_address(remote);
  links_ = std::make_unique<Links>(own_address, size - 1 - rank_);
  std::random_device random;
  const auto places =
      exchange(fmt::format("{} {} {} {}", std::uniform_int_distribution<std::uint64_t>()(random),
                           own_address, links_->port(), shared_report_.locator()));
  for (int rank = 0; rank < size; ++rank) {
    std::uint64_t token = 0;
    std::uint16_t port = 0;
    std::string address;
    std::string locator;
    std::istringstream(places[rank]) >> token >> address >> port >> locator;
    if (rank == 0) {
      shared_report_.report().token = token;
    }
    if (rank < rank_) {
      links_->connect(rank, address, port);
    }
    if (rank != rank_ && networks[rank] == networks[rank_]) {
      peers_[rank].shared_report = SharedReport::view_of(locator);
    }
  }
}

void Watch::stop(Fate fate, const std::string& reason) {
  std::unique_lock lock(mutex_);
  if (std::exchange(stopping_, true)) {
    return;
  }
  announce(fate, reason);
  links_->wake();
  lock.unlock();
  thread_.join();
}

void Watch::note_exit(int status) {
  // The program's error may be that of a collective of its own, which names nobody.
  if (const std::scoped_lock lock(mutex_); status != 0 && (bad_news_at_ || diagnosis_)) {
    print_diagnosis();
  }
  stop(status == 0 ? Fate::Left : Fate::Exited, "has exited with status " + std::to_string(status));
}

void Watch::tell_the_user() {
  if (const std::scoped_lock lock(mutex_); !finished_) {
    print_diagnosis();
  }
}

void Watch::note_finished() {
  const std::scoped_lock lock(mutex_);
  finished_ = true;
}

void Watch::after_fork(bool in_child) {
  if (in_child) {  // It must not speak for the rank.
    links_->disown();
    shared_report_.disown();
  }
  mutex_.unlock();
}

void Watch::dismiss() {
  if (remove_process_listener(*this)) {
    stop(Fate::Left, "has left the world");
  }
}

void Watch::on_trip(std::function<void()> break_waits) {
  const std::scoped_lock lock(mutex_);
  break_waits_.push_back(std::move(break_waits));
}

void Watch::note(std::int64_t step, std::string_view doing) {
  const std::scoped_lock lock(mutex_);
  if (Report& own = shared_report_.report(); own.fate == Fate::Alive) {
    own.step = step;
    own.doing.assign(doing);
    moved_ = true;
  }
}

Watch::Wait::Wait(Watch* watch) : watch_(watch) {
  if (watch_ != nullptr) {
    watch_->count_wait(1);
  }
}

Watch::Wait::~Wait() {
  if (watch_ != nullptr) {
    watch_->count_wait(-1);
  }
}

void Watch::count_wait(int change) {
  const std::scoped_lock lock(mutex_);
  waits_ += change;
  // A wait that throws stays on record, so that no report in between makes this rank look busy.
  const bool threw = change < 0 && std::uncaught_exceptions() > 0;
  if (Report& own = shared_report_.report(); own.fate == Fate::Alive && !threw) {
    own.waiting = waits_ > 0;
    moved_ = true;
  }
}

std::string Watch::explain(const std::string& reason, bool for_want_of_peers) {
  std::unique_lock lock(mutex_);
  told_ = true;
  if (!links_) {
    return reason;
  }
  announce(for_want_of_peers ? Fate::GaveUp : Fate::Failed, reason);
  if (!for_want_of_peers) {
    return reason;
  }
  if (diagnosis_) {
    return *diagnosis_;
  }
  const bool timed_out = !moved_ && now_ - moved_at_ + (2 * period()) >= timeout_;
  if (!timed_out) {
    news_.wait_for(lock, kTimeForNews, [&] { return has_culprit(sightings()); });
  }
  const std::vector<Sighting> ranks = sightings();
  const std::string diagnosis = diagnose(ranks, rank_);
  if (timed_out) {
    return fmt::format("timed out after {} ms: {}", timeout_.count(), diagnosis);
  }
  return has_culprit(ranks) ? diagnosis : fmt::format("{}\n  {}", reason, diagnosis);
}

void Watch::announce(Fate fate, const std::string& reason) {
  if (Report& own = shared_report_.report(); own.fate == Fate::Alive) {
    const bool tired = finished_ && fate == Fate::GaveUp;
    own.reason.assign(tired ? "has finished, and no longer waits" : reason);
    own.fate = tired ? Fate::Left : fate;
    links_->send(own, /*vital=*/true);
  }
}

// A rank sends at most 500 reports a second.
Duration Watch::period() const {
  return std::max(Duration(200), Duration(2 * peers_.size()));
}

void Watch::run() {
  using Clock = std::chrono::steady_clock;
  const Links::Listener listener{.heard = [this](const Report& report) { hear(report); },
                                 .lost = [this](int rank) { lose(rank); }};
  for (Clock::time_point last = Clock::now();;) {
    const auto patience = std::chrono::ceil<Duration>(last + period() - Clock::now());
    const std::vector<int> sockets = links_->await(std::max(patience, Duration()));
    std::unique_lock lock(mutex_);
    if (stopping_) {
      return;
    }
    for (const int socket : sockets) {
      links_->receive(socket, shared_report_.report(), listener);
    }
    if (const Clock::time_point now = Clock::now(); now - last >= period()) {
      now_ += std::min(std::chrono::round<Duration>(now - std::exchange(last, now)), 2 * period());
      tick(lock);
    }
    news_.notify_all();
  }
}

void Watch::hear(const Report& report) {
  Peer& peer = peers_.at(report.rank);
  peer.report = report;
  peer.heard_at = now_;
  if (report.fate != Fate::Alive && report.fate != Fate::Left) {
    bad_news_at_ = bad_news_at_.value_or(now_);
  }
}

// A link that never carried a report may have met a firewall, and says nothing of the rank.
void Watch::lose(int rank) {
  const Peer& peer = peers_[rank];
  if (peer.report) {
    Report last = peer.shared_report ? *peer.shared_report : *peer.report;
    last.fate = last.fate == Fate::Alive ? Fate::Died : last.fate;
    hear(last);
  }
}

void Watch::tick(std::unique_lock<std::mutex>& lock) {
  moved_at_ = std::exchange(moved_, false) ? now_ : moved_at_;
  shared_report_.report().still_ms = (now_ - moved_at_).count();
  links_->send(shared_report_.report(), /*vital=*/false);
  if (tripped_at_ && now_ - *tripped_at_ >= kTimeToCollect) {
    print_diagnosis();
  }
  // Also after this rank has had its error, since its GPU may still be waiting.
  if (tripped_at_ || !must_trip()) {
    return;
  }
  tripped_at_ = now_;
  diagnosis_ = diagnose(sightings(), rank_);
  if (!bad_news_at_) {
    diagnosis_ = fmt::format("timed out after {} ms: {}", timeout_.count(), *diagnosis_);
  }
  announce(Fate::GaveUp, "");
  const std::vector<std::function<void()>> break_waits = break_waits_;
  lock.unlock();
  for (const auto& break_wait : break_waits) {
    break_wait();
  }
}

// A wait may have begun up to a period before `moved_at_`.
bool Watch::must_trip() const {
  const auto is_long_silent = [&](const Peer& peer) {
    return peer.report && peer.report->fate == Fate::Alive &&
           now_ - peer.heard_at >= std::max(timeout_, 5 * period());
  };
  return (bad_news_at_ && now_ - *bad_news_at_ >= kGrace) ||
         (waits_ > 0 && now_ - moved_at_ >= timeout_) ||
         std::ranges::any_of(peers_, is_long_silent);
}

std::vector<Sighting> Watch::sightings() const {
  std::vector<Sighting> ranks;
  for (const Peer& peer : peers_) {
    Sighting& sighting = ranks.emplace_back(Sighting{.report = peer.report});
    if (peer.report && peer.report->fate == Fate::Alive && now_ - peer.heard_at >= 4 * period()) {
      sighting = {.report = peer.shared_report ? *peer.shared_report : *peer.report,
                  .silence = now_ - peer.heard_at};
    }
  }
  return ranks;
}

void Watch::print_diagnosis() {
  if (!std::exchange(told_, true)) {
    std::cerr << fmt::format("libfsdp, rank {}: the job can't go on: {}\n", rank_,
                             diagnosis_.value_or(diagnose(sightings(), rank_)));
  }
}

}  // namespace fsdp::detail

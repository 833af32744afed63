#include "comm/health/watch.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <random>
#include <ranges>
#include <sstream>

#include "comm/health/address.h"
#include "support/neighbours.h"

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

Watch::Watch(int rank, int size, Duration timeout, const std::string& remote,
             const Exchange& exchange)
    : rank_(rank), timeout_(timeout), gossip_(rank, size, timeout) {
  shared_report_.report().rank = rank;
  shared_report_.report().doing.assign("starting");
  if (size > 1) {
    meet_peers(size, remote, exchange);
    send_reports(/*vital=*/true);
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

void Watch::meet_peers(int size, const std::string& remote, const Exchange& exchange) {
  const std::vector<std::string> networks = exchange(network_identity());
  const std::vector<int> neighbours = neighbours_of(rank_, size);
  const bool one_host = std::ranges::count(networks, networks[0]) == size;
  const std::string own_address = one_host ? kLoopback : outward_address(remote);
  links_ = std::make_unique<Links>(
      own_address, std::ranges::count_if(neighbours, [&](int rank) { return rank > rank_; }));
  std::random_device random;
  const auto places =
      exchange(fmt::format("{} {} {} {}", std::uniform_int_distribution<std::uint64_t>()(random),
                           own_address, links_->port(), shared_report_.locator()));
  std::istringstream(places[0]) >> shared_report_.report().token;
  for (const int rank : neighbours) {
    std::uint64_t token = 0;
    std::uint16_t port = 0;
    std::string address;
    std::string locator;
    std::istringstream(places[rank]) >> token >> address >> port >> locator;
    if (rank < rank_) {
      links_->connect(rank, address, port);
    }
    if (networks[rank] == networks[rank_]) {
      gossip_.share(rank, SharedReport::view_of(locator));
    }
  }
}

void Watch::stop(Fate fate, const std::string& reason) {
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(stopping_, true)) {
      return;
    }
    set_fate(fate, reason);
  }
  send_reports(/*vital=*/true);
  links_->wake();
  thread_.join();
}

void Watch::note_exit(int status) {
  // The program's error may be that of a collective of its own, which names nobody.
  if (const std::scoped_lock lock(mutex_); status != 0 && (gossip_.bad_news_at() || diagnosis_)) {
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

void Watch::before_fork() {
  links_mutex_.lock();
  mutex_.lock();
}

void Watch::after_fork(bool in_child) {
  if (in_child) {  // It must not speak for the rank.
    links_->disown();
    shared_report_.disown();
  }
  mutex_.unlock();
  links_mutex_.unlock();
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
  set_fate(for_want_of_peers ? Fate::GaveUp : Fate::Failed, reason);
  lock.unlock();
  send_reports(/*vital=*/true);
  lock.lock();
  if (!for_want_of_peers) {
    return reason;
  }
  if (diagnosis_) {
    return *diagnosis_;
  }
  const bool timed_out = !moved_ && gossip_.now() - moved_at_ + (2 * Gossip::kPeriod) >= timeout_;
  if (!timed_out) {
    news_.wait_for(lock, kTimeForNews, [&] { return has_culprit(gossip_.sightings()); });
  }
  const Sightings ranks = gossip_.sightings();
  const std::string diagnosis = diagnose(ranks);
  if (timed_out) {
    return fmt::format("timed out after {} ms: {}", timeout_.count(), diagnosis);
  }
  return has_culprit(ranks) ? diagnosis : fmt::format("{}\n  {}", reason, diagnosis);
}

void Watch::set_fate(Fate fate, const std::string& reason) {
  if (Report& own = shared_report_.report(); own.fate == Fate::Alive) {
    const bool tired = finished_ && fate == Fate::GaveUp;
    own.reason.assign(tired ? "has finished, and no longer waits" : reason);
    own.fate = tired ? Fate::Left : fate;
  }
}

void Watch::send_reports(bool vital) {
  const std::scoped_lock sending(links_mutex_);
  std::unique_lock lock(mutex_);
  std::vector<Report> reports = gossip_.rumours();
  reports.insert(reports.begin(), shared_report_.report());
  lock.unlock();
  links_->send(reports, vital);
}

void Watch::run() {
  using Clock = std::chrono::steady_clock;
  for (Clock::time_point last = Clock::now();;) {
    const auto patience = std::chrono::ceil<Duration>(last + Gossip::kPeriod - Clock::now());
    const std::vector<int> sockets = links_->await(std::max(patience, Duration()));
    if (const std::scoped_lock lock(mutex_); stopping_) {
      return;
    }
    listen(sockets);
    if (const Clock::time_point now = Clock::now(); now - last >= Gossip::kPeriod) {
      tick(std::min(std::chrono::round<Duration>(now - std::exchange(last, now)),
                    2 * Gossip::kPeriod));
    }
    news_.notify_all();
  }
}

void Watch::listen(const std::vector<int>& sockets) {
  bool is_urgent = false;
  for (const int socket : sockets) {
    const std::scoped_lock receiving(links_mutex_);
    const Links::News news = links_->receive(socket, shared_report_.report().token);
    const std::scoped_lock lock(mutex_);
    if (news.report) {
      gossip_.hear(*news.report);
    } else if (news.lost_rank) {
      gossip_.lose(*news.lost_rank);
    }
    is_urgent |= gossip_.take_urgency();
  }
  if (is_urgent) {
    send_reports(/*vital=*/true);
  }
}

void Watch::tick(Duration elapsed) {
  std::unique_lock lock(mutex_);
  gossip_.let_pass(elapsed);
  const Duration now = gossip_.now();
  moved_at_ = std::exchange(moved_, false) ? now : moved_at_;
  shared_report_.report().still_ms = (now - moved_at_).count();
  if (tripped_at_ && now - *tripped_at_ >= kTimeToCollect) {
    print_diagnosis();
  }
  // Also after this rank has had its error, since its GPU may still be waiting.
  const bool trips = !tripped_at_ && must_trip();
  std::vector<std::function<void()>> break_waits;
  if (trips) {
    tripped_at_ = now;
    diagnosis_ = diagnose(gossip_.sightings());
    if (!gossip_.bad_news_at()) {
      diagnosis_ = fmt::format("timed out after {} ms: {}", timeout_.count(), *diagnosis_);
    }
    set_fate(Fate::GaveUp, "");
    break_waits = break_waits_;
  }
  lock.unlock();
  send_reports(/*vital=*/trips);
  for (const auto& break_wait : break_waits) {
    break_wait();
  }
}

// A wait may have begun up to a period before `moved_at_`.
bool Watch::must_trip() const {
  const auto is_long_silent = [&](const Sighting& sighting) {
    return sighting.silence >= std::max(timeout_, 5 * Gossip::kPeriod);
  };
  const std::optional<Duration> bad_news_at = gossip_.bad_news_at();
  const Sightings ranks = gossip_.sightings();
  return (bad_news_at && gossip_.now() - *bad_news_at >= kGrace) ||
         (waits_ > 0 && gossip_.now() - moved_at_ >= timeout_) ||
         std::ranges::any_of(std::views::values(ranks), is_long_silent);
}

void Watch::print_diagnosis() {
  if (!std::exchange(told_, true)) {
    std::cerr << fmt::format("libfsdp, rank {}: the job can't go on: {}\n", rank_,
                             diagnosis_.value_or(diagnose(gossip_.sightings())));
  }
}

}  // namespace fsdp::detail

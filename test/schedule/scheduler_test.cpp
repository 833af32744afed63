#include "schedule/scheduler.h"

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <numeric>
#include <random>
#include <ranges>
#include <set>

#include "support/scale.h"

namespace fsdp::detail {
namespace {

using Path = std::vector<UnitId>;

// Ranks without processes: each runs until it needs a vote, and then all vote.
class Job {
 public:
  struct Cost {
    int votes = 0;
    int gathers = 0;
    int reductions = 0;
  };

  Job(std::size_t ranks, std::vector<UnitPlan> plans) : ranks_(ranks), plans_(std::move(plans)) {
    for (Rank& rank : ranks_) {
      rank.scheduler.residency().set_budget(0);
      for (std::size_t unit = 0; unit < plans_.size(); ++unit) {
        rank.scheduler.residency().add(static_cast<UnitId>(unit), plans_[unit]);
      }
    }
  }

  // Each rank goes through its log and then to a meeting, which may release all.
  Cost run(const std::vector<EventLog>& logs, bool release = true) {
    Cost cost;
    std::vector<std::size_t> done(ranks_.size());
    for (bool met = false; !met; ++cost.votes) {
      std::vector<Ballot> ballots(ranks_.size());
      for (std::size_t r = 0; r < ranks_.size(); ++r) {
        ballots[r] = advance(ranks_[r], logs[r], done[r]);
      }
      met = vote(ballots);
    }
    for (Rank& rank : ranks_) {
      Actions actions;
      if (release) {
        rank.scheduler.residency().release_all(actions);
      }
      perform(rank, actions);
    }
    for (const Action action : ranks_[0].log) {
      cost.gathers += action.kind == Action::Kind::Gather ? 1 : 0;
      cost.reductions += action.kind == Action::Kind::Reduce ? 1 : 0;
    }
    std::ranges::for_each(ranks_, [](Rank& rank) { rank.log.clear(); });
    return cost;
  }

  Cost run_alike(const EventLog& log) { return run(std::vector(ranks_.size(), log)); }

  std::int64_t peak_bytes = 0;  // Of the units that reshard after forward.

 private:
  struct Rank {
    Scheduler scheduler;
    Actions log;
    std::set<UnitId> resident;
  };

  static void expect(bool holds, const char* what) {
    if (!holds) {
      FAIL(what);
    }
  }

  void perform(Rank& rank, const Actions& actions) {
    for (const Action action : actions) {
      rank.log.push_back(action);
      if (action.kind == Action::Kind::Gather) {
        expect(rank.resident.insert(action.unit).second, "a resident unit was gathered");
      } else if (action.kind == Action::Kind::Release) {
        expect(rank.resident.erase(action.unit) == 1, "an absent unit was released");
      }
      std::int64_t bytes = 0;
      for (const UnitId unit : rank.resident) {
        bytes += plans_[unit].reshard_after_forward ? plans_[unit].bytes : 0;
      }
      peak_bytes = std::max(peak_bytes, bytes);
    }
  }

  Ballot advance(Rank& rank, const EventLog& log, std::size_t& done) {
    for (; done < log.size(); ++done) {
      const Event event = log[done];
      Actions actions;
      const bool served = rank.scheduler.request(event, actions);
      perform(rank, actions);
      if (!served) {
        return rank.scheduler.ballot(event);
      }
      if (event.need == Need::Reduce || event.need == Need::Scatter) {
        const auto kind = event.need == Need::Reduce ? Action::Kind::Reduce : Action::Kind::Scatter;
        expect(!actions.empty() && actions.back() == Action{kind, event.unit},
               "a reduction was not issued");
      } else {
        expect(rank.resident.contains(event.unit) == event.is_use(), "a request was not met");
      }
    }
    Actions actions;
    rank.scheduler.play_out(actions);
    perform(rank, actions);
    return rank.scheduler.ballot(std::nullopt);
  }

  bool vote(const std::vector<Ballot>& ballots) {
    std::vector<EventLog> logs;
    for (const Rank& rank : ranks_) {
      expect(rank.log == ranks_[0].log, "two ranks came to a vote by different actions");
      // A dry run on a copy collects what the rank would send.
      Scheduler(rank.scheduler).tally(ballots, [&](const EventLog& own) {
        logs.push_back(own);
        return std::vector<EventLog>();
      });
    }
    expect(logs.empty() || logs.size() == ranks_.size(), "only some ranks exchange logs");
    bool met = true;
    for (Rank& rank : ranks_) {
      met = rank.scheduler.tally(ballots, [&](const EventLog&) { return logs; });
    }
    return met;
  }

  std::vector<Rank> ranks_;
  std::vector<UnitPlan> plans_;
};

EventLog uses(Need need, const Path& path) {
  EventLog log;
  for (const UnitId unit : path) {
    log.push_back({need, unit});
  }
  return log;
}

EventLog training_step(const Path& path) {
  EventLog log = uses(Need::Forward, path);
  for (const UnitId unit : std::views::reverse(path)) {
    log.insert(log.end(), {{Need::Backward, unit}, {Need::Reduce, unit}});
  }
  return log;
}

Path straight(int units, int laps = 1) {
  Path path;
  for (int i = 0; i < units * laps; ++i) {
    path.push_back(i % units);
  }
  return path;
}

EventLog random_log(std::mt19937& random, std::size_t units) {
  Path path(random() % 12);
  std::ranges::generate(path, [&] { return static_cast<UnitId>(random() % units); });
  const auto style = random() % 4;
  EventLog log = style == 0 ? uses(Need::Infer, path) : training_step(path);
  for (Event& event : log) {
    event.need = style == 1 ? static_cast<Need>(random() % 6) : event.need;
  }
  return log;
}

TEST_CASE("random programs give every rank the same actions, within the budget", "[random]") {
  const int seed = GENERATE(range(0, test::seeds_or(150)));
  CAPTURE(seed);
  std::mt19937 random(seed);
  std::vector<UnitPlan> plans(1 + (random() % 9));
  for (UnitPlan& plan : plans) {
    plan = {.bytes = static_cast<std::int64_t>(random() % 100),
            .reshard_after_forward = random() % 5 != 0};
  }
  std::vector<EventLog> logs(seed % 30 == 0 ? 64 : 1 + (random() % (seed % 10 == 0 ? 64 : 6)));
  Job job(logs.size(), plans);
  for (int step = 0; step < 12; ++step) {
    const EventLog common = random_log(random, plans.size());
    for (EventLog& log : logs) {
      const auto change = random() % 4;
      log = change == 0 ? random_log(random, plans.size()) : log;
      log = change == 1 ? common : log;
    }
    job.run(logs, /*release=*/random() % 4 != 0);
  }
  REQUIRE(job.peak_bytes <= std::ranges::max(plans, {}, &UnitPlan::bytes).bytes * 9 / 4);
}

TEST_CASE("ranks that repeat their own paths need two votes from the second step on") {
  std::mt19937 random(GENERATE(range(0, 50)));
  std::vector<EventLog> logs(1 + (random() % 8));
  Job job(logs.size(), std::vector<UnitPlan>(9, {.bytes = 1}));
  for (int change = 0; change < 3; ++change) {
    for (EventLog& log : logs) {
      Path path(1 + (random() % 10));
      std::ranges::generate(path, [&] { return static_cast<UnitId>(random() % 9); });
      log = training_step(path);
    }
    job.run(logs);
    REQUIRE(job.run(logs).votes == 2);
  }
}

TEST_CASE("a unit that is used between all others stays, as the one that is needed soonest") {
  std::vector<UnitPlan> plans(7, {.bytes = 100});
  plans[6].bytes = 10;
  Job job(2, plans);
  const EventLog log = uses(Need::Forward, {6, 0, 6, 1, 6, 2, 6, 3, 6, 4, 6, 5});
  job.run_alike(log);
  REQUIRE(job.run_alike(log).gathers == 7);
}

TEST_CASE("steps that alternate are each predicted") {
  Job job(3, std::vector<UnitPlan>(8, {.bytes = 1}));
  const EventLog first = training_step({0, 1, 2, 3});
  const EventLog second = training_step({0, 4, 5, 6, 7});
  for (int warm_up = 0; warm_up < 2; ++warm_up) {
    job.run_alike(first);
    job.run_alike(second);
  }
  REQUIRE(job.run_alike(first).reductions == 4);
  REQUIRE(job.run_alike(second).votes == 2);
}

TEST_CASE("paths that keep changing get a route that holds them all, until they settle") {
  constexpr int kLayers = 4;
  constexpr int kExperts = 4;
  std::mt19937 random(GENERATE(range(0, 5)));
  std::vector<EventLog> logs(3);
  Job job(logs.size(), std::vector<UnitPlan>(1 + (kLayers * kExperts), {.bytes = 1}));
  int late_votes = 0;
  for (int step = 0; step < 30; ++step) {
    for (EventLog& log : logs) {
      Path path{0};
      for (int layer = 0; layer < kLayers; ++layer) {
        path.push_back(1 + (layer * kExperts) + static_cast<int>(random() % kExperts));
      }
      log = training_step(path);
    }
    const int votes = job.run(logs).votes;
    late_votes += step < 20 ? 0 : votes;
  }
  REQUIRE(late_votes == 10 * 2);

  std::ranges::fill(logs, logs[0]);
  for (int step = 0; step < 4; ++step) {
    job.run(logs);
  }
  const Job::Cost settled = job.run(logs);
  REQUIRE(settled.votes == 2);
  REQUIRE(settled.reductions == 1 + kLayers);
}

TEST_CASE("a long inference loop takes a vote a lap and no reductions") {
  Job job(2, std::vector<UnitPlan>(8, {.bytes = 1}));
  job.run_alike(training_step(straight(8)));
  const Job::Cost cost = job.run_alike(uses(Need::Infer, straight(8, 3000)));
  REQUIRE(cost.reductions == 0);
  REQUIRE(cost.gathers == 8 * 3000);
  REQUIRE(cost.votes <= 3000 + 8);
}

TEST_CASE("a loop that outgrows the log is not learned") {
  Job job(1, std::vector<UnitPlan>(2, {.bytes = 1}));
  job.run_alike(uses(Need::Forward, straight(2, Scheduler::kMaxEvents)));
  REQUIRE(job.run_alike(uses(Need::Forward, {0})).gathers == 1);
}

TEST_CASE("a step over ten thousand units is learned") {
  Job job(1, std::vector<UnitPlan>(10'000, {.bytes = 1}));
  job.run_alike(training_step(straight(10'000)));
  REQUIRE(job.run_alike(training_step(straight(10'000))).votes == 2);
}

TEST_CASE("merged logs share what they have in common") {
  const std::vector logs{uses(Need::Forward, {0, 1, 3, 4}), uses(Need::Forward, {0, 2, 3, 5, 4}),
                         uses(Need::Forward, {2, 4})};
  REQUIRE(merge_logs(logs) == uses(Need::Forward, {0, 1, 2, 3, 5, 4}));
}

}  // namespace
}  // namespace fsdp::detail

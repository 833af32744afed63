#include "comm/health/diagnosis.h"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <numeric>
#include <vector>

#include "support/rank_list.h"

namespace fsdp::detail {
namespace {

Sighting seen(Fate fate, bool waiting = true, const std::string& reason = "") {
  Report report;
  report.fate = fate;
  report.waiting = waiting;
  report.step = 7;
  report.still_ms = 4000;
  report.doing.assign("gathering unit A");
  report.reason.assign(reason);
  return {.report = report};
}

// As rank 0 has them.
Sightings others_of(const std::vector<Sighting>& ranks) {
  Sightings others;
  for (int rank = 1; rank < std::ssize(ranks); ++rank) {
    others[rank] = ranks[rank];
  }
  return others;
}

TEST_CASE("a diagnosis names the ranks that are gone, and not those that only gave up") {
  std::vector ranks{seen(Fate::GaveUp), seen(Fate::Failed, false, "its hook threw"),
                    seen(Fate::GaveUp), seen(Fate::Alive, false), seen(Fate::Died)};
  ranks[2].silence = std::chrono::seconds(3);
  REQUIRE(has_culprit(others_of(ranks)));
  REQUIRE(diagnose(others_of(ranks)) ==
          "rank 4 has died; it was last in step 7, gathering unit A\n"
          "  rank 1 failed in step 7, gathering unit A: its hook threw");
}

TEST_CASE("with nobody gone, a diagnosis says where each rank is, the busy ones first") {
  const std::vector ranks{seen(Fate::GaveUp), seen(Fate::Alive), Sighting(),
                          seen(Fate::Alive, false)};
  REQUIRE_FALSE(has_culprit(others_of(ranks)));
  REQUIRE_THAT(diagnose(others_of(ranks)),
               Catch::Matchers::StartsWith("rank 3 has been busy elsewhere for 4.0 s") &&
                   Catch::Matchers::EndsWith("\n  rank 2 has never been in touch"
                                             "\n  rank 1 is in step 7, gathering unit A"));
}

TEST_CASE("messages stay short on many ranks, and for long lines") {
  REQUIRE_THAT(diagnose(others_of(std::vector(4096, seen(Fate::Died)))),
               Catch::Matchers::EndsWith("\n  and 4087 more"));
  REQUIRE(
      seen(Fate::Failed, false, std::string(999, 'x')).report.value_or(Report()).reason.text() ==
      std::string(255, 'x'));
  REQUIRE(describe_ranks({2}) == "rank 2");
  REQUIRE(describe_ranks({0, 1, 2, 3, 7}) == "ranks 0-3, 7");
  std::vector<int> even(100, 2);
  std::partial_sum(even.begin(), even.end(), even.begin());
  REQUIRE_THAT(describe_ranks(even), Catch::Matchers::EndsWith("22, 24 and 88 more"));
}

}  // namespace
}  // namespace fsdp::detail

#include "support/checks.h"

namespace fsdp::test {

void require_refusal(const std::function<void()>& work,
                     std::initializer_list<std::string> phrases) {
  try {
    work();
  } catch (const UsageError& error) {
    for (const std::string& phrase : phrases) {
      REQUIRE_THAT(error.what(), ContainsSubstring(phrase));
    }
    return;
  }
  FAIL("nothing was refused; expected: " << *phrases.begin());
}

void require_disagreement(const std::function<void()>& work,
                          std::initializer_list<std::string> phrases) {
  if (ranks() == 1) {
    REQUIRE_NOTHROW(work());
  } else {
    require_refusal(work, phrases);
  }
}

Stats cost_of(const std::function<void()>& work) {
  world().reset_peak_stats();
  const Stats before = world().stats();
  work();
  Stats after = world().stats();
  for (const auto count : {&Stats::gathers, &Stats::reductions, &Stats::all_reduces, &Stats::votes,
                           &Stats::allocations, &Stats::prefetch_hits, &Stats::prefetch_misses,
                           &Stats::all_gather_bytes, &Stats::reduce_scatter_bytes,
                           &Stats::all_reduce_bytes, &Stats::all_to_all_bytes}) {
    after.*count -= before.*count;
  }
  return after;
}

void require_steady_buffers(const Stats& step, ModuleRef model) {
  if (device().is_cpu()) {
    REQUIRE(step.allocations == 0);
  } else {
    collectives::barrier(world());  // For results of earlier cases that nobody has read.
    REQUIRE(memory_report(model).current.pool == 0);
  }
}

std::vector<Mesh> all_meshes() {
  std::vector<Mesh> meshes;
  for (int shards = 1; shards <= ranks(); ++shards) {
    if (ranks() % shards == 0) {
      meshes.push_back({.replicate = ranks() / shards, .shard = shards});
    }
  }
  return meshes;
}

}  // namespace fsdp::test

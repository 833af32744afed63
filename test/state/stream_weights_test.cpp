#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "support/saved.h"

namespace fsdp::test {
namespace {

TEST_CASE("streamed weights are the state dict's, and stay as they were", "[stream_weights]") {
  const Mesh mesh = GENERATE(from_range(all_meshes()));
  const auto dtype = GENERATE(std::optional<at::ScalarType>(), std::optional(at::kBFloat16));
  const bool is_offloaded = GENERATE(false, true);
  Awkward model;
  ShardOptions options{.mesh = mesh, .mp_policy = {.param_dtype = dtype}};
  options.offload_policy = is_offloaded ? std::optional(CPUOffloadPolicy()) : std::nullopt;
  shard_children(model, options);
  const StateDict expected = full_state_dict(model);
  std::map<std::string, Tensor> streamed;
  for (const auto& [name, tensor] : stream_weights(model, {.dtype = dtype})) {
    REQUIRE(streamed.emplace(name, tensor).second);
  }
  for (const Tensor& parameter : model.parameters()) {
    parameter.data().zero_();
  }
  REQUIRE(streamed.size() == expected.size());
  for (const auto& item : expected) {
    CAPTURE(item.key());
    const Tensor cast = dtype && item->is_floating_point() ? item->to(*dtype) : *item;
    REQUIRE(streamed.at(item.key()).dtype() == cast.dtype());
    REQUIRE(streamed.at(item.key()).equal(cast));
  }
}

TEST_CASE("a stream gathers one unit ahead, and may be left", "[stream_weights]") {
  Stack model(5, 64);
  shard_children(model);
  constexpr std::int64_t kUnitBytes = 65L * 64 * 2;
  WeightStream stream = stream_weights(model, {.dtype = at::kHalf});
  std::set<c10::weak_intrusive_ptr<c10::StorageImpl>> seen;
  for (std::int64_t weight = 0; weight < 5; ++weight) {
    const Stats cost = cost_of([&] {
      seen.insert(stream.next().value().second.storage().getWeakStorageImpl());
    });  // NOLINT(bugprone-unchecked-*)
    const bool starts_a_unit = ranks() > 1 && (weight == 0 || weight % 2 == 1);
    REQUIRE(cost.all_gather_bytes / kUnitBytes == (starts_a_unit ? 1 : 0));
    // A unit's memory may serve a later unit.
    REQUIRE(std::ranges::count_if(seen, [](const auto& each) { return !each.expired(); }) <= 2);
  }
  torch::optim::SGD optimizer = make_sgd(model);
  take_step(model, optimizer);
}

TEST_CASE("ranks that stream otherwise are told", "[stream_weights]") {
  Stack model(2);
  shard_children(model);
  require_disagreement(
      [&] { stream_weights(model, {.dtype = rank() == 0 ? at::kHalf : at::kFloat}); },
      {"calling stream_weights", "the dtype Half"});
  REQUIRE_THROWS_AS(stream_weights(model, {.dtype = at::kInt}), UsageError);
}

}  // namespace
}  // namespace fsdp::test

#include <catch2/generators/catch_generators.hpp>

#include "support/saved.h"

namespace fsdp::test {
namespace {

using Indices = std::vector<std::size_t>;

struct Numbers : torch::data::datasets::Dataset<Numbers, std::size_t> {
  std::size_t get(std::size_t index) override { return index; }
  [[nodiscard]] std::optional<std::size_t> size() const override { return 29; }
};

// The ranks' batches, end to end. They must have one size.
void append_joined(Indices& all, const Indices& own, const World& among = world()) {
  const std::vector<std::int64_t> values(own.begin(), own.end());
  for (const Tensor& index : collectives::all_gather(torch::tensor(values), among).unbind()) {
    all.push_back(index.item<std::int64_t>());
  }
}

Indices draw_epoch(Sampler& sampler, std::size_t batch_size, const World& among = world()) {
  Indices all;
  sampler.reset();
  while (const auto own = sampler.next(batch_size)) {
    append_joined(all, *own, among);
  }
  return all;
}

TEST_CASE("the ranks share each epoch, in equal batches and a new order", "[sampler]") {
  const std::size_t size = GENERATE(0, 1, 12, 29);
  const auto n = static_cast<std::size_t>(ranks());
  Sampler in_order(size, {.shuffle = false, .world = world()});
  Indices expected((size + n - 1) / n * n);
  std::ranges::generate(expected, [&, i = 0UL]() mutable { return i++ % size; });
  REQUIRE(draw_epoch(in_order, 4) == expected);

  Sampler shuffled(size, {.pad = false, .world = world()});
  const Indices first = draw_epoch(shuffled, 4);
  REQUIRE(shuffled.epoch() == 1);
  REQUIRE(std::set(first.begin(), first.end()).size() == size / n * n);
  REQUIRE(first.size() == size / n * n);
  REQUIRE((size < 12 || draw_epoch(shuffled, 4) != first));
}

TEST_CASE("a seed's order never changes, since checkpoints rely on it", "[sampler]") {
  Sampler sampler(12, {.seed = 7, .world = world()});
  REQUIRE(draw_epoch(sampler, 2) == Indices{8, 7, 0, 9, 1, 3, 11, 6, 4, 10, 5, 2});
}

TEST_CASE("a checkpoint restores the position, with workers and on other ranks", "[sampler]") {
  const auto workers = GENERATE(0, 2);
  const auto options = torch::data::DataLoaderOptions(2).workers(workers).drop_last(workers > 0);
  const SharedFolder folder;
  Stack model(1);
  shard(model);
  Sampler sampler(29, {.seed = 3, .world = world()});
  const auto loader = make_data_loader(Numbers(), sampler, options);
  Indices seen;
  std::vector<std::size_t> seen_at_save;
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (const Indices& own : *loader) {
      append_joined(seen, own);
      if (sampler.epoch() == 0 && seen.size() > 29 - (6 * own.size() * ranks())) {
        REQUIRE(sampler.position().samples == seen.size());
      }
      if (epoch == 1 && seen_at_save.empty()) {
        save_checkpoint(folder.path(), {.models = {{"", model}}, .samplers = {{"data", sampler}}});
        seen_at_save.push_back(seen.size());
      }
    }
    REQUIRE(sampler.position() == SamplerPosition{29, 3, epoch + 1UL, 0});
  }
  const Indices rest(seen.begin() + static_cast<std::ptrdiff_t>(seen_at_save[0]), seen.end());

  Sampler resumed(29, {.world = world()});
  const auto second = make_data_loader(Numbers(), resumed, options);
  load_checkpoint(folder.path(), {.models = {{"", model}}, .samplers = {{"data", resumed}}});
  REQUIRE(resumed.epoch() == 1);
  Indices after;
  for (const Indices& own : *second) {
    append_joined(after, own);
  }
  REQUIRE(after == rest);

  in_world_of(1, [&](const World& alone) {
    Sampler single(29, {.world = alone});
    load_checkpoint(folder.path(), {.models = {{"", Stack(1)}}, .samplers = {{"data", single}}});
    after = draw_epoch(single, 5, alone);
    REQUIRE(after.size() == 29UL - (2UL * ranks()));
    const auto common = static_cast<std::ptrdiff_t>(std::min(after.size(), rest.size()));
    REQUIRE(std::equal(after.begin(), after.begin() + common, rest.begin()));
  });
}

TEST_CASE("a sampler in LibTorch's own loader and archives, and its refusals", "[sampler]") {
  require_disagreement([] { Sampler(rank() == 0 ? 5 : 6, {.world = world()}); },
                       {"5 samples", "6 samples"});
  const SharedFolder folder;
  Stack model(1);
  shard(model);
  Sampler sampler(29, {.world = world()});
  const TrainingState state{.models = {{"", model}}, .samplers = {{"data", sampler}}};
  sampler.next(2);
  torch::serialize::OutputArchive out;
  sampler.save(out);
  std::stringstream bytes;
  out.save_to(bytes);
  save_checkpoint(folder / "good", state);
  if (rank() == 0) {
    sampler.next(2);
  }
  require_disagreement([&] { save_checkpoint(folder / "apart", state); },
                       {"sampler 'data'", "same batches"});
  torch::serialize::InputArchive in;
  in.load_from(bytes);
  sampler.load(in);
  REQUIRE(sampler.position().samples == 2UL * ranks());

  const auto loader = torch::data::make_data_loader(Numbers(), sampler, 2);
  REQUIRE(loader->begin()->size() == 2);
  require_refusal([&] { save_checkpoint(folder / "unknown", state); }, {"fsdp::make_data_loader"});

  Sampler other(30, {.world = world()});
  for (const auto& [name, message] :
       {std::pair("data", "has 30 samples"), {"more", "'sampler.more'"}}) {
    require_refusal(
        [&] {
          load_checkpoint(folder / "good", {.models = {{"", model}}, .samplers = {{name, other}}});
        },
        {message});
  }
}

}  // namespace
}  // namespace fsdp::test

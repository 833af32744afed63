#include <ATen/CPUGeneratorImpl.h>

#include <fstream>
#include <thread>

#include "support/saved.h"

namespace fsdp::test {
namespace {

using Names = std::vector<std::string>;

std::int64_t bytes_read_so_far() {
  std::string label;
  std::int64_t bytes = 0;
  std::ifstream("/proc/self/io") >> label >> bytes;
  REQUIRE(label == "rchar:");
  return bytes;
}

TEST_CASE("a checkpoint loads at any world size, mesh and wrapping", "[state][checkpoint]") {
  const SharedFolder folder;
  Awkward trained;
  shard_children(trained);
  torch::optim::AdamW optimizer(distinct_parameters(trained), 0.01);
  trained.train_steps(optimizer, 0, 2);
  const StateDict weights = full_state_dict(trained);
  const OptimizerStateDict moments = full_optimizer_state_dict(trained, optimizer);
  save_checkpoint(folder / "a", trained, optimizer);

  // Each loads what the one before it saved.
  int saved_ranks = ranks();
  const auto pass_on = [&](const ShardOptions& options, bool one_unit) {
    Awkward model(1);
    one_unit ? static_cast<void>(shard(model, options)) : shard_children(model, options);
    torch::optim::AdamW resumed(distinct_parameters(model));
    REQUIRE(load_checkpoint(folder / "a", model, resumed).saved_ranks == saved_ranks);
    require_same(full_state_dict(model), weights);
    require_same(full_optimizer_state_dict(model, resumed), moments);
    save_checkpoint(folder / "a", model, resumed);
  };
  for (const int size : {3, 1, 3, 2, 3, 4}) {
    if (size <= ranks()) {
      in_world_of(size, [&](const World& part) { pass_on({.world = part}, size != 3); });
      saved_ranks = size;
    }
  }
  for (const Mesh& mesh : all_meshes()) {
    pass_on({.mesh = mesh}, false);
    saved_ranks = ranks();
  }
  REQUIRE(entries_of(folder.path()) == Names{"a"});
  REQUIRE(std::ssize(entries_of(folder / "a")) == ranks() + 1);

  Awkward plain(2);
  load_checkpoint(folder / "a", plain);
  require_same(plain_state(plain), weights);
}

TEST_CASE("a save gathers nothing, and a load reads its own rows", "[state][checkpoint]") {
  const SharedFolder folder;
  constexpr std::int64_t kBytes = 24U << 20U;
  nn::Embedding model(kBytes / 4096, 1024);
  shard(model);
  for (const Mesh& mesh : all_meshes()) {
    nn::Sequential layers;
    for (int i = 0; i < ranks(); ++i) {
      layers->push_back(nn::Embedding(kBytes / 4096 / ranks(), 1024));
    }
    shard(layers, {.mesh = mesh});
    const Stats cost = cost_of([&] { save_checkpoint(folder / "a", layers); });
    REQUIRE(cost.all_gather_bytes + cost.allocations == 0);
    const auto own = fs::file_size(folder / "a" / c10::str("rank-0000", rank(), ".safetensors"));
    REQUIRE(std::abs(static_cast<std::int64_t>(own) - (kBytes / ranks())) < kBytes / 100);
  }
  in_world_of(1, [&](const World& part) {
    nn::Embedding whole(kBytes / 4096, 1024);
    shard(whole, {.world = part});
    save_checkpoint(folder / "b", whole);
  });
  const std::int64_t before = bytes_read_so_far();
  load_checkpoint(folder / "b", model);
  // Once to check, once to load, and a block at each end.
  REQUIRE(bytes_read_so_far() - before < (2 * kBytes / ranks()) + (1U << 20U));
}

TEST_CASE("one checkpoint holds several models and optimizers", "[state][checkpoint]") {
  struct Job {
    explicit Job(int seed) : generator(seed), average(seed + 1), teacher(seed + 2) {
      shard_children(generator);
      shard_children(average);
      shard_children(critic);
      std::vector<Tensor> both = distinct_parameters(generator);
      std::ranges::copy(critic.parameters(), std::back_inserter(both));
      joint = std::make_unique<torch::optim::Adam>(both);
      alone = std::make_unique<torch::optim::SGD>(make_sgd(critic));
    }

    TrainingState state() {
      return {.models = {{"generator", generator},
                         {"ema", average},
                         {"critic", critic},
                         {"teacher", teacher}},
              .optimizers = {{"joint", *joint}, {"alone", *alone}}};
    }

    void step(int number) {
      joint->zero_grad();
      (generator.loss(rank(), number) + critic.loss(rank(), number)).backward();
      joint->step();
      alone->step();
      update_ema(average, generator, 0.5);
    }

    Awkward generator;
    Awkward average;
    Awkward teacher;  // Plain.
    Stack critic{2};
    std::unique_ptr<torch::optim::Optimizer> joint;
    std::unique_ptr<torch::optim::Optimizer> alone;
  };
  const SharedFolder folder;
  Job unbroken(0);
  unbroken.step(0);
  save_checkpoint(folder / "a", unbroken.state());
  const StateDict average = full_state_dict(unbroken.average);
  unbroken.step(1);

  Job resumed(5);
  load_checkpoint(folder / "a", resumed.state());
  resumed.step(1);
  require_same(full_state_dict(resumed.average), full_state_dict(unbroken.average));
  require_same(full_state_dict(resumed.critic), full_state_dict(unbroken.critic));
  require_same(plain_state(resumed.teacher), plain_state(unbroken.teacher));

  load_checkpoint(folder / "a", {.models = {{"ema", resumed.generator}}});
  require_same(full_state_dict(resumed.generator), average);
  require_refusal([&] { load_checkpoint(folder / "a", resumed.generator); },
                  {"no model named ''", "'critic', 'ema', 'generator', 'teacher'"});
  require_refusal(
      [&] {
        save_checkpoint(folder / "b",
                        {.models = {{"", resumed.critic}, {"layer0", resumed.critic.layers[1]}}});
      },
      {"two tensors would be saved as 'layer0.weight'"});
  REQUIRE(entries_of(folder.path()) == Names{"a"});
}

TEST_CASE("the step and the program's values return exactly", "[state][checkpoint]") {
  const SharedFolder folder;
  Stack model(1);
  shard(model);
  const Values values{{"none", c10::IValue()},
                      {"flag", true},
                      {"large", std::numeric_limits<std::int64_t>::min()},
                      {"whole", 2.0},
                      {"third", 1.0 / 3},
                      {"best", std::numeric_limits<double>::infinity()},
                      {"text", "café \"\n"},
                      {"bytes", std::string("\xff\0\x80", 3)},
                      {"losses", std::vector<double>{1, 0.5}},
                      {"order", std::vector<std::int64_t>{}},
                      {"pair", std::tuple<std::int64_t, std::string>(1, "a")}};
  SaveOptions options{.step = 7, .values = values, .rank_values = {{"position", 10 * rank()}}};
  options.values["table"] = torch::arange(6).view({2, 3}).t();
  options.rank_values["buffer"] = torch::ones({rank()}, world().device());
  save_checkpoint(folder / "a", model, options);

  LoadedCheckpoint loaded = load_checkpoint(folder / "a", model);
  REQUIRE(loaded.step == 7);
  for (const auto& [name, value] : values) {
    INFO(name);
    REQUIRE(*loaded.values.at(name).type() == *value.type());
    REQUIRE((loaded.values.at(name) == value));
  }
  REQUIRE(loaded.values.at("table").toTensor().equal(options.values["table"].toTensor()));
  REQUIRE(loaded.rank_values.at("position").toInt() == std::int64_t{10} * rank());
  REQUIRE(loaded.rank_values.at("buffer").toTensor().equal(torch::ones({rank()})));
  Stack plain(1);
  REQUIRE(load_checkpoint(folder / "a", plain).rank_values.empty() == (ranks() > 1));

  for (const c10::IValue& bad :
       {c10::IValue(c10::Device("cpu")), c10::IValue(model.parameters()[0])}) {
    require_refusal([&] { save_checkpoint(folder / "a", model, {.rank_values = {{"bad", bad}}}); },
                    {"can't save value 'bad'"});
  }
}

TEST_CASE("random numbers go on where they were", "[state][checkpoint]") {
  const SharedFolder folder;
  const auto draw = [](const std::optional<at::Generator>& generator = {}) {
    return torch::rand({}, generator, generator ? at::kCPU : world().device()).item<double>();
  };
  Stack model(1);
  shard(model);
  torch::optim::SGD optimizer = make_sgd(model);
  at::Generator common = at::detail::createCPUGenerator(3);
  const TrainingState state{{{"", model}}, {{"", optimizer}}, {{"common", common}}};
  torch::manual_seed(rank());
  const double first = draw();
  draw(common);
  save_checkpoint(folder / "a", state);
  const double next = draw();
  const double next_common = draw(common);

  load_checkpoint(folder / "a", model);  // Weights alone leave the generators alone.
  REQUIRE(draw() != next);
  load_checkpoint(folder / "a", state);
  REQUIRE(draw() == next);
  REQUIRE(draw(common) == next_common);

  if (ranks() > 2) {
    in_world_of(2, [&](const World& part) {
      Stack smaller(1);
      shard(smaller, {.world = part});
      torch::optim::SGD resumed = make_sgd(smaller);
      torch::manual_seed(0);  // As for building the model. The saved ranks differed.
      common.set_current_seed(3);
      load_checkpoint(folder / "a", {{{"", smaller}}, {{"", resumed}}, {{"common", common}}});
      REQUIRE(draw(common) == next_common);
      const double own = draw();
      REQUIRE(own != first);
      const Tensor both = collectives::all_gather(torch::tensor(own), part);
      REQUIRE(both[0].item<double>() != both[1].item<double>());
    });
  }
  require_refusal([&] { load_checkpoint(folder / "a", {{{"", model}}, {}, {{"other", common}}}); },
                  {"missing: 'user.other'"});
}

TEST_CASE("a background save holds the state of its call", "[state][checkpoint]") {
  const SharedFolder folder;
  auto model = std::make_shared<Awkward>();
  shard_children(model);
  std::vector<std::pair<StateDict, OptimizerStateDict>> expected;
  PendingSave pending;
  {
    torch::optim::Adam optimizer(distinct_parameters(model));
    for (int step = 0; step < 3; ++step) {
      model->train_steps(optimizer, step, step + 1);
      expected.emplace_back(full_state_dict(model), full_optimizer_state_dict(model, optimizer));
      pending = save_checkpoint_async(folder / std::to_string(step), model, optimizer);
    }
    model.reset();
  }
  while (!pending.is_done()) {  // It commits by itself.
    std::this_thread::yield();
  }
  REQUIRE(fs::exists(folder / "2/manifest.json"));
  Awkward loaded;
  shard(loaded);
  torch::optim::Adam optimizer(distinct_parameters(loaded));
  for (int step = 0; step < 3; ++step) {
    load_checkpoint(folder / std::to_string(step), loaded, optimizer);
    require_same(full_state_dict(loaded), expected[step].first);
    require_same(full_optimizer_state_dict(loaded, optimizer), expected[step].second);
  }
}

TEST_CASE("rank 0's batch statistics are saved, under the plain names", "[state][checkpoint]") {
  const SharedFolder folder;
  const auto make = [] { return nn::Sequential(nn::Linear(3, 4), nn::BatchNorm1d(4)); };
  FullyShardedDataParallel wrapped(make(), {.world = world()});
  wrapped->forward(batch(rank(), 0, {5, 3}));
  save_checkpoint(folder / "a", wrapped);
  nn::Sequential plain = make();
  load_checkpoint(folder / "a", plain);
  require_same(plain_state(*plain), full_state_dict(wrapped));
  const Tensor own = wrapped->named_buffers()["1.running_mean"].cpu();
  REQUIRE(plain->named_buffers()["1.running_mean"].equal(own) == (rank() == 0));
}

TEST_CASE("a checkpoint of format version 1 opens whole", "[state][checkpoint]") {
  nn::Linear model(2, 3);
  shard(model);
  torch::optim::Adam optimizer(model->parameters());
  const LoadedCheckpoint loaded =
      load_checkpoint(fs::path(FSDP_TEST_DIR) / "state/version-1", model, optimizer);
  REQUIRE(loaded.step == 1);
  REQUIRE(loaded.values.at("note").toStringRef() ==
          "one step of Adam from 0 to 5, with a gradient of 1");
  const Tensor weight = full_state_dict(model)["weight"].cpu();
  REQUIRE(torch::allclose(weight, torch::arange(6.0).view({3, 2}) - 0.5));
  const OptimizerStateDict state = full_optimizer_state_dict(model, optimizer);
  REQUIRE(state.param_groups[0].options.at("lr").toDouble() == 0.5);
  REQUIRE(state.state["bias.step"].item<int>() == 1);
  REQUIRE(torch::allclose(state.state["weight.exp_avg"].cpu(), torch::full({3, 2}, 0.1)));
}

}  // namespace
}  // namespace fsdp::test

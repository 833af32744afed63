// The Python tests compare these optimizers with PyTorch's own.

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "optim/muon_plan.h"
#include "support/saved.h"

namespace fsdp::test {
namespace {

using OptimizerPtr = std::unique_ptr<torch::optim::Optimizer>;

// A wide and a tall matrix, a column, experts, a vector, and a number.
struct Shapes : nn::Module {
  Shapes() {
    seed(0);
    const std::vector<std::vector<std::int64_t>> all{{5, 300},  {70, 65}, {4, 1},
                                                     {5, 3, 4}, {9},      {}};
    for (const auto& sizes : all) {
      const auto holder =
          register_module(std::to_string(weights.size()), std::make_shared<nn::Module>());
      weights.push_back(holder->register_parameter("weight", torch::randn(sizes)));
    }
  }

  Tensor loss(int rank, int step) const {
    Tensor total = torch::zeros({}, device());
    for (const Tensor& weight : weights) {
      total = total + (weight * batch(rank, step, weight.sizes())).sin().sum();
    }
    return total;
  }

  std::vector<Tensor> weights;
};

OptimizerPtr own_optimizer(const std::string& kind, const nn::Module& model) {
  std::vector<Tensor> parameters = model.parameters();
  if (kind == "Muon") {
    parameters.resize(4);
    return std::make_unique<Muon>(parameters, MuonOptions(0.05).bfloat16(false));
  }
  if (kind == "Adafactor") {
    return std::make_unique<optim::Adafactor>(parameters,
                                              optim::AdafactorOptions().weight_decay(0.1));
  }
  return std::make_unique<optim::AdamW8bit>(parameters, 0.05);
}

TEST_CASE("our optimizers give one process's weights", "[optim]") {
  const std::string kind = GENERATE("Muon", "Adafactor", "AdamW8bit");
  const Mesh mesh = GENERATE(from_range(all_meshes()));
  const int way = GENERATE(0, 1, 2);
  check_parity([&](Run& run) {
    Shapes model;
    ShardOptions options{.mesh = mesh};
    options.offload_policy = way == 2 ? std::optional(CPUOffloadPolicy()) : std::nullopt;
    way == 0 ? run.shard_children(model, options) : void(run.shard(model, options));
    run.train(model, *own_optimizer(kind, model), 3,
              [&](int r, int step) { return model.loss(r, step); });
  });
}

TEST_CASE("our optimizers resume on other ranks, and from torch::save", "[optim]") {
  const std::string kind = GENERATE("Muon", "Adafactor", "AdamW8bit");
  const DefaultDtype doubles(torch::kDouble);
  const SharedFolder folder;
  const auto train = [](Shapes& model, torch::optim::Optimizer& optimizer, int first) {
    for (int step = first; step < first + 2; ++step) {
      model.zero_grad();
      model.loss(0, step).backward();
      optimizer.step();
    }
  };
  Shapes model;
  shard(model);
  const OptimizerPtr optimizer = own_optimizer(kind, model);
  train(model, *optimizer, 0);
  save_checkpoint(folder / "saved", model, *optimizer);
  std::stringstream archive;
  torch::save(*optimizer, archive);
  const StateDict halfway = full_state_dict(model);
  train(model, *optimizer, 2);
  const StateDict expected = full_state_dict(model);

  in_world_of(std::max(ranks() - 1, 1), [&](const World& fewer) {
    for (const bool from_archive : {false, true}) {
      Shapes resumed;
      fully_shard(resumed, {.auto_wrap = wrap::by_name("1"), .world = fewer});
      const OptimizerPtr again = own_optimizer(kind, resumed);
      if (from_archive) {
        load_state_dict(resumed, halfway);
        torch::load(*again, archive);
      } else {
        load_checkpoint(folder / "saved", resumed, *again);
      }
      train(resumed, *again, 2);
      require_same(full_state_dict(resumed), expected, 1e-9);
    }
  });
}

TEST_CASE("each group of ours keeps its own options", "[optim]") {
  Stack model(2);
  shard(model);
  const std::vector<Tensor> all = model.parameters();
  const torch::optim::OptimizerParamGroup first({all[0]}, std::make_unique<MuonOptions>(0.1));
  Muon optimizer(std::vector{first}, 0);
  optimizer.add_param_group({{all[2]}, std::make_unique<MuonOptions>(0.2)});
  REQUIRE(optimizer.param_groups()[1].options().get_lr() == 0.2);
  optimizer.param_groups()[1].options().set_lr(0);
  const StateDict before = full_state_dict(model);
  take_step(model, optimizer);
  const StateDict after = full_state_dict(model);
  REQUIRE_FALSE(after["layer0.weight"].equal(before["layer0.weight"]));
  REQUIRE(after["layer1.weight"].equal(before["layer1.weight"]));

  Muon with_a_bias(all);
  require_refusal([&] { with_a_bias.step(); }, {"'layer0.bias' has the shape [6]"});
  optimizer.param_groups()[0].options().set_lr(rank() + 1);
  require_disagreement([&] { optimizer.step(); }, {"lr = 2"});
}

std::int64_t over_all_ranks(std::int64_t own) {
  return collectives::all_reduce(torch::tensor(own), collectives::ReduceOp::Sum, world())
      .item<std::int64_t>();
}

TEST_CASE("Muon sends little, and Adafactor only its factors", "[optim]") {
  constexpr std::int64_t kWidth = 48;
  nn::Module model;  // The matrices of a Llama's layer.
  std::int64_t elements = 0;
  for (const std::int64_t rows : {48, 24, 24, 48, 144, 144, 144}) {
    model.register_parameter(std::to_string(elements), torch::randn({rows, kWidth}));
    elements += rows * kWidth;
  }
  shard(model);
  for (const Tensor& parameter : model.parameters()) {
    parameter.mutable_grad() = parameter.detach().sin();
  }
  Muon muon(model.parameters());
  const Stats orthogonal = cost_of([&] { muon.step(); });
  REQUIRE(orthogonal.all_gather_bytes + orthogonal.all_reduce_bytes == 0);
  if (ranks() <= 4) {
    REQUIRE(100 * over_all_ranks(orthogonal.all_to_all_bytes) <=
            35L * 2 * elements * (ranks() - 1));
  }
  optim::Adafactor adafactor(model.parameters());
  const Stats factored = cost_of([&] { adafactor.step(); });
  REQUIRE(factored.all_gather_bytes + factored.all_to_all_bytes == 0);
  REQUIRE(factored.all_reduce_bytes <= 4 * ((elements / kWidth) + (7 * (kWidth + 2))));
}

TEST_CASE("each matrix has one owner, and the owners have about equally much", "[optim]") {
  const auto mesh = detail::MeshShape::of(6, detail::Grid(2)).value_or(detail::MeshShape());
  std::vector<detail::MuonJob> jobs;
  jobs.reserve(50);
  for (std::size_t i = 0; i < 50; ++i) {
    jobs.push_back(
        {i, &mesh, {{0, {{0}, {3}}}, {1, {{3}, {2}}}}, static_cast<double>(1 + (i % 7))});
  }
  std::vector<double> loads(6);
  std::multiset<std::size_t> planned;
  for (const auto& round : detail::plan_muon(jobs, 6)) {
    for (const detail::MuonJob& job : round) {
      loads.at(job.owner) += job.cost;
      planned.insert(job.parameter);
    }
  }
  REQUIRE(planned.size() == jobs.size());
  REQUIRE(std::ranges::adjacent_find(planned) == planned.end());
  REQUIRE(std::ranges::max(loads) - std::ranges::min(loads) <= 1);
}

TEST_CASE("8-bit state is small, and stays near AdamW's", "[optim]") {
  const auto train = [](auto optimizer_for) {
    seed(0);
    Stack model(2, 128);
    const Tensor start = model.layers[0]->weight.detach().to(device(), false, /*copy=*/true);
    shard_children(model);
    auto optimizer = optimizer_for(model.parameters());
    for (int step = 0; step < 20; ++step) {
      take_step(model, optimizer, step);
    }
    return std::pair(full_tensor(model.parameters()[0]) - start,
                     over_all_ranks(memory_report(model, optimizer).current.optimizer));
  };
  const auto [found, bytes] = train([](auto all) { return optim::AdamW8bit(std::move(all)); });
  const Tensor expected = train([](auto all) { return optim::AdamW(std::move(all)); }).first;
  REQUIRE((found - expected).norm().item<double>() < 0.04 * expected.norm().item<double>());
  REQUIRE(10 * bytes <= 21L * 2 * 129 * 128);
}

}  // namespace
}  // namespace fsdp::test

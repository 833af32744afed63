// Whatever looks at a slice's entry of parameters() finds the whole.

#include "support/parallel_model.h"
#include "support/saved.h"

namespace fsdp::test {
namespace {

struct TrainedInParallel {
  TrainedInParallel(const Arrangement* on, std::uint64_t first_seed)
      : model((seed(first_seed), on != nullptr ? &on->mesh : nullptr)) {
    if (on != nullptr) {
      shard(model, on->options);
    } else {
      model.to(device());
    }
    optimizer = std::make_unique<torch::optim::AdamW>(model.parameters(), 0.01);
  }

  // All ranks have one batch, so that the result is the same on any mesh.
  void step(int number) {
    optimizer->zero_grad();
    model.loss(0, number).backward();
    optimizer->step();
  }

  ParallelModel model;
  std::unique_ptr<torch::optim::AdamW> optimizer;
};

}  // namespace

TEST_CASE("a checkpoint of one mesh resumes under any other, and in one process", "[slices]") {
  const DefaultDtype precise(at::kDouble);
  const SharedFolder folder;
  TrainedInParallel plain(nullptr, 0);
  const std::vector<Arrangement> arrangements = some_arrangements();
  int step = 0;
  for (const Arrangement& each : arrangements) {
    INFO(each.name);
    TrainedInParallel job(&each, step);
    if (step > 0) {
      load_checkpoint(folder / "run", job.model, *job.optimizer);
    }
    job.step(step);
    plain.step(step++);
    require_same(full_state_dict(job.model), plain_state(plain.model), 1e-9);
    save_checkpoint(folder / "run", job.model, *job.optimizer);
  }
  plain.step(step);
  in_world_of(1, [&](const World& alone) {
    ParallelModel model(nullptr);
    fully_shard(model, {.world = alone});
    torch::optim::AdamW optimizer(model.parameters());
    load_checkpoint(folder / "run", model, optimizer);
    model.loss(0, step).backward();
    optimizer.step();
    require_same(full_state_dict(model), plain_state(plain.model), 1e-9);
  });
}

TEST_CASE("state dicts, files and streams hold the whole of a slice", "[slices]") {
  const SharedFolder folder;
  const TrainedInParallel plain(nullptr, 0);
  const StateDict expected = plain_state(plain.model);
  for (const Arrangement& each : some_arrangements()) {
    INFO(each.name);
    TrainedInParallel job(&each, 0);
    StateDict streamed;
    for (const auto& [name, weight] : stream_weights(job.model)) {
      streamed.insert(name, weight.clone());
    }
    require_same(streamed, expected);

    save_pretrained(folder / "model", job.model);
    const StateDict own = sharded_state_dict(job.model);
    const std::shared_ptr<nn::Module> pointer(&job.model, [](nn::Module* /*model*/) {});
    std::stringstream archive;
    torch::save(pointer, archive);
    const std::vector<std::function<void(ParallelModel&)>> loads{
        [&](ParallelModel& model) { load_pretrained(folder / "model", model); },
        [&](ParallelModel& model) { load_state_dict(model, own); },
        [&](ParallelModel& model) { load_state_dict(model, expected, {.rank0_only = true}); },
        [&](ParallelModel& model) { update_ema(model, job.model, 0); },
        [&](ParallelModel& model) {
          std::shared_ptr<nn::Module> target(&model, [](nn::Module* /*model*/) {});
          torch::load(target, archive, device());
        }};
    for (const auto& load : loads) {
      TrainedInParallel other(&each, 1);
      load(other.model);
      require_same(full_state_dict(other.model), expected);
    }
  }
}

TEST_CASE("initializers and other operators act on the whole of a slice", "[slices]") {
  for (const Arrangement& each : some_arrangements()) {
    INFO(each.name);
    check_parity([&](Run& run) {
      std::optional<DeferredInit> deferred(std::in_place);
      ParallelModel model(run.sharded() ? &each.mesh : nullptr);
      deferred.reset();
      if (!run.sharded()) {
        materialize(model);
      }
      run.shard(model, each.options);
      materialize(model);
      run.observe(model);
      for (const Tensor& parameter : model.parameters()) {
        const torch::NoGradGuard no_grad;
        if (parameter.dim() == 2) {
          nn::init::kaiming_uniform_(parameter);
          run.observe("drawn", parameter);
          nn::init::orthogonal_(parameter);
        }
        parameter.select(-1, 3).mul_(2);
        parameter.add_(torch::arange(parameter.size(-1), device()));
        run.observe("sums", parameter.sum(0));
        run.observe("the mean", parameter.detach().square().mean());
        run.observe("flat", parameter.flatten() + torch::arange(parameter.numel(), device()));
      }
      {
        const torch::NoGradGuard no_grad;
        model.experts.clamp_(-1, 3);
      }
      run.train(model, 1, [&](int r, int step) { return model.loss(each.batch_of(r), step); });
      // One rank may look alone.
      for (const Tensor& parameter :
           rank() == ranks() - 1 ? model.parameters() : std::vector<Tensor>()) {
        run.observe("a weight", parameter.flatten()[2].clone());
        run.observe("a gradient", parameter.grad().cumsum(-1));
      }
      collectives::barrier(world());
    });
  }
}

TEST_CASE("a slice that was treated as the whole before sharding is refused", "[slices]") {
  const DeviceMesh mesh({{"tensor"}}, world());
  const auto refuses = [&](const std::function<void(ColumnParallelLinear&, ShardOptions&)>& change,
                           const std::string& phrase) {
    ColumnParallelLinear layer(nn::LinearOptions(2, 24), mesh);
    ShardOptions options;
    change(layer, options);
    require_disagreement([&] { shard(layer, options); }, {phrase});
  };
  refuses([](auto& layer, auto& /*options*/) { nn::init::normal_(layer->weight); },
          "as if it were the whole");
  refuses(
      [](auto& layer, auto& /*options*/) {
        std::stringstream archive;
        torch::save(nn::Linear(2, 24), archive);
        torch::load(layer, archive);
      },
      "as if it were the whole");
  refuses([](auto& layer, auto& options) { options.ignored_params = {layer->bias}; },
          "can't be ignored");
  refuses([](auto& layer,
             auto& /*options*/) { layer->register_buffer("slopes", torch::full({2}, rank())); },
          "buffer 'slopes' differs");

  nn::BatchNorm1d norm(2);
  declare_slice(norm->weight, mesh);
  shard(norm, {.sync_batch_norm = true});
  require_disagreement([&] { norm(batch(rank(), 0, {3, 2})); }, {"other channels"});
}

TEST_CASE("what would take a slice for the whole is refused", "[slices]") {
  const DeviceMesh mesh({{"data", 1}, {"expert"}, {"tensor", 1}}, world());
  ParallelModel model(&mesh);
  require_disagreement([&] { load_state_dict(model, plain_state(model)); },
                       {"'experts' is only this rank's slice along 'expert'"});
  require_refusal([&] { declare_slice(model.experts, mesh); }, {"a slice already"});
  shard(model);
  const Tensor entry = model.named_parameters()["experts"];
  REQUIRE(entry.size(0) == ParallelModel::kExperts);
  REQUIRE(model.experts.size(0) * ranks() == ParallelModel::kExperts);
  const torch::NoGradGuard no_grad;
  require_disagreement([&] { model.experts.normal_(); }, {"experts", "only this rank's slice"});
  require_disagreement([&] { entry.clone(); }, {"experts", "Module::clone"});
  require_disagreement([&] { entry.set_data(torch::ones({3}, device())); }, {"it is a slice"});

  require_disagreement([&] { FullParameters(model, {.writeback = false}); },
                       {"'experts'", "discard"});

  nn::ParameterList list;
  list->append(torch::ones({24}).requires_grad_());
  declare_slice(list[0], mesh);
  require_refusal([&] { shard(list); }, {"slice '0' is in a", "ParameterList"});
}

}  // namespace fsdp::test

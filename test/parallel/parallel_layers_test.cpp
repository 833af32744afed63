// Expert and tensor parallelism train to the weights of one plain process.

#include "support/parallel_model.h"

namespace fsdp::test {
namespace {

using ParallelProgram = std::function<void(Run&, ParallelModel&, const Arrangement&)>;

void check_on(const std::vector<Arrangement>& arrangements, const ParallelProgram& program,
              Precision precision = {}) {
  for (const Arrangement& each : arrangements) {
    INFO(each.name);
    check_parity(
        [&](Run& run) {
          ParallelModel model(run.sharded() ? &each.mesh : nullptr);
          run.shard(model, each.options);
          program(run, model, each);
        },
        precision);
  }
}

auto losses_on(ParallelModel& model, const Arrangement& on) {
  return [&](int r, int step) { return model.loss(on.batch_of(r), step); };
}

}  // namespace

TEST_CASE("experts and parallel layers train with clipping on every mesh", "[parallel]") {
  check_on(all_arrangements(), [](Run& run, ParallelModel& model, const Arrangement& on) {
    torch::optim::AdamW optimizer(model.parameters(), 0.01);
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      run.mean([&](int r) { return model.loss(on.batch_of(r), step); }).backward();
      if (step == 1) {
        run.observe("the stock norm",
                    torch::tensor(torch::nn::utils::clip_grad_norm_(model.parameters(), 0.05)));
      } else {
        run.clip(model, 0.05);
      }
      optimizer.step();
      run.observe(model);
    }
  });
}

TEST_CASE("a rank may get no token, and an expert none from any rank", "[parallel]") {
  check_on(some_arrangements(), [](Run& run, ParallelModel& model, const Arrangement& on) {
    run.train(model, 3, [&](int r, int step) {
      return model.loss(on.batch_of(r), step, step == 1 ? ParallelModel::kExperts : 2);
    });
    // Nor need the tokens have a gradient, when only some ranks' experts give them one.
    model.router->weight.requires_grad_(false);
    model.router->bias.requires_grad_(false);
    run.train(model, 1, [&](int r, int step) {
      const bool has_none = on.batch_of(r) == 1 && on.mesh["expert"].size() > 1;
      return model.mix(batch(on.batch_of(r), step, {has_none ? 0 : 2, 5}), 2).sum();
    });
  });
}

TEST_CASE("recomputation repeats an all-to-all and an all-reduce", "[parallel]") {
  check_on(some_arrangements(), [](Run& run, ParallelModel& model, const Arrangement& on) {
    const auto block = [&](const Tensor& x) { return model.mix(model.mlp(x)); };
    run.train(model, 3, [&](int r, int step) {
      const Tensor x = batch(on.batch_of(r), step, {4, 5});
      return checkpoint(block, activation_checkpoint(block, x)).square().mean();
    });
  });
}

TEST_CASE("a penalty on the entries of parameters() counts each slice once", "[parallel]") {
  check_on(some_arrangements(), [](Run& run, ParallelModel& model, const Arrangement& on) {
    run.train(model, 2, [&](int r, int step) {
      Tensor loss = model.loss(on.batch_of(r), step);
      for (const Tensor& parameter : model.parameters()) {
        loss = loss + (parameter.square().mean() * (r + 1)) + parameter[1].sum();
      }
      return loss;
    });
  });
}

TEST_CASE("slices accumulate gradients, and step in backward", "[parallel]") {
  check_on(some_arrangements(), [](Run& run, ParallelModel& model, const Arrangement& on) {
    torch::optim::SGD optimizer = make_sgd(model);
    const auto backward = [&](int step) {
      run.mean([&](int r) { return model.loss(on.batch_of(r), step); }).backward();
    };
    {
      const NoSync no_sync(run.sharded() ? sharded_module(model) : ShardedModule());
      backward(0);
    }
    if (run.sharded()) {
      const StepInBackward stepping(model, optimizer);
      backward(1);
    } else {
      backward(1);
      optimizer.step();
    }
    for (const auto& parameter : model.named_parameters()) {
      run.observe(parameter.key(), parameter.value());
    }
  });
}

TEST_CASE("Muon and Adafactor see the whole of a slice", "[parallel]") {
  for (const bool is_muon : {true, false}) {
    check_on(some_arrangements(), [&](Run& run, ParallelModel& model, const Arrangement& on) {
      std::vector<Tensor> chosen = model.parameters();
      std::erase_if(chosen, [&](const Tensor& each) { return is_muon && each.dim() < 2; });
      Muon muon(chosen, MuonOptions(0.02).bfloat16(false));
      optim::Adafactor adafactor(chosen);
      run.train(model, is_muon ? static_cast<torch::optim::Optimizer&>(muon) : adafactor, 3,
                losses_on(model, on));
    });
  }
}

TEST_CASE("slices work with offload, a comm hook and another shard dimension", "[parallel]") {
  std::vector<Arrangement> arrangements = some_arrangements();
  for (Arrangement& each : arrangements) {
    each.options.offload_policy = CPUOffloadPolicy();
    each.options.shard_dim = [](const Tensor& p) { return p.sizes() == at::IntArrayRef{5, 24}; };
  }
  check_on(arrangements, [](Run& run, ParallelModel& model, const Arrangement& on) {
    if (run.sharded()) {
      sharded_module(model).register_comm_hook([](GradBucket& bucket) {
        const Tensor flat = bucket.gradient().clone();
        bucket.all_reduce(flat).wait();
        return GradFuture(bucket.own_piece(flat));
      });
    }
    run.train(model, 2, losses_on(model, on));
  });
}

TEST_CASE("context parallelism gathers keys, and shards over all axes", "[parallel]") {
  const DeviceMesh mesh({{"data"}, {"context", ranks() % 2 == 0 ? 2 : ranks()}}, world());
  const DeviceMesh context = mesh["context"];
  check_parity([&](Run& run) {
    Stack model(2);
    run.shard(model.layers[0], {.mesh = {.shard_over = mesh["data"]}});
    run.shard(model, {.mesh = {.shard_over = mesh.select({"context", "data"})}});
    run.train(model, 3, [&](int r, int step) {
      const Tensor text = batch(r / context.size(), step, {2L * context.size(), 6});
      const Tensor queries = model.layers[0](text.chunk(context.size())[r % context.size()]);
      const Tensor keys =
          run.sharded() ? differentiable::all_gather(queries, context) : model.layers[0](text);
      return model.layers[1](queries.mm(keys.t()).softmax(1).mm(keys)).square().mean();
    });
  });
}

TEST_CASE("dropout agrees along the tensor axis, except where it is forked", "[parallel]") {
  const DeviceMesh mesh({{"data"}, {"tensor", ranks() % 2 == 0 ? 2 : ranks()}}, world());
  const auto distinct_masks = [](const DeviceMesh& along) {
    const Tensor mask = torch::dropout(torch::ones({1, 64}, device()), 0.5, /*train=*/true);
    return std::get<0>(torch::unique_dim(differentiable::all_gather(mask, along).cpu(), 0)).size(0);
  };
  seed(rank());
  seed(seed_ranks(mesh["data"]));
  REQUIRE(distinct_masks(mesh["tensor"]) == 1);
  REQUIRE(distinct_masks(mesh["data"]) == mesh["data"].size());
  {
    const ForkedGenerators forked(mesh["tensor"]);
    REQUIRE(distinct_masks(mesh) == ranks());
  }
  REQUIRE(distinct_masks(mesh["tensor"]) == 1);

  const Tensor x = torch::ones({64}, device()).requires_grad_();
  const Tensor dropped = activation_checkpoint(
      [&](const Tensor& input) {
        const ForkedGenerators forked(mesh["tensor"]);
        return torch::dropout(input, 0.5, /*train=*/true);
      },
      x);
  dropped.sum().backward();
  REQUIRE(x.grad().equal(dropped));

  Sampler sampler(100, {.mesh = mesh["data"]});
  const auto first = static_cast<double>(sampler.next(1).value_or(std::vector<std::size_t>{0})[0]);
  const Tensor all = differentiable::all_gather(torch::full({1}, first), mesh);
  REQUIRE(std::get<0>(torch::_unique(all)).size(0) == mesh["data"].size());
}

TEST_CASE("a rank's memory falls with every axis, as estimated", "[parallel]") {
  for (const Arrangement& each : some_arrangements()) {
    INFO(each.name);
    const DeviceMesh alone = each.mesh.select({});
    const auto wide = [](const DeviceMesh& mesh) {
      nn::Module model;
      model.register_module(
          "up", ColumnParallelLinear(nn::LinearOptions(96, 96L * 24).bias(false), mesh));
      return model;
    };
    const DeviceMesh along = each.mesh.select({"expert", "tensor"});
    nn::Module model = wide(along);
    const EstimateOptions options{.ranks = ranks(), .shard = each.options, .resident_budget = 0};
    const MemoryUse estimate = estimate_memory(model, options);
    nn::Module whole = wide(alone);
    const std::int64_t bytes = 4 * whole.parameters()[0].numel();
    REQUIRE(estimate.shards == bytes * each.options.mesh.replicate.value_or(1) / ranks());
    REQUIRE(estimate.gathered <= bytes / along.size());

    shard(model, each.options);
    REQUIRE(std::cmp_equal(local_tensor(model.parameters()[0]).nbytes(), estimate.shards));
    const Stats step = cost_of([&] {
      const torch::NoGradGuard no_grad;
      model.children()[0]->as<ColumnParallelLinear>()->forward(batch(0, 0, {1, 96})).sum();
    });
    REQUIRE(step.all_gather_bytes <= bytes / along.size());
  }
}

}  // namespace fsdp::test

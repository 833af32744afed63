#include "support/saved.h"

namespace fsdp::test {
namespace {

TEST_CASE("full_state_dict has the plain model's names and values", "[state][state_dict]") {
  check_parity([](Run& run) {
    Stack model;
    const Tensor scale = model.register_parameter("scale", torch::tensor(2.0));
    model.register_parameter("tied", model.layers[1]->weight);
    model.register_parameter("replicated", torch::randn({3}));
    run.shard_children(model);
    run.train(model, 2, [&](int r, int step) { return model.loss(r, step) * scale; });
    const StateDict state = run.sharded() ? full_state_dict(model) : model.named_parameters();
    for (const auto& item : state) {
      run.observe(item.key(), item.value());
    }
    REQUIRE(state["tied"].is_same(state["layer1.weight"]));
  });
}

TEST_CASE("full_state_dict holds copies, and rank 0's buffers", "[state][state_dict]") {
  nn::Sequential model(nn::Linear(3, 4), nn::BatchNorm1d(4));
  shard_children(model);
  model->forward(batch(rank(), 0, {5, 3}));
  const Tensor own_mean = model->named_buffers()["1.running_mean"].clone();

  const StateDict state = full_state_dict(model);
  REQUIRE(state.keys() == std::vector<std::string>{"0.weight", "0.bias", "1.weight", "1.bias",
                                                   "1.running_mean", "1.running_var",
                                                   "1.num_batches_tracked"});
  REQUIRE(torch::equal(state["1.running_mean"], own_mean) == (rank() == 0));
  REQUIRE(torch::equal(model->named_buffers()["1.running_mean"], own_mean));

  nn::init::zeros_(model->named_parameters()["1.weight"]);
  REQUIRE(state["1.weight"].sum().item<double>() == 4);
  REQUIRE(full_state_dict(model[1])["weight"].sum().item<double>() == 0);
}

TEST_CASE("a full state dict can go to rank 0 alone, and to the CPU", "[state][state_dict]") {
  const Awkward plain;
  for (const Mesh& mesh : all_meshes()) {
    Awkward model;
    shard_children(model, {.mesh = mesh});
    require_same(full_state_dict(model), plain_state(plain));
    const StateDict state = full_state_dict(model, {.rank0_only = true, .cpu_offload = true});
    require_same(state, rank() == 0 ? plain_state(plain) : StateDict());
    REQUIRE(std::ranges::all_of(state.values(), &Tensor::is_cpu));
  }
}

TEST_CASE("each kind of state dict loads, and the next forward sees it", "[state][state_dict]") {
  Awkward plain(1);
  plain.to(world().device());
  for (const Mesh& mesh : all_meshes()) {
    Awkward twin(1);
    shard_children(twin, {.mesh = mesh});
    const std::vector<std::pair<StateDict, LoadOptions>> loads{
        {plain_state(plain), {}},
        {rank() == 0 ? plain_state(plain) : StateDict(), {.rank0_only = true}},
        {sharded_state_dict(twin, {.cpu_offload = true}), {}},
        {plain_state(twin), {}}};  // Its live shards.
    for (const auto& [state, options] : loads) {
      Awkward model(2);
      shard_children(model, {.mesh = mesh, .reshard_after_forward = false});
      const Tensor stale = model.loss(rank(), 0);
      const LoadReport report = load_state_dict(model, state, options);
      REQUIRE(report.missing.size() + report.unexpected.size() == 0);
      REQUIRE(torch::allclose(model.loss(rank(), 0), plain.loss(rank(), 0)));
      require_same(full_state_dict(model), plain_state(plain));
      REQUIRE_THROWS_WITH(stale.backward(), ContainsSubstring("modified by an inplace operation"));
    }
  }
}

TEST_CASE("a sharded state dict holds copies that say where they lie", "[state][state_dict]") {
  const Awkward plain;
  Awkward model;
  shard(model);
  const StateDict state = sharded_state_dict(model);
  load_state_dict(model, plain_state(Awkward(1)));
  for (const char* const name : {"tokens.weight", "tied", "scale", "one_row"}) {
    const auto& [sizes, first_row] = state.placements.at(name);
    const Tensor whole = plain.named_parameters()[name];
    REQUIRE(sizes == whole.sizes().vec());
    REQUIRE(state[name].cpu().equal(
        torch::atleast_1d(whole).narrow(0, first_row, state[name].size(0))));
  }
  Awkward other;
  shard(other, {.mesh = {.shard = 1}});
  require_disagreement([&] { load_state_dict(other, state); }, {"fits only the same rank, mesh"});
}

TEST_CASE("a load reports the keys that don't match", "[state][state_dict]") {
  const Stack plain(2);
  Stack model(2);
  shard_children(model);
  StateDict before = full_state_dict(model);
  StateDict state = plain_state(plain);
  state.erase("layer1.bias");
  state.insert("extra", torch::ones({2}));
  for (auto& item : state) {
    item.value() = torch::full_like(item.value(), 0.5, torch::kHalf);
  }

  require_refusal([&] { load_state_dict(model, state); },
                  {"1 missing: 'layer1.bias'", "1 unexpected: 'extra'", "would keep"});
  require_same(full_state_dict(model), before);
  const LoadReport report = load_state_dict(model, state, {.strict = false});
  REQUIRE(report.missing == std::vector<std::string>{"layer1.bias"});
  REQUIRE(report.unexpected == std::vector<std::string>{"extra"});
  for (const char* const name : {"layer0.weight", "layer0.bias", "layer1.weight"}) {
    before[name].fill_(0.5);
  }
  require_same(full_state_dict(model), before);
}

TEST_CASE("a bad state dict changes nothing", "[state][state_dict]") {
  Awkward model;
  shard_children(model);
  const auto refuse = [&](const std::string& key, const Tensor& value,
                          std::initializer_list<std::string> phrases) {
    StateDict state = plain_state(Awkward(1));
    state[key] = value;
    for (const bool rank0_only : {false, true}) {
      require_refusal(
          [&] { load_state_dict(model, state, {.strict = false, .rank0_only = rank0_only}); },
          phrases);
    }
  };
  refuse("head.weight", torch::ones({6, 11}),
         {"'head.weight' is Float[6, 11]", "expected Float[11, 6]"});
  refuse("head.weight", torch::ones({11, 6}, torch::kLong), {"'head.weight' is Long[11, 6]"});
  refuse("scale", torch::ones({1}), {"'scale' is Float[1]"});
  refuse("tied", torch::ones({11, 6}), {"'tied' and 'tokens.weight' are one tied tensor"});
  refuse("wide", Tensor(), {"'wide'", "no values"});
  require_same(full_state_dict(model), plain_state(Awkward()));

  StateDict wider = plain_state(Awkward(1));
  wider.insert("head.expanded",
               model.head->register_buffer("expanded", torch::ones({1}).expand({2})));
  require_refusal([&] { load_state_dict(model, wider); }, {"'head.expanded' can't be written"});
  annotations::MarkTable::table(*model.head).erase("expanded");
  require_disagreement([&] { load_state_dict(model, plain_state(Awkward(rank()))); },
                       {"a tensor 'head.weight' whose values"});
  require_same(full_state_dict(model), plain_state(Awkward()));
}

TEST_CASE("a whole tensor is never taken for a shard of its shape", "[state][state_dict]") {
  nn::Embedding model(4 * ranks(), 4);
  shard(model);
  StateDict smaller;
  smaller.insert("weight", torch::ones({4, 4}));
  require_disagreement([&] { load_state_dict(model, smaller); }, {"'weight' is Float[4, 4]"});
}

TEST_CASE("a sparse buffer passes through state dicts, and no file takes it",
          "[state][state_dict]") {
  const SharedFolder folder;
  Stack model(1);
  model.register_buffer("edges", torch::eye(3).to_sparse().to(device()));
  shard(model);
  const StateDict state = full_state_dict(model);
  for (const bool rank0_only : {false, true}) {
    model.buffers()[0].mul_(2);
    load_state_dict(model, state, {.rank0_only = rank0_only});
    REQUIRE(model.buffers()[0].to_dense().cpu().equal(torch::eye(3)));
  }
  require_refusal([&] { save_checkpoint(folder / "a", model); }, {"'edges' is sparse"});
}

TEST_CASE("full_tensor and shard_tensor are inverses", "[state][state_dict]") {
  Awkward plain;
  plain.to(world().device());
  Awkward model;
  shard_children(model);
  plain.loss(0, 0).backward();
  model.loss(0, 0).backward();
  for (const auto& item : model.named_parameters()) {
    INFO(item.key());
    const Tensor whole = plain.named_parameters()[item.key()];
    REQUIRE(full_tensor(item.value()).equal(whole));
    const Tensor rows = shard_tensor(whole, item.value());
    REQUIRE(rows.equal(item->detach()));
    REQUIRE(full_tensor(rows.to(torch::kHalf), item.value()).equal(whole.to(torch::kHalf)));
    if (whole.grad().defined()) {
      REQUIRE(torch::allclose(full_tensor(item->grad()), whole.grad(), 1e-5, 1e-5));
    }
  }
  REQUIRE(full_tensor(model.hidden->weight).equal(plain.hidden->weight));
  const Tensor shard = model.hidden->parameters()[0];
  require_refusal([&] { full_tensor(torch::ones({2})); }, {"parameters()"});
  require_refusal([&] { full_tensor(torch::ones({7, 7}), shard); }, {"'hidden.weight'"});
  require_refusal([&] { shard_tensor(torch::ones({7, 7}), shard); }, {"Float[6, 6]"});
}

TEST_CASE("a sharded EMA copy follows the model as a plain one does", "[state][state_dict]") {
  check_parity([](Run& run) {
    Stack model(2);
    Stack average(2);
    model.register_buffer("seen", torch::tensor(7));
    average.register_buffer("seen", torch::tensor(0));
    run.shard_children(model);
    run.shard_children(average);
    for (const double decay : {0.0, 0.9, 0.9}) {
      if (run.sharded()) {
        update_ema(average, model, decay);
      } else {
        const torch::NoGradGuard no_grad;
        for (const auto& item : average.named_parameters()) {
          item->mul_(decay).add_(model.named_parameters()[item.key()], 1 - decay);
        }
        average.buffers()[0].fill_(7);
      }
      run.train(model, 1, model.losses());
      run.each([&](int r) { return average.loss(r, 0); });
      run.observe("the buffer", average.buffers()[0]);
    }
  });
}

TEST_CASE("an EMA copy must be the model's twin", "[state][state_dict]") {
  Stack model(2);
  Stack deeper(3);
  Stack whole(2);
  shard_children(model);
  shard_children(deeper);
  shard_children(whole, {.mesh = {.shard = 1}});
  require_refusal([&] { update_ema(deeper, model, 0.5); }, {"first at 'layer2.weight'"});
  require_refusal([&] { update_ema(whole, model, 1.5); }, {"the decay is 1.5"});
  require_disagreement([&] { update_ema(whole, model, 0.5); }, {"different rows of 'layer0"});
}

}  // namespace
}  // namespace fsdp::test

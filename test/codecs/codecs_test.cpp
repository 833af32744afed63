#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "support/saved.h"

namespace fsdp::test {
namespace {

Tensor through_codec(const Codec& codec, const Tensor& tensor) {
  const Tensor rows = tensor.detach().flatten(1);
  const Tensor decoded = torch::empty(rows.sizes(), rows.options());
  codec.decode(codec.encode(rows), decoded);
  return decoded.view(tensor.sizes());
}

// A format of the user's own, which loses nothing.
struct Reversed : Codec {
  [[nodiscard]] std::string name() const override { return "reversed"; }
  [[nodiscard]] std::int64_t row_bytes(std::int64_t width) const override { return 8 * width; }
  [[nodiscard]] Tensor encode(const Tensor& rows) const override {
    return rows.to(torch::kDouble).contiguous().view(torch::kByte).flip(1);
  }
  void decode(const Tensor& bytes, const Tensor& rows) const override {
    rows.copy_(bytes.flip(1).contiguous().view(torch::kDouble));
  }
};

// Frozen layers, each with a low-rank adapter beside it.
struct Adapted : nn::Module {
  explicit Adapted(std::int64_t width = 7) : width(width) {
    for (int i = 0; i < 2; ++i) {
      const auto layer = register_module(std::to_string(i), std::make_shared<nn::Module>());
      bases.emplace_back(layer->register_module("base", nn::Linear(width, width)));
      bases.back()->weight.requires_grad_(false);
      downs.push_back(layer->register_parameter("down", torch::randn({2, width}) / width));
      ups.push_back(layer->register_parameter("up", torch::randn({width, 2}) / width));
    }
  }

  Tensor loss(int rank, int step) {
    Tensor x = batch(rank, step, {3, width});
    for (std::size_t i = 0; i < bases.size(); ++i) {
      x = (bases[i](x) + torch::linear(torch::linear(x, downs[i]), ups[i])).tanh();
    }
    return x.square().mean();
  }

  void round_bases(const Codec& codec) {
    for (nn::Linear& base : bases) {
      base->weight.copy_(through_codec(codec, base->weight));
    }
  }

  std::int64_t width;
  std::vector<nn::Linear> bases;
  std::vector<Tensor> downs, ups;
};

TEST_CASE("a stock codec is close, and encodes each row on its own", "[codecs]") {
  const auto [codec, error] =
      GENERATE(std::pair(codecs::int8(4), 0.008), std::pair(codecs::fp8(), 0.04),
               std::pair(codecs::nf4(6), 0.16));
  for (const std::int64_t width : {1, 5, 12, 67}) {
    const Tensor rows =
        batch(0, 0, {4, width}) * torch::tensor({1e-20, 0., 1., 1e20}, device()).view({4, 1});
    const Tensor bytes = codec->encode(rows);
    REQUIRE(bytes.size(1) == codec->row_bytes(width));
    REQUIRE(bytes.slice(0, 2, 3).equal(codec->encode(rows.slice(0, 2, 3))));
    const Tensor gaps = (through_codec(*codec, rows) - rows).abs().amax(1);
    REQUIRE((gaps <= error * rows.abs().amax(1)).all().item<bool>());
    rows[2][0] = width % 2 == 0 ? INFINITY : NAN;
    REQUIRE_FALSE(through_codec(*codec, rows)[2][0].isfinite().item<bool>());
  }
  require_refusal([] { codecs::nf4(3); }, {"nf4 is 3", "multiple of 2"});
}

TEST_CASE("codecs that lose nothing change nothing", "[codecs]") {
  const Mesh mesh = GENERATE(from_range(all_meshes()));
  const bool offloads = GENERATE(false, true);
  check_parity([&](Run& run) {
    Adapted model;
    const auto codec = std::make_shared<Reversed>();
    ShardOptions options{
        .mesh = mesh,
        .mp_policy = {.param_dtype = torch::kDouble, .param_codec = codec, .reduce_codec = codec}};
    options.offload_policy = offloads ? std::optional(CPUOffloadPolicy()) : std::nullopt;
    run.shard_children(model, options);
    run.train(model, 3, [&](int r, int step) { return model.loss(r, step); });
  });
}

TEST_CASE("under a param_codec the model computes with decoded weights", "[codecs]") {
  Stack model(2, 9);
  Stack plain(2, 9);
  shard_children(model,
                 {.mp_policy = {.param_dtype = torch::kFloat, .param_codec = codecs::int8(4)}});
  plain.to(device());
  refresh_copy(plain, model);
  const Tensor exact = plain.layers[0]->weight.detach().clone();
  for (nn::Linear& layer : plain.layers) {
    layer->weight.detach().copy_(through_codec(*codecs::int8(4), layer->weight));
  }
  REQUIRE(model.loss(rank(), 0).allclose(plain.loss(rank(), 0), 1e-6));
  const torch::NoGradGuard no_grad;
  model.layers[0]->weight.copy_(model.layers[0]->weight * 2);
  REQUIRE(full_state_dict(model)["layer0.weight"].equal(2 * exact));
}

TEST_CASE("int8 collectives send about half the bytes of bf16", "[codecs]") {
  const auto step_under = [](const CodecPtr& codec) {
    seed(0);
    Stack model(2, 192);
    shard_children(
        model, {.mp_policy = {
                    .param_dtype = torch::kBFloat16, .param_codec = codec, .reduce_codec = codec}});
    const Stats cost = cost_of([&] { model.loss(rank(), 0).backward(); });
    return std::pair(cost, full_tensor(model.parameters()[0].grad()));
  };
  const auto [plain, expected] = step_under(nullptr);
  const auto [coded, found] = step_under(codecs::int8());
  REQUIRE((found - expected).norm().item<double>() < 0.04 * expected.norm().item<double>());
  if (ranks() > 1) {
    REQUIRE(coded.reduce_scatter_bytes == 0);
    REQUIRE(100 * coded.all_gather_bytes <= 53 * plain.all_gather_bytes);
    REQUIRE(100 * coded.all_to_all_bytes * ranks() <=
            53 * plain.reduce_scatter_bytes * (ranks() - 1));
  }
}

TEST_CASE("adapters train on a 4-bit base as on its decoded weights", "[codecs]") {
  const Mesh mesh = GENERATE(from_range(all_meshes()));
  const bool defers = GENERATE(false, true);
  check_parity([&](Run& run) {
    Adapted model = defers && run.sharded() ? deferred_init([] { return Adapted(); }) : Adapted();
    run.shard_children(model, {.mesh = mesh, .mp_policy = {.frozen_codec = codecs::nf4(4)}});
    run.sharded() ? materialize(model) : model.round_bases(*codecs::nf4(4));
    torch::optim::SGD optimizer = make_sgd(model);
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      run.mean([&](int r) { return model.loss(r, step); }).backward();
      optimizer.step();
    }
    run.observe("adapter", model.downs[0] + 0);
    run.observe("base", model.bases[1]->weight + 0);
  });
}

TEST_CASE("a 4-bit base is loaded, saved, exported and streamed", "[codecs]") {
  const SharedFolder folder;
  const auto build = [](const World& where, const CodecPtr& codec) {
    auto model = deferred_init([] { return std::make_shared<Adapted>(128); });
    fully_shard(
        model,
        {.auto_wrap = wrap::by_name("?"), .mp_policy = {.frozen_codec = codec}, .world = where});
    return model;
  };
  seed(0);
  Adapted plain(128);
  plain.to(device());
  const auto original = build(world(), nullptr);
  load_state_dict(original, plain_state(plain));
  save_pretrained(folder / "base", original);
  plain.round_bases(*codecs::nf4());

  const auto model = build(world(), codecs::nf4());
  load_pretrained(folder / "base", model);
  const Tensor bytes = model->named_parameters()["0.base.weight"];
  REQUIRE(100 * bytes.numel() <= 29L * 2 * plain.bases[0]->weight.numel());
  for (const auto& [name, whole] : stream_weights(model)) {
    REQUIRE(whole.equal(plain.named_parameters()[name]));
  }
  save_pretrained(folder / "decoded", model);
  load_pretrained(folder / "decoded", original);
  require_same(full_state_dict(original), plain_state(plain));

  save_checkpoint(folder / "codes", {.models = {{"", model}}});
  in_world_of(std::max(ranks() - 1, 1), [&](const World& fewer) {
    const auto resumed = build(fewer, codecs::nf4());
    load_checkpoint(folder / "codes", {.models = {{"", resumed}}});
    REQUIRE(resumed->loss(0, 0).allclose(plain.loss(0, 0)));
  });
  require_refusal([&] { load_checkpoint(folder / "codes", {.models = {{"", original}}}); },
                  {"'0.base.weight' was saved with the frozen_codec nf4(64)"});
  require_refusal([&] { model->bases[0]->weight.zero_(); }, {"0.base.weight", "frozen_codec"});
}

TEST_CASE("frozen parameters send nothing in a reduction", "[codecs]") {
  Adapted model(128);
  const bool freezes_late = GENERATE(false, true);
  model.bases[0]->weight.requires_grad_(freezes_late);
  shard_children(model);
  model.bases[0]->weight.requires_grad_(false);
  if (freezes_late) {
    model.loss(rank(), 0).backward();
  }
  const Stats cost = cost_of([&] { model.loss(rank(), 0).backward(); });
  constexpr std::int64_t kTrainedBytes = 2L * 5 * 128 * 4;
  REQUIRE(cost.reduce_scatter_bytes <= ranks() * kTrainedBytes);  // One rank may have them all.
}

TEST_CASE("a parameter trains from the moment that it is unfrozen", "[codecs]") {
  const Mesh mesh = GENERATE(from_range(all_meshes()));
  check_parity([&](Run& run) {
    Stack model(3);
    const auto train_weights = [&](bool value) {
      for (nn::Linear& layer : model.layers) {
        layer->weight.requires_grad_(value);
      }
    };
    train_weights(false);
    run.shard_children(model, {.mesh = mesh});
    torch::optim::SGD optimizer = make_sgd(model);
    for (int step = 0; step < 7; ++step) {
      optimizer.zero_grad();
      for (const bool syncs : {false, true}) {
        std::optional<NoSync> accumulating;
        if (!syncs && run.sharded()) {
          accumulating.emplace(sharded_module(model));
        }
        run.mean([&](int r) {
             train_weights(step == 2 || (step == 3 && syncs));
             const Tensor hidden = model.through({0}, model.input(r, step));
             train_weights(step == 2 || step == 3 || (step == 5 && syncs && r == 0));
             const Tensor loss = model.through({1, 2}, hidden).square().mean();
             train_weights(step == 2 || step == 3 || step == 5);
             return loss;
           })
            .backward();
      }
      optimizer.step();
      run.observe(model);
    }
  });
}

TEST_CASE("codecs that can't work are refused at once", "[codecs]") {
  Stack model(1);
  require_refusal([&] { shard(model, {.mp_policy = {.param_codec = codecs::int8()}}); },
                  {"needs a param_dtype"});
  const ShardedModule controls = shard(model, {.mp_policy = {.reduce_codec = codecs::int8()}});
  require_refusal([&] { controls.register_comm_hook(default_comm_hooks::bf16_compress_hook); },
                  {"has a reduce_codec"});
}

}  // namespace
}  // namespace fsdp::test

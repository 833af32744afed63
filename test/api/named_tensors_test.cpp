#include "support/saved.h"

namespace fsdp::test {
namespace {

NamedTensors functional_weights() {
  const auto options = torch::device(world().device()).requires_grad(true);
  return {{"net.first.w", torch::randn({7, 6}, options)},
          {"scale", torch::ones({}, options)},
          {"net.second.w", torch::randn({1, 7}, options)},
          {"frozen", torch::randn({7}, options.requires_grad(false))}};
}

TEST_CASE("named tensors train as one process's, with no module", "[named_tensors]") {
  check_parity([](Run& run) {
    const NamedTensors w = functional_weights();
    std::optional<ShardedTensors> sharded;
    if (run.sharded()) {
      sharded = fully_shard(w, {.auto_wrap = wrap::by_name("net.*"), .world = world()});
      REQUIRE(sharded->shards.keys() == w.keys());
      REQUIRE_FALSE(sharded->shards["frozen"].requires_grad());
    }
    const std::vector<Tensor> parameters = (sharded ? sharded->shards : w).values();
    torch::optim::Adam optimizer(parameters, 0.01);
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      run.mean([&](int r) {
           const Tensor x = torch::linear(batch(r, step, {3, 6}), w["net.first.w"], w["frozen"]);
           return (torch::linear(x.tanh(), w["net.second.w"]) * w["scale"]).square().mean();
         })
          .backward();
      sharded ? void(clip_grad_norm(*sharded, 0.1))
              : void(nn::utils::clip_grad_norm_(parameters, 0.1));
      optimizer.step();
    }
    const StateDict state = sharded ? full_state_dict(*sharded) : StateDict(w);
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      run.observe("a shard", parameters[i]);
      run.observe(w[i].key(), state[w[i].key()]);
    }
  });
}

TEST_CASE("named tensors that can't be sharded", "[named_tensors]") {
  const Tensor leaf = torch::ones({2}, torch::requires_grad());
  const ShardOptions options{.world = world()};
  require_refusal([&] { fully_shard(NamedTensors(), options); }, {"no tensors"});
  require_refusal([&] { fully_shard({{"a..b", leaf}}, options); }, {"'a..b'", "empty"});
  require_refusal([&] { fully_shard({{"a", Tensor()}}, options); }, {"'a'", "undefined"});
  require_refusal([&] { fully_shard({{"a.b", leaf * 2}}, options); }, {"'a.b'", "detached"});
}

}  // namespace
}  // namespace fsdp::test

#include "support/saved.h"

namespace fsdp::test {
namespace {

using MakeOptimizer = std::function<std::unique_ptr<torch::optim::Optimizer>(ModuleRef)>;

template <typename Optimizer, typename Options>
MakeOptimizer maker(const Options& options) {
  return [=](ModuleRef model) {
    return std::make_unique<Optimizer>(distinct_parameters(model), options);
  };
}

// With every option off its default, and then with none.
std::vector<std::pair<MakeOptimizer, MakeOptimizer>> stock_optimizers() {
  const auto adam = [](auto options) {
    return options.lr(0.01).betas({0.8, 0.9}).eps(1e-5).weight_decay(0.1).amsgrad(true);
  };
  return {{maker<torch::optim::SGD>(
               torch::optim::SGDOptions(0.01).momentum(0.8).weight_decay(0.1).nesterov(true)),
           maker<torch::optim::SGD>(torch::optim::SGDOptions(1).dampening(0.5))},
          {maker<torch::optim::Adam>(adam(torch::optim::AdamOptions())),
           maker<torch::optim::Adam>(torch::optim::AdamOptions())},
          {maker<torch::optim::AdamW>(adam(torch::optim::AdamWOptions())),
           maker<torch::optim::AdamW>(torch::optim::AdamWOptions())},
          {maker<torch::optim::RMSprop>(torch::optim::RMSpropOptions(0.02)
                                            .alpha(0.9)
                                            .eps(1e-5)
                                            .weight_decay(0.1)
                                            .momentum(0.5)
                                            .centered(true)),
           maker<torch::optim::RMSprop>(torch::optim::RMSpropOptions())},
          {maker<torch::optim::Adagrad>(torch::optim::AdagradOptions(0.02)
                                            .lr_decay(0.1)
                                            .weight_decay(0.1)
                                            .initial_accumulator_value(0.5)
                                            .eps(1e-5)),
           maker<torch::optim::Adagrad>(torch::optim::AdagradOptions())}};
}

torch::optim::AdamParamState& adam_state(torch::optim::Optimizer& optimizer,
                                         const Tensor& parameter) {
  return dynamic_cast<torch::optim::AdamParamState&>(
      *optimizer.state().at(parameter.unsafeGetTensorImpl()));
}

TEST_CASE("every stock optimizer goes on from each kind of dict, bit for bit",
          "[state][optimizer]") {
  for (const auto& [make_tuned, make_default] : stock_optimizers()) {
    Awkward model;
    shard_children(model);
    const auto optimizer = make_tuned(model);
    model.train_steps(*optimizer, 0, 2);
    const StateDict weights = full_state_dict(model);
    const std::vector<std::pair<OptimizerStateDict, LoadOptions>> loads{
        {full_optimizer_state_dict(model, *optimizer), {}},
        {full_optimizer_state_dict(model, *optimizer, {.rank0_only = true, .cpu_offload = true}),
         {.rank0_only = true}},
        {sharded_optimizer_state_dict(model, *optimizer), {}}};
    REQUIRE(loads[1].first.state.is_empty() == (rank() != 0));
    model.train_steps(*optimizer, 2, 3);
    const StateDict expected = full_state_dict(model);

    const auto resumed = make_default(model);  // It has state of its own from the second load on.
    for (const auto& [state, options] : loads) {
      INFO(loads[0].first.type);
      load_state_dict(model, weights);
      load_optimizer_state_dict(model, *resumed, state, options);
      require_same(full_optimizer_state_dict(model, *resumed), loads[0].first);
      model.train_steps(*resumed, 2, 3);
      require_same(full_state_dict(model), expected);
    }
  }
}

TEST_CASE("the full optimizer state is that of one process", "[state][optimizer]") {
  for (const Mesh& mesh : all_meshes()) {
    check_parity([&](Run& run) {
      Awkward model;
      run.shard_children(model, {.mesh = mesh});
      torch::optim::Adam optimizer(distinct_parameters(model), 0.01);
      run.train(model, optimizer, 2, [&](int r, int step) { return model.loss(r, step); });
      const StateDict state =
          run.sharded() ? full_optimizer_state_dict(model, optimizer).state : StateDict();
      for (const std::string name :
           {"scale", "one_row", "empty", "replicated", "tied", "head.weight"}) {
        const auto& own = adam_state(optimizer, model.named_parameters()[name]);
        run.observe(name, run.sharded() ? state[name + ".exp_avg"] : own.exp_avg());
        run.observe(name, run.sharded() ? state[name + ".step"] : torch::tensor(own.step()));
      }
      REQUIRE_FALSE(state.contains("unused.weight.step"));
    });
  }
}

TEST_CASE("optimizer state travels in a few collectives", "[state][optimizer]") {
  Stack model(12, 8);
  shard(model);
  torch::optim::Adam optimizer(model.parameters());
  take_step(model, optimizer);
  const Stats cost = cost_of([&] { full_optimizer_state_dict(model, optimizer); });
  const std::int64_t field_bytes = std::int64_t{12} * 9 * 8 * 4;
  REQUIRE(cost.allocations <= 2);  // One batch for each field.
  REQUIRE(cost.all_reduces <= 1);  // For all 24 steps.
  REQUIRE(cost.all_gather_bytes <= 2 * field_bytes * 11 / 10);
}

TEST_CASE("state that is absent stays absent", "[state][optimizer]") {
  Awkward model;
  shard_children(model);
  torch::optim::Adam optimizer(distinct_parameters(model));
  const OptimizerStateDict fresh = full_optimizer_state_dict(model, optimizer);
  REQUIRE(fresh.state.is_empty());
  REQUIRE(optimizer.state().empty());
  require_same(full_state_dict(model), plain_state(Awkward()));

  model.train_steps(optimizer, 0, 1);
  const OptimizerStateDict stepped = full_optimizer_state_dict(model, optimizer);
  REQUIRE(stepped.state["scale.step"].item<int>() == 1);
  load_optimizer_state_dict(model, optimizer, fresh);
  REQUIRE(optimizer.state().empty());

  model.hidden->weight.set_requires_grad(false);
  load_optimizer_state_dict(model, optimizer, stepped);
  require_same(full_optimizer_state_dict(model, optimizer), stepped);
  REQUIRE(optimizer.state().count(model.unused->parameters()[0].unsafeGetTensorImpl()) == 0);
}

TEST_CASE("groups return with their options, an empty one too", "[state][optimizer]") {
  const SharedFolder folder;
  Stack model(2);
  shard_children(model);
  const auto make = [&](int first) {
    return torch::optim::AdamW(std::vector<torch::optim::OptimizerParamGroup>{
        model.layers[first]->parameters(), std::vector<Tensor>(),
        model.layers[1 - first]->parameters()});
  };
  torch::optim::AdamW optimizer = make(0);
  optimizer.param_groups()[1].options().set_lr(0.25);
  optimizer.param_groups()[2].options().set_lr(1.0 / 3);
  take_step(model, optimizer);
  save_checkpoint(folder / "a", model, optimizer);

  torch::optim::AdamW resumed = make(0);
  load_checkpoint(folder / "a", model, resumed);
  REQUIRE(resumed.param_groups()[1].options().get_lr() == 0.25);
  REQUIRE(resumed.param_groups()[2].options().get_lr() == 1.0 / 3);
  require_same(full_optimizer_state_dict(model, resumed),
               full_optimizer_state_dict(model, optimizer));

  torch::optim::AdamW swapped = make(1);
  require_refusal([&] { load_checkpoint(folder / "a", model, swapped); },
                  {"'layer1.weight' was saved in the optimizer's group 2"});
  torch::optim::Adam other(model.parameters());
  require_refusal([&] { load_checkpoint(folder / "a", model, other); },
                  {"AdamW with 3 group(s)", "Adam with 1"});
}

TEST_CASE("a rank with no state for a parameter takes part", "[state][optimizer]") {
  Awkward model;
  shard_children(model);
  std::vector<Tensor> nonempty = distinct_parameters(model);
  std::erase_if(nonempty, [](const Tensor& shard) { return shard.numel() == 0; });
  torch::optim::Adam some(nonempty);
  torch::optim::Adam all(distinct_parameters(model));
  model.train_steps(all, 0, 1);
  some.step();
  OptimizerStateDict expected = full_optimizer_state_dict(model, all);
  for (const char* const field : {"step", "exp_avg", "exp_avg_sq"}) {
    expected.state.erase(std::string("empty.") + field);
  }
  const OptimizerStateDict found = full_optimizer_state_dict(model, some);
  require_same(found.state, expected.state);

  some.state().clear();
  load_optimizer_state_dict(model, some, found, {.rank0_only = true});
  require_same(full_optimizer_state_dict(model, some), found);

  const Tensor shard = model.head->parameters()[0];
  const Tensor rows = adam_state(all, shard).exp_avg().clone();
  if (rank() == 1) {
    all.state().clear();
    local_tensor(rows).zero_();
  }
  const StateDict patchy = full_optimizer_state_dict(model, all).state;
  REQUIRE(patchy["head.weight.exp_avg"].equal(full_tensor(rows, shard)));
  REQUIRE(patchy["head.weight.step"].item<int>() == 1);
}

TEST_CASE("ranks whose optimizers disagree are told", "[state][optimizer]") {
  Stack model(2);
  shard_children(model);
  torch::optim::Adam optimizer(model.parameters(), 0.5);
  take_step(model, optimizer);
  const bool odd_one = rank() == ranks() - 1;
  const auto get = [&] { sharded_optimizer_state_dict(model, optimizer); };

  adam_state(optimizer, model.parameters()[2]).step(odd_one ? 4 : 1);
  require_disagreement(get, {"'layer1.weight.step'", "is 1 on one and 4 on another"});
  optimizer.param_groups()[0].options().set_lr(odd_one ? 0.25 : 0.5);
  require_disagreement(get, {"option 'lr'", "0.5 on rank 0, but 0.25"});
}

TEST_CASE("optimizers that can't be saved are refused", "[state][optimizer]") {
  struct Logging : torch::optim::SGD {
    using SGD::SGD;
  };
  Stack model(2);
  torch::optim::SGD early(model.parameters(), 0.1);
  shard_children(model);
  const auto refuse = [&](torch::optim::Optimizer&& optimizer,
                          const std::string& phrase) {  // NOLINT(*-moved)
    require_refusal([&] { full_optimizer_state_dict(model, optimizer); }, {phrase});
  };
  refuse(torch::optim::LBFGS(model.parameters()), "Save it with torch::save");
  refuse(Logging(model.parameters(), 0.1), "register_optimizer");
  refuse(torch::optim::SGD({torch::ones({2})}, 0.1),
         "Float[2], which is no parameter of the model");
  refuse(std::move(early), "Build it after fully_shard");
}

TEST_CASE("a bad optimizer dict changes nothing", "[state][optimizer]") {
  Stack model(2);
  shard_children(model);
  torch::optim::Adam optimizer(model.parameters());
  take_step(model, optimizer, 0);
  const OptimizerStateDict old = full_optimizer_state_dict(model, optimizer);
  take_step(model, optimizer, 1);
  const OptimizerStateDict present = full_optimizer_state_dict(model, optimizer);
  const auto refuse = [&](const std::function<void(OptimizerStateDict&)>& spoil,
                          const std::string& phrase) {
    OptimizerStateDict state = old;
    spoil(state);
    require_refusal([&] { load_optimizer_state_dict(model, optimizer, state); }, {phrase});
    require_same(full_optimizer_state_dict(model, optimizer), present);
  };
  refuse([](auto& d) { d.state["layer1.bias.exp_avg"] = torch::ones({}); }, "expected Float[6]");
  refuse([](auto& d) { d.state["layer1.bias.step"] = torch::tensor(1.5); }, "is 1.5");
  refuse([](auto& d) { d.state.erase("layer1.bias.step"); }, "missing: 'layer1.bias.step'");
  refuse([](auto& d) { d.state.erase("layer1.bias.exp_avg"); }, "missing: 'layer1.bias.exp_avg'");
  refuse([](auto& d) { d.state.insert("layer1.bias.x", torch::ones({6})); },
         "unexpected: 'layer1.bias.x'");
  refuse([](auto& d) { d.param_groups[0].options["lr"] = "fast"; }, "'param_groups.0.lr' is fast");
  refuse([](auto& d) { d.param_groups[0].options.erase("eps"); }, "missing: 'param_groups.0.eps'");
  refuse([](auto& d) { d.param_groups[0].params.pop_back(); }, "missing: 'layer1.bias'");
}

// Keeps a zero-dim tensor, a flag, and state of another dtype than the parameter's.
struct SignOptions : torch::optim::OptimizerCloneableOptions<SignOptions> {
  double rate = 0.1;
};

struct SignState : torch::optim::OptimizerCloneableParamState<SignState> {
  Tensor damping;
  Tensor trace;
  bool flipped = false;
};

struct Sign : torch::optim::Optimizer {
  explicit Sign(std::vector<Tensor> parameters)
      : Optimizer(std::move(parameters), std::make_unique<SignOptions>()) {}

  SignState& state_of(const Tensor& parameter) {
    auto& slot = state()[parameter.unsafeGetTensorImpl()];
    if (!slot) {
      slot = std::make_unique<SignState>();
      dynamic_cast<SignState&>(*slot).damping = torch::ones({}, parameter.device());
      dynamic_cast<SignState&>(*slot).trace = torch::zeros_like(parameter, torch::kDouble);
    }
    return dynamic_cast<SignState&>(*slot);
  }

  Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    for (const Tensor& parameter : param_groups()[0].params()) {
      if (parameter.grad().defined()) {
        SignState& own = state_of(parameter);
        own.flipped = !own.flipped;
        own.trace.mul_(own.flipped ? 0.5 : 0.7).add_(parameter.grad());
        parameter.sub_(own.trace * own.damping.mul_(0.9),
                       dynamic_cast<SignOptions&>(param_groups()[0].options()).rate);
      }
    }
    return {};
  }
};

TEST_CASE("an optimizer of one's own joins through an adapter", "[state][optimizer]") {
  register_optimizer<Sign, SignOptions, SignState>(
      "Sign", [](SignOptions& o) -> Fields { return {{"rate", &o.rate}}; },
      [](SignState& s) -> Fields {
        return {{"damping", &s.damping}, {"trace", &s.trace}, {"flipped", &s.flipped}};
      });
  const SharedFolder folder;
  Awkward model;
  shard_children(model);
  Sign optimizer(distinct_parameters(model));
  dynamic_cast<SignOptions&>(optimizer.param_groups()[0].options()).rate = 0.01;
  model.train_steps(optimizer, 0, 1);
  save_checkpoint(folder / "a", model, optimizer);
  const OptimizerStateDict saved = full_optimizer_state_dict(model, optimizer);
  REQUIRE(saved.scalar_fields == std::set<std::string>{"damping", "flipped"});
  REQUIRE(saved.state["scale.trace"].scalar_type() == torch::kDouble);
  model.train_steps(optimizer, 1, 2);

  Awkward resumed(1);
  shard(resumed);
  Sign second(distinct_parameters(resumed));
  load_checkpoint(folder / "a", resumed, second);
  require_same(full_optimizer_state_dict(resumed, second), saved);
  REQUIRE(second.state_of(resumed.named_parameters()["scale"]).damping.dim() == 0);
  resumed.train_steps(second, 1, 2);
  require_same(full_state_dict(resumed), full_state_dict(model), 1e-6);

  SignState& state = optimizer.state_of(model.hidden->parameters()[0]);
  state.damping.fill_(rank());
  require_disagreement([&] { full_optimizer_state_dict(model, optimizer); },
                       {"'hidden.weight.damping'"});
  state.damping.fill_(1);
  const Tensor columns = batch(0, 0, {6});  // A statistic of each column, as Adafactor has.
  state.trace = columns.clone();
  const OptimizerStateDict factored = full_optimizer_state_dict(model, optimizer);
  optimizer.state().clear();
  load_optimizer_state_dict(model, optimizer, factored);
  REQUIRE(optimizer.state_of(model.hidden->parameters()[0]).trace.equal(columns));
}

}  // namespace
}  // namespace fsdp::test

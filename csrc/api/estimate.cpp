#include <c10/util/env.h>
#include <fsdp/memory.h>

#include <unordered_map>
#include <unordered_set>

#include "api/auto_wrap.h"
#include "comm/bootstrap/launch_env.h"
#include "module/dry_run.h"
#include "optim/steps.h"
#include "support/fail.h"

namespace fsdp {
namespace detail {
namespace {

// Makes the units that `fully_shard` would, and guesses at a forward through them.
class Planner {
 public:
  Planner(const EstimateOptions& options, std::string backend, Ignored ignored)
      : through_call_(options.through_call),
        unavailable_(std::move(ignored)),
        spec_{.units = {},
              .forward = {},
              .state_bytes =
                  [&options](const Outline& outline) {
                    return options.eight_bit_state
                               ? eight_bit_state_bytes(outline.sizes, outline.dtype)
                               : options.optimizer_states * outline.whole_bytes();
                  },
              .steps_in_backward = options.step_in_backward,
              .backend = std::move(backend),
              .resident_budget = options.resident_budget} {}

  void add_unit(const PlannedUnit& planned) {
    const ModuleScan found = scan_modules({planned.root}, unavailable_, /*rank=*/0);
    if (!found.taken.empty()) {
      fail("estimate_memory needs a model that is not sharded yet, and '{}' is",
           found.taken.front().name);
    }
    UnitOptions options = planned.options;
    for (const at::Tensor& parameter : planned.root.module->parameters()) {
      options.has_inner_units |= places_.contains(parameter.unsafeGetTensorImpl());
    }
    for (const UnitSpec& each : split_into_units(found.fresh, options, /*rank=*/0)) {
      const auto id = static_cast<UnitId>(spec_.units.size());
      DryRunSpec::Member& unit = spec_.units.emplace_back(DryRunSpec::Member{{}, {}, each.options});
      for (const ModuleScan::Found& fresh : each.parameters) {
        places_[fresh.tensor().unsafeGetTensorImpl()] = {id, unit.parameters.size()};
        unavailable_.insert(fresh.tensor().unsafeGetTensorImpl());
        unit.parameters.push_back(fresh.outline(options));
        unit.trains.push_back(fresh.tensor().requires_grad());
      }
      roots_[planned.root.module].push_back(id);
    }
  }

  void run(const torch::nn::Module& module) {
    using Kind = DryRunSpec::Moment::Kind;
    const std::vector<UnitId> held = through_call_ ? roots_[&module] : std::vector<UnitId>();
    for (const UnitId unit : held) {
      spec_.forward.push_back({.kind = Kind::Enter, .unit = unit});
    }
    const Kind use =
        module.name().find("Embedding") == std::string::npos ? Kind::Use : Kind::Lookup;
    for (const at::Tensor& parameter : module.parameters(/*recurse=*/false)) {
      if (const auto place = places_.find(parameter.unsafeGetTensorImpl());
          place != places_.end()) {
        const auto [unit, index] = place->second;
        spec_.forward.push_back({.kind = use, .unit = unit, .index = index});
      }
    }
    for (const auto& child : module.children()) {
      run(*child);
    }
    for (const UnitId unit : held) {
      spec_.forward.push_back({.kind = Kind::Leave, .unit = unit});
    }
  }

  [[nodiscard]] const DryRunSpec& spec() const { return spec_; }

 private:
  bool through_call_;
  Ignored unavailable_;
  DryRunSpec spec_;
  std::unordered_map<const void*, std::pair<UnitId, std::size_t>> places_;
  std::unordered_map<const void*, std::vector<UnitId>> roots_;
};

}  // namespace
}  // namespace detail

MemoryUse estimate_memory(ModuleRef module, const EstimateOptions& options) {
  constexpr int kMostRanks = 1'000'000;
  if (options.ranks < 1 || options.ranks > kMostRanks || options.optimizer_states < 0) {
    detail::fail(
        "estimate_memory got {} ranks and {} optimizer_states; expected 1 to {}, and 0 or more",
        options.ranks, options.optimizer_states, kMostRanks);
  }
  const std::string chosen = detail::read_backend(c10::utils::get_env);
  const std::string backend = options.backend.value_or(chosen.empty() ? "nccl" : chosen);
  const detail::BackendTraits& traits = detail::traits_of_backend(backend);
  if (options.resident_budget < 0 || !(traits.can_be_made || traits.shares_memory)) {
    detail::fail(
        "estimate_memory got the backend \"{}\" and a resident_budget of {}; expected nccl, gloo "
        "or "
        "shm, and 0 or more",
        backend, options.resident_budget);
  }
  const detail::WorldOutline world{
      .rank = 0, .size = options.ranks, .can_make = [](const detail::MeshShape&) { return true; }};
  const detail::Root root{.module = &*module, .path = ""};
  const detail::Ignored ignored = detail::all_ignored(options.shard, world.rank);
  detail::check_nesting({root}, ignored, options.shard.auto_wrap.has_value(), world.rank);
  std::vector<detail::PlannedUnit> units =
      detail::plan_auto_wrap({root}, ignored, options.shard, world);
  units.push_back({root, detail::resolve_options(options.shard, world, module->name())});

  detail::Planner planner(options, backend, ignored);
  for (const detail::PlannedUnit& unit : units) {
    planner.add_unit(unit);
  }
  planner.run(*module);
  return planner.spec().peaks();
}

}  // namespace fsdp

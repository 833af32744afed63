#include "api/auto_wrap.h"

#include <fsdp/annotations.h>

#include <algorithm>

#include "api/device_mesh.h"
#include "module/records.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

bool is_one_of(const Roots& roots, const torch::nn::Module& module) {
  return std::ranges::find(roots, &module, &Root::module) != roots.end();
}

bool has_unit(const at::Tensor& parameter) {
  const Managed* const managed = find_parameter(parameter);
  return managed != nullptr && (parameter.is_same(managed->parameter().shard.lock()) ||
                                parameter.is_same(managed->parameter().handle.lock()));
}

// The parameters below the module that no unit has, or is planned to have.
std::vector<at::Tensor> free_parameters(const Root& root, const Ignored& unavailable) {
  std::vector<at::Tensor> parameters;
  Ignored seen;
  for_each_module({root}, {}, [&](const torch::nn::Module& module, const std::string& /*path*/) {
    for (const at::Tensor& parameter : module.parameters(/*recurse=*/false)) {
      const void* const key = parameter.unsafeGetTensorImpl();
      if (!unavailable.contains(key) && !is_ignored(parameter) && !has_unit(parameter) &&
          seen.insert(key).second) {
        parameters.push_back(parameter);
      }
    }
  });
  return parameters;
}

// Whether parameters, or modules that hold some, have come since the module was sharded.
bool has_grown(const Root& root) {
  bool has_new_holder = false;
  for_each_module({root}, {}, [&](const torch::nn::Module& module, const std::string& /*path*/) {
    has_new_holder |= !annotations::is_managed(module) && !module.parameters(false).empty();
  });
  return has_new_holder || !free_parameters(root, {}).empty();
}

MeshShape resolve_mesh(const Mesh& mesh, const WorldOutline& world, const std::string& where) {
  const int size = world.size;
  if (mesh.shard_over) {
    const auto shape = MeshShape::of(size, grid_of(*mesh.shard_over));
    if (!shape || mesh.shard || mesh.replicate) {
      fail_on(
          world.rank,
          "{} is to be sharded over {}. That must fit the world's {} rank(s), and the mesh must "
          "have no replicate or shard beside it.",
          where, names_of(*mesh.shard_over), size);
    }
    return *shape;
  }
  const auto other = [&](std::optional<int> given) {
    return size / std::max(given.value_or(1), 1);
  };
  const int shards = mesh.shard.value_or(other(mesh.replicate));
  const int copies = mesh.replicate.value_or(other(shards));
  const auto shape = MeshShape::of(size, Grid(shards));
  if (!shape || shards < 1 || copies < 1 || static_cast<std::int64_t>(shards) * copies != size) {
    const auto shown = [](std::optional<int> given) {
      return given ? fmt::to_string(*given) : "?";
    };
    fail_on(world.rank,
            "the mesh {} x {} (replicate x shard) of {} doesn't fit the world's {} rank(s)",
            shown(mesh.replicate), shown(mesh.shard), where, size);
  }
  return *shape;
}

void check_precision(const MixedPrecisionPolicy& policy, int rank, const std::string& where) {
  for (const auto& [name, dtype] : {std::pair("param_dtype", policy.param_dtype),
                                    std::pair("reduce_dtype", policy.reduce_dtype),
                                    std::pair("output_dtype", policy.output_dtype)}) {
    if (dtype && (!c10::isFloatingType(*dtype) || c10::elementSize(*dtype) == 1)) {
      fail_on(rank, "{} of {} is {}; expected BFloat16, Half, Float or Double", name, where,
              c10::toString(*dtype));
    }
  }
  if (policy.param_codec && !policy.param_dtype) {
    fail_on(rank, "{} has a param_codec, and so needs a param_dtype to decode to", where);
  }
  if (std::ranges::any_of(policy.exempt_inputs, [](int position) { return position < 0; })) {
    fail_on(rank, "exempt_inputs of {} has a negative position", where);
  }
}

}  // namespace

std::vector<at::Tensor> parameters_to_ignore(const ShardOptions& options, int rank) {
  std::vector<at::Tensor> parameters = options.ignored_params;
  for (const at::Tensor& parameter : parameters) {
    if (!parameter.defined()) {
      fail_on(rank, "ignored_params holds an undefined tensor");
    }
    if (const Managed* const managed = find_parameter(parameter)) {
      fail_on(rank, "parameter '{}' is to be ignored, but an earlier call has sharded it",
              managed->name());
    }
  }
  // Those that have a unit already keep it.
  for (const ModuleRef& module : options.ignored_modules) {
    std::ranges::copy(module->parameters(), std::back_inserter(parameters));
  }
  for (const at::Tensor& parameter : parameters) {
    if (const Slice* const slice = find_slice(parameter);
        slice != nullptr && slice->along.size() > 1) {
      fail_on(rank,
              "a slice along {} can't be ignored, since a checkpoint would keep only rank 0's",
              slice->axes);
    }
  }
  return parameters;
}

Ignored all_ignored(const ShardOptions& options, int rank) {
  Ignored ignored;
  for (const at::Tensor& parameter : parameters_to_ignore(options, rank)) {
    ignored.insert(parameter.unsafeGetTensorImpl());
  }
  for (const ModuleRef& module : options.ignored_modules) {
    ignored.insert(&*module);
  }
  return ignored;
}

void check_nesting(const Roots& roots, const Ignored& ignored, bool auto_wrap, int rank) {
  for (const Root& root : roots) {
    const torch::nn::Module& module = *root.module;
    const auto record = annotations::is_managed(module) ? find_record(module) : nullptr;
    if (record && record->is_root) {
      if (!has_grown(root)) {
        fail_on(rank, "module {} is sharded already", describe_module(module, record->path));
      }
    } else if (annotations::is_managed(module)) {
      fail_on(
          rank,
          "module {} is part of a unit that a parent made. Shard the children before their parent.",
          describe_module(module, record ? record->path : ""));
    }
    if (ignored.contains(&module) || annotations::has_mark(module, kIgnoredModule)) {
      fail_on(rank, "module {} is to be ignored, and so can't be sharded",
              describe_module(module, root.path));
    }
  }
  for_each_module(auto_wrap ? roots : Roots(), ignored,
                  [&](torch::nn::Module& module, const std::string& path) {
                    if (const auto record = find_record(module); record && record->is_root) {
                      fail_on(rank,
                              "auto_wrap was given, but module {} is sharded already. Shard by "
                              "hand or by a policy, "
                              "or put that module in ignored_modules.",
                              describe_module(module, path));
                    }
                  });
}

std::vector<PlannedUnit> plan_auto_wrap(const Roots& roots, const Ignored& ignored,
                                        const ShardOptions& options, const WorldOutline& world) {
  std::vector<PlannedUnit> units;
  if (!options.auto_wrap) {
    return units;
  }
  if (!options.auto_wrap->selects) {
    fail_on(world.rank, "the auto_wrap policy has no function");
  }
  Ignored unavailable = ignored;
  for_each_module(roots, ignored, [&](torch::nn::Module& module, const std::string& path) {
    if (is_one_of(roots, module) || annotations::is_managed(module)) {
      return;
    }
    const Root root{.module = &module, .path = path};
    const std::vector<at::Tensor> parameters = free_parameters(root, unavailable);
    wrap::Candidate candidate{.module = &module, .path = path};
    for (const at::Tensor& parameter : parameters) {
      candidate.numel += parameter.numel();
    }
    ShardOptions own{.mesh = options.mesh,
                     .reshard_after_forward = options.reshard_after_forward,
                     .mp_policy = options.mp_policy,
                     .offload_policy = options.offload_policy,
                     .shard_dim = options.shard_dim,
                     .keep_matrices_whole = options.keep_matrices_whole};
    if (!options.auto_wrap->selects(candidate, own)) {
      return;
    }
    const std::string where = describe_module(module, path);
    if (own.auto_wrap || own.world || own.sync_batch_norm || !own.ignored_modules.empty() ||
        !own.ignored_params.empty()) {
      fail_on(world.rank,
              "for module {}, the policy may change only mesh, reshard_after_forward, mp_policy "
              "and offload_policy",
              where);
    }
    units.push_back({.root = root, .options = resolve_options(own, world, where)});
    for (const at::Tensor& parameter : parameters) {
      unavailable.insert(parameter.unsafeGetTensorImpl());
    }
  });
  if (units.empty()) {
    fail_on(world.rank, "the auto_wrap policy {} matches no module below {}",
            options.auto_wrap->description,
            describe_module(*roots.front().module, roots.front().path));
  }
  return units;
}

void check_units(const Roots& roots, const UnitOptions& options, Ignored& unavailable,
                 const Engine& engine, const WorldOutline& world) {
  const ModuleScan found = scan_modules(roots, unavailable, world.rank);
  for (const UnitSpec& unit : split_into_units(found.fresh, options, world.rank)) {
    for (const ModuleScan::Found& fresh : unit.parameters) {
      unavailable.insert(fresh.tensor().unsafeGetTensorImpl());
      if (const Slice* const slice = find_slice(fresh.tensor());
          slice != nullptr && (slice->engine != &engine || !world.can_make(unit.options.mesh))) {
        fail_on(world.rank,
                "parameter '{}' is a slice along {}. That mesh must be of the world that it is "
                "sharded over, which with a group of your own needs InitOptions::make_subgroup.",
                fresh.name, slice->axes);
      }
    }
  }
}

UnitOptions resolve_options(const ShardOptions& options, const WorldOutline& world,
                            const std::string& where) {
  check_precision(options.mp_policy, world.rank, where);
  UnitOptions resolved{.mesh = resolve_mesh(options.mesh, world, where),
                       .precision = options.mp_policy,
                       .shard_dim = options.shard_dim,
                       .data_ranks = options.mesh.data_ranks};
  // Python code takes a shard for a DTensor, and works out from that which rows a rank has.
  resolved.cuts =
      interpreter().is_python() && !options.keep_matrices_whole ? Cuts::Chunks : Cuts::Flat;
  if (options.offload_policy) {
    resolved.place = options.offload_policy->pin_memory ? Place::Pinned : Place::Host;
  }
  if (const int* const ranks = std::get_if<int>(&options.reshard_after_forward)) {
    if (*ranks < 1 || resolved.mesh.shards.size() % *ranks != 0) {
      fail_on(world.rank,
              "reshard_after_forward of {} is {}; expected true, false or a divisor of {}", where,
              *ranks, resolved.mesh.shards.size());
    }
    resolved.reshard_after_forward = *ranks > 1;
    resolved.mesh.shards_after_forward = *ranks > 1 ? *ranks : resolved.mesh.shards.size();
  } else {
    resolved.reshard_after_forward = std::get<bool>(options.reshard_after_forward);
  }
  if (!world.can_make(resolved.mesh)) {
    fail_on(world.rank,
            "the options of {} need groups of some of the ranks. With a group of your "
            "own, give InitOptions::make_subgroup too.",
            where);
  }
  return resolved;
}

}  // namespace fsdp::detail

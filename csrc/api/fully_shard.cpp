#include <fsdp/annotations.h>
#include <fsdp/fully_shard.h>

#include "api/auto_wrap.h"
#include "api/controls.h"
#include "runtime/meeting.h"
#include "runtime/records.h"
#include "runtime/sync_batch_norm.h"
#include "support/fail.h"

namespace fsdp {
namespace {

std::vector<at::Tensor> parameters_to_ignore(const ShardOptions& options, int rank) {
  std::vector<at::Tensor> parameters = options.ignored_params;
  for (const at::Tensor& parameter : parameters) {
    if (!parameter.defined()) {
      detail::fail_on(rank, "ignored_params holds an undefined tensor");
    }
    if (const detail::Managed* const managed = detail::find_parameter(parameter)) {
      detail::fail_on(rank, "parameter '{}' is to be ignored, but an earlier call has sharded it",
                      managed->name());
    }
  }
  // Those that have a unit already keep it.
  for (const ModuleRef& module : options.ignored_modules) {
    std::ranges::copy(module->parameters(), std::back_inserter(parameters));
  }
  return parameters;
}

}  // namespace

ShardedModule fully_shard(const std::vector<ModuleRef>& modules, const ShardOptions& options) {
  const World world = options.world ? *options.world : init();
  const std::shared_ptr<detail::Engine>& engine = world.engine();
  if (modules.empty()) {
    detail::fail_on(world.rank(), "fully_shard was given no modules");
  }
  detail::Roots roots;
  for (const ModuleRef& module : modules) {
    roots.push_back(
        {.module = &*module, .path = modules.size() == 1 ? "" : std::to_string(roots.size())});
  }
  const std::vector<at::Tensor> ignored_parameters = parameters_to_ignore(options, world.rank());
  detail::Ignored ignored;
  for (const at::Tensor& parameter : ignored_parameters) {
    ignored.insert(parameter.unsafeGetTensorImpl());
  }
  for (const ModuleRef& module : options.ignored_modules) {
    ignored.insert(&*module);
  }

  detail::check_nesting(roots, ignored, options.auto_wrap.has_value(), world.rank());
  const auto root_options = detail::resolve_options(options, *engine, roots.front().module->name());
  const auto units = detail::plan_auto_wrap(roots, ignored, options, *engine);
  if (options.sync_batch_norm) {
    detail::check_synchronizable(roots, ignored, world.rank());
  }
  // The ranks agree on all that will be done before any of it is.
  std::string purpose =
      "calling fully_shard" + detail::survey(roots, ignored, world.rank()).description;
  for (const detail::PlannedUnit& unit : units) {
    purpose += fmt::format("\na unit at '{}'{}", unit.root.path, unit.options.describe());
  }
  purpose += options.sync_batch_norm ? "\nsync_batch_norm = true" : "";
  const detail::Meeting agreed(*engine, purpose + root_options.describe());

  std::ranges::for_each(ignored_parameters, detail::ignore);
  for (const ModuleRef& module : options.ignored_modules) {
    if (!annotations::is_managed(*module)) {
      annotations::set_mark(*module, detail::kIgnoredModule);
    }
  }
  for (const detail::PlannedUnit& unit : units) {
    detail::adopt(engine, {{.module = unit.root.module, .path = ""}}, unit.options);
  }
  detail::adopt(engine, roots, root_options);
  if (options.sync_batch_norm) {
    detail::synchronize_batch_norms(engine, roots);
  }
  return detail::controls_of(roots);
}

ShardedModule fully_shard(ModuleRef module, const ShardOptions& options) {
  return fully_shard(std::vector{module}, options);
}

ShardedModule replicate(ModuleRef module, ShardOptions options) {
  if (options.mesh.replicate || options.mesh.shard) {
    detail::fail("replicate takes no mesh. For one that also shards, call fully_shard.");
  }
  options.mesh.shard = 1;
  return fully_shard(module, options);
}

}  // namespace fsdp

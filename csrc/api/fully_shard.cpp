#include <fsdp/annotations.h>
#include <fsdp/fully_shard.h>

#include <unordered_set>

#include "api/auto_wrap.h"
#include "api/controls.h"
#include "dispatch/shard_ops/whole.h"
#include "engine/meeting.h"
#include "module/batch_norms.h"
#include "module/buffers.h"
#include "module/records.h"
#include "support/fail.h"

namespace fsdp {
namespace {

// A new layer may have been made from a copy of a shard. In a model that is sharded already, it may
// also have taken over the data of a parameter that has left, as under weight normalization.
void make_whole(const detail::Root& root, const detail::Ignored& ignored) {
  std::unordered_set<const void*> entries;
  for (const at::Tensor& parameter : root.module->parameters()) {
    entries.insert(parameter.unsafeGetTensorImpl());
  }
  const auto stands_alone = [&](const at::Tensor& tensor) {
    const detail::Managed* const managed = detail::find_parameter(tensor);
    return managed == nullptr ||
           (annotations::is_managed(*root.module) &&
            !entries.contains(managed->parameter().shard.lock().unsafeGetTensorImpl()));
  };
  detail::for_each_module({root}, ignored, [&](torch::nn::Module& module, const std::string&) {
    for (const auto& table :
         {module.parameters(/*recurse=*/false), module.buffers(/*recurse=*/false)}) {
      for (const at::Tensor& tensor : table) {
        if (detail::find_sharded(tensor) != nullptr && stands_alone(tensor)) {
          tensor.set_data(detail::whole_copy(tensor, "fully_shard"));
        }
      }
    }
  });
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
  const detail::Ignored ignored = detail::all_ignored(options, world.rank());
  const detail::WorldOutline outline{
      .rank = world.rank(), .size = world.size(), .can_make = [&](const detail::MeshShape& mesh) {
        return engine->context().groups().can_make(mesh);
      }};

  detail::check_nesting(roots, ignored, options.auto_wrap.has_value(), world.rank());
  for (detail::Root& root : roots) {
    make_whole(root, ignored);
    if (annotations::is_managed(*root.module)) {  // It keeps its place in the model.
      root.path = detail::find_record(*root.module)->path;
    }
  }
  const auto root_options = detail::resolve_options(options, outline, roots.front().module->name());
  const auto units = detail::plan_auto_wrap(roots, ignored, options, outline);
  if (options.sync_batch_norm) {
    detail::check_synchronizable(roots, ignored, world.rank());
  }
  // The ranks agree on all that will be done before any of it is.
  std::string purpose =
      "calling fully_shard" + detail::scan_modules(roots, ignored, world.rank()).description;
  detail::Ignored unavailable = ignored;
  for (const detail::PlannedUnit& unit : units) {
    detail::check_units({unit.root}, unit.options, unavailable, *engine, outline);
    purpose += fmt::format("\na unit at '{}'{}", unit.root.path, unit.options.describe());
  }
  detail::check_units(roots, root_options, unavailable, *engine, outline);
  purpose += options.sync_batch_norm ? "\nsync_batch_norm = true" : "";
  const detail::Meeting agreed(*engine, purpose + root_options.describe());
  detail::require_common_buffers(*engine, roots, ignored);

  std::ranges::for_each(detail::parameters_to_ignore(options, world.rank()), detail::ignore);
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
  if (options.mesh.replicate || options.mesh.shard || options.mesh.shard_over) {
    detail::fail("replicate takes no mesh. For one that also shards, call fully_shard.");
  }
  options.mesh.shard = 1;
  return fully_shard(module, options);
}

}  // namespace fsdp

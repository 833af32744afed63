#include <fsdp/annotations.h>
#include <fsdp/no_sync.h>
#include <fsdp/sharded_module.h>

#include <cmath>
#include <map>

#include "api/controls.h"
#include "engine/meeting.h"
#include "module/records.h"
#include "support/fail.h"

namespace fsdp {
namespace detail {

ShardedModule controls_of(const Roots& roots) {
  std::map<std::pair<UnitId, const Engine*>, std::weak_ptr<UnitOwner>> sorted;
  for (const Root& root : roots) {
    for (const at::Tensor& parameter : root.module->parameters()) {
      if (const Managed* const managed = find_parameter(parameter)) {
        sorted[{managed->unit->id(), managed->engine.get()}] = managed->unit->owner;
      }
    }
  }
  ShardedModule::Units all;
  for (const auto& [key, unit] : sorted) {
    all.push_back(unit);
  }
  return {find_record(*roots.front().module)->own_units, std::move(all)};
}

Owners lock_all(const ShardedModule::Units& units) {
  Owners owners;
  for (const auto& unit : units) {
    if (auto owner = unit.lock()) {
      owners.push_back(std::move(owner));
    }
  }
  return owners;
}

}  // namespace detail

namespace {

using detail::lock_all;
using detail::Meeting;
using detail::ReduceSettings;
using detail::Unit;
using detail::UnitPlan;

// These settings shape the collectives, so the ranks make sure that they agree.
void configure(const ShardedModule::Units& units, const std::string& what,
               const std::function<void(Meeting&, Unit&, UnitPlan&)>& change) {
  const detail::Owners owners = lock_all(units);
  for (auto first = owners.begin(); first != owners.end();) {
    detail::Engine& engine = (*first)->engine();
    const auto last =
        std::find_if(first, owners.end(), [&](const auto& o) { return &o->engine() != &engine; });
    std::string purpose = "calling " + what;
    std::for_each(first, last,
                  [&](const auto& o) { purpose += fmt::format("\nunit {}", o->unit().id()); });
    Meeting meeting(engine, purpose);
    for (; first != last; ++first) {
      change(meeting, (*first)->unit(), meeting.plan((*first)->unit()));
    }
  }
}

void set_prefetch(const ShardedModule::Units& own, const char* name,
                  std::vector<detail::UnitId> UnitPlan::* list,
                  const std::vector<ModuleRef>& modules) {
  const detail::Owners owners = lock_all(own);
  std::vector<detail::UnitId> ids;
  std::string what = name;
  for (const ModuleRef& module : modules) {
    const auto record = detail::find_record(*module);
    const detail::Owners targets = record ? lock_all(record->own_units) : detail::Owners();
    if (targets.empty() || owners.empty() ||
        &targets.front()->engine() != &owners.front()->engine()) {
      detail::fail("{}: this module and {} must each have a unit of their own, in one world", name,
                   detail::describe_module(*module, record ? record->path : ""));
    }
    for (const auto& target : targets) {
      ids.push_back(target->unit().id());
      what += fmt::format("\nunit {} in the list", ids.back());
    }
  }
  configure(own, what, [&](Meeting&, Unit&, UnitPlan& plan) { plan.*list = ids; });
}

}  // namespace

ShardedModule sharded_module(ModuleRef module) {
  const auto record = detail::find_record(*module);
  if (!record || !record->is_root) {
    detail::fail("module {} was neither given to fully_shard nor picked by auto_wrap",
                 detail::describe_module(*module, record ? record->path : ""));
  }
  return detail::controls_of({{.module = &*module, .path = ""}});
}

void ShardedModule::unshard() const {
  for (const auto& owner : lock_all(own_)) {
    owner->engine().pager().hold(owner->unit(), detail::Gatherer::Holder::Unshard);
  }
}

void ShardedModule::reshard() const {
  for (const auto& owner : lock_all(own_)) {
    owner->engine().pager().reshard(owner->unit());
  }
}

bool ShardedModule::is_unsharded() const {
  return std::ranges::any_of(
      lock_all(own_), [](const auto& o) { return o->engine().pager().is_unsharded(o->unit()); });
}

void ShardedModule::set_requires_gradient_sync(bool sync, bool recurse) const {
  for (const auto& owner : lock_all(recurse ? all_ : own_)) {
    owner->engine().backward().set_sync(owner->unit(), &ReduceSettings::sync, sync);
  }
}

void ShardedModule::set_requires_all_reduce(bool all_reduce, bool recurse) const {
  for (const auto& owner : lock_all(recurse ? all_ : own_)) {
    owner->engine().backward().set_sync(owner->unit(), &ReduceSettings::all_reduce, all_reduce);
  }
}

void ShardedModule::set_reshard_after_backward(bool reshard, bool recurse) const {
  configure(recurse ? all_ : own_, fmt::format("set_reshard_after_backward({})", reshard),
            [&](Meeting&, Unit&, UnitPlan& plan) { plan.reshard_after_backward = reshard; });
}

void ShardedModule::set_reshard_after_forward(bool reshard, bool recurse) const {
  configure(recurse ? all_ : own_, fmt::format("set_reshard_after_forward({})", reshard),
            [&](Meeting&, Unit&, UnitPlan& plan) { plan.reshard_after_forward = reshard; });
}

void ShardedModule::set_gradient_divide_factor(double factor, bool recurse) const {
  if (!std::isfinite(factor) || factor <= 0) {
    detail::fail("the gradient divide factor is {}; expected a positive number", factor);
  }
  configure(
      recurse ? all_ : own_, fmt::format("set_gradient_divide_factor({})", factor),
      [&](Meeting&, Unit& unit, UnitPlan&) { unit.change_settings().divide_factor = factor; });
}

void ShardedModule::set_modules_to_forward_prefetch(const std::vector<ModuleRef>& modules) const {
  set_prefetch(own_, "set_modules_to_forward_prefetch", &UnitPlan::forward_prefetch, modules);
}

void ShardedModule::set_modules_to_backward_prefetch(const std::vector<ModuleRef>& modules) const {
  set_prefetch(own_, "set_modules_to_backward_prefetch", &UnitPlan::backward_prefetch, modules);
}

void ShardedModule::register_comm_hook(const CommHook& hook, bool recurse) const {
  const Units& units = recurse ? all_ : own_;
  // The type tells two lambdas apart, though not two plain functions.
  const std::string what =
      "register_comm_hook\na hook of type " + c10::demangle(hook.target_type().name());
  configure(units, what, [&](Meeting& meeting, Unit& unit, UnitPlan&) {
    meeting.require_reduced(unit, "register_comm_hook");
    if (hook && unit.precision().reduce_codec) {
      detail::fail("{} has a reduce_codec, and a comm hook would replace that", unit.label());
    }
  });
  // Copies of a std::function would each have their own state.
  const auto shared = std::make_shared<CommHook>(hook);
  for (const auto& owner : lock_all(units)) {
    owner->unit().change_settings().hook =
        hook ? [shared](GradBucket& bucket) { return (*shared)(bucket); } : CommHook();
  }
}

NoSync::NoSync(const ShardedModule& module) {
  for (const auto& owner : lock_all(module.all_)) {
    before_.emplace_back(owner, owner->unit().settings().sync);
  }
  module.set_requires_gradient_sync(false);
}

// NOLINTNEXTLINE(bugprone-exception-escape): ending it inside backward stops with that message.
NoSync::~NoSync() {
  for (const auto& [unit, sync] : before_) {
    if (const auto owner = unit.lock()) {
      owner->engine().backward().set_sync(owner->unit(), &ReduceSettings::sync, sync);
    }
  }
}

}  // namespace fsdp

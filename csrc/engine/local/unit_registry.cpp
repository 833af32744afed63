#include "engine/local/unit_registry.h"

#include "param/managed.h"
#include "support/hash.h"

namespace fsdp::detail {

UnitRegistry::UnitRegistry(Context& context)
    : context_(&context),
      gatherer_(context.memory(), context.tracer()),
      reducer_(context.memory(), context.tracer(), [&context](const Unit& unit) {
        context.progress().note("reducing the gradients of", unit.label());
      }) {}

std::shared_ptr<Unit> UnitRegistry::find(UnitId id) const {
  const auto found = units_.find(id);
  return found == units_.end() ? nullptr : found->second;
}

std::shared_ptr<Unit> UnitRegistry::add(std::string type, std::vector<Parameter> parameters,
                                        const UnitOptions& options) {
  const UnitGroups groups =
      context_->communicate([&] { return context_->groups().for_mesh(options.mesh); });
  auto unit = std::make_shared<Unit>(next_id_++, std::move(type), std::move(parameters), groups,
                                     context_->memory().device(), options);
  units_[unit->id()] = unit;
  reducer_.add(*unit, [this, unit](std::size_t index, const std::shared_ptr<Buffer>& buffer,
                                   std::int64_t offset) {
    return sharded_over({.role = Role::Gradient,
                         .engine = context_->engine(),
                         .unit = unit,
                         .index = index,
                         .keep_alive = buffer},
                        buffer, offset);
  });
  if (unit->is_converted()) {
    unit->add_exact_unit(next_id_++);
    units_[unit->exact_unit->id()] = unit->exact_unit;
  }
  return unit;
}

void UnitRegistry::perform(Action action) {
  const Unit& unit = *units_.at(action.unit);
  context_->communicate_with_hooks([&] {
    context_->progress().note("gathering", unit.label());
    if (action.kind == Action::Kind::Gather) {
      gatherer_.gather(unit);
    } else if (action.kind == Action::Kind::Release) {
      gatherer_.release(unit);
    } else {
      // A comm hook does the whole reduction, even if an older route lists only the reduce-scatter.
      reducer_.reduce(unit,
                      /*is_partial=*/action.kind == Action::Kind::Scatter && !unit.settings().hook,
                      [this](const Message& own) { return context_->channel().distinct(own); });
    }
  });
}

void UnitRegistry::finish_reductions() {
  context_->communicate_with_hooks([&] { reducer_.finish_all(); });
}

// A new unit has the default settings, and so leaves it as it is.
const UnitRegistry::Mode& UnitRegistry::mode() {
  if (mode_.settings_version == Unit::settings_version()) {
    return mode_;
  }
  mode_ = {.settings_version = Unit::settings_version()};
  std::vector<std::int64_t> exceptions;
  for (const auto& [id, unit] : units_) {
    if (const auto need = unit->reduction(); need != Need::Reduce) {
      exceptions.push_back(Event{.need = need.value_or(Need::Reshard), .unit = id}.encode());
    }
    if (unit->settings().early) {
      exceptions.push_back(-1 - id);
      mode_.steps_in_backward = true;
    }
  }
  mode_.digest = stable_hash(exceptions);
  return mode_;
}

void UnitRegistry::drop(Unit& unit) noexcept {
  const ThreadRule::Guest guest;
  const std::scoped_lock lock(context_->mutex());
  for (Unit* const each : {&unit, &unit.exact()}) {
    if (!std::exchange(each->is_dropped, true)) {
      dropped_.push_back(each->id());
    }
  }
  // Waiting for the unit's collectives must not delay an error on its way out. A later vote frees
  // what is left.
  if (!interpreter().is_failing()) {
    context_->communicate_quietly([&] {
      context_->progress().note("freeing", unit.label());
      gatherer_.drop(unit);
      reducer_.drop(unit);
    });
  }
  if (context_->has_failed()) {
    // No vote will come, and the gradients of the last pass own the engine.
    reducer_.abandon_pass();
    unit.flat_shard = unit.exact().flat_shard = nullptr;
  } else {  // A failed collective may still write to its buffer.
    context_->memory().trim();
  }
}

bool UnitRegistry::count_drop(UnitId id) {
  return ++units_.at(id)->drops == context_->size();
}

void UnitRegistry::remove(UnitId id) {
  Unit& unit = *units_.at(id);
  unit.flat_shard.reset();  // A copy of a gradient may keep the rest.
  gatherer_.forget(unit);
  context_->communicate_with_hooks([&] { reducer_.forget(unit); });
  units_.erase(id);
  mode_ = {};
  context_->memory().trim();
}

}  // namespace fsdp::detail

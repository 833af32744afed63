#include <fsdp/optimizer_state.h>

#include <unordered_set>

#include "state/dict_argument.h"
#include "state/gather.h"
#include "state/model_load.h"
#include "state/optim/optimizer_items.h"
#include "state/optim/optimizer_load.h"

namespace fsdp {

OptimizerStateDict full_optimizer_state_dict(ModuleRef module, torch::optim::Optimizer& optimizer,
                                             const StateDictOptions& options) {
  const detail::ModelState model =
      detail::sharded_model_state(*module, "full_optimizer_state_dict");
  detail::Session session(model.engine,
                          fmt::format("calling full_optimizer_state_dict\nrank0_only = {}{}",
                                      options.rank0_only, model.description));
  const auto items = detail::collect_optimizer(session, optimizer, {{"", &model}});
  const detail::Tensors wholes = detail::gather_whole(session, items.tensors, options);
  if (options.rank0_only && session.rank() != 0) {
    return {};
  }
  OptimizerStateDict result{items.outline, {}};
  for (std::size_t i = 0; i < wholes.size(); ++i) {
    result.state.insert(items.tensors[i].name, wholes[i]);
  }
  for (const detail::Item& scalar : items.scalars) {
    result.state.insert(scalar.name, scalar.local);
  }
  return result;
}

OptimizerStateDict sharded_optimizer_state_dict(ModuleRef module,
                                                torch::optim::Optimizer& optimizer,
                                                const StateDictOptions& options) {
  if (options.rank0_only) {
    detail::fail("sharded_optimizer_state_dict has no rank0_only: each rank gets its own rows");
  }
  const detail::ModelState model =
      detail::sharded_model_state(*module, "sharded_optimizer_state_dict");
  detail::Session session(model.engine, "calling sharded_optimizer_state_dict" + model.description);
  const auto items = detail::collect_optimizer(session, optimizer, {{"", &model}});
  OptimizerStateDict result{items.outline, {}};
  for (const auto* const list : {&items.tensors, &items.scalars}) {
    for (const detail::Item& item : *list) {
      detail::insert_local_copy(result.state, item, options.cpu_offload);
    }
  }
  return result;
}

LoadReport load_optimizer_state_dict(ModuleRef module, torch::optim::Optimizer& optimizer,
                                     const OptimizerStateDict& state, const LoadOptions& options) {
  constexpr const char* kCaller = "load_optimizer_state_dict";
  const detail::ModelState model = options.rank0_only
                                       ? detail::sharded_model_state(*module, kCaller)
                                       : detail::any_model_state(*module, kCaller);
  return detail::load_optimizer_dict(model, optimizer, state, options, {.caller = kCaller});
}

LoadReport detail::load_optimizer_dict(const ModelState& model, torch::optim::Optimizer& optimizer,
                                       const OptimizerStateDict& state, const LoadOptions& options,
                                       const DictOrigin& origin) {
  std::unordered_set<std::string> managed;
  for (const Item& item : model.items) {
    if (find_parameter(item.tensor) != nullptr) {
      managed.insert(item.name);
    }
  }
  const DictArgument argument(state.state, options, model.engine ? model.engine->rank() : 0);
  const std::string keys = argument.describe(
      [&](const std::string& key) { return managed.contains(split_key(key).first); });
  Session session(model.engine,
                  fmt::format("calling {}{}{}", origin.caller, model.description, keys));

  std::string own;
  session.peers().together(
      [&] { own = options.rank0_only && session.rank() != 0 ? "" : json_of(state).dump(); });
  const auto outlines = session.peers().distinct(own);
  if (!options.rank0_only && outlines.size() > 1) {
    fail("{}: rank {} passed other groups or options than rank 0", origin.caller,
         outlines[1].first);
  }
  const auto source = argument.source(session, origin);
  const OptimizerLoad load(session, optimizer, {{"", &model}},
                           outline_in(Json::parse(outlines[0].second)), *source);
  if (options.strict) {
    require_complete(load.report(), origin.caller);
  }
  session.peers().together([&] { explain_partial_load([&] { load.apply(); }); });
  return load.report();
}

}  // namespace fsdp

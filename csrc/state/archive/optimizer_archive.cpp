#include <c10/util/ScopeExit.h>
#include <fsdp/archive.h>

#include <unordered_set>

#include "state/archive/archive_file.h"
#include "state/gather.h"
#include "state/optim/optimizer_items.h"
#include "state/optim/optimizer_load.h"

namespace fsdp {
namespace {

// An archive knows parameters by their place, and an optimizer may span models. So the optimizer's
// own list stands in for the model.
detail::ModelState parameters_as_model(torch::optim::Optimizer& optimizer, const char* caller) {
  detail::ModelState model;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const auto& group : optimizer.param_groups()) {
    model.description += "\na group";
    for (const at::Tensor& parameter : group.params()) {
      const detail::Managed* const managed = detail::find_parameter(parameter);
      if (managed != nullptr && managed->role == detail::Role::Handle) {
        detail::fail("{}: the optimizer is from before fully_shard. Call fsdp::rebind_optimizer.",
                     caller);
      }
      if (managed != nullptr && model.engine && model.engine != managed->engine) {
        detail::fail("{}: the optimizer's parameters are sharded in several worlds", caller);
      }
      model.engine = managed != nullptr ? managed->engine : model.engine;
      const std::string name = fmt::format(
          "{} (number {})", managed != nullptr ? managed->name() : "a parameter", seen.size());
      if (seen.insert(parameter.unsafeGetTensorImpl()).second) {
        const detail::Item& item = model.items.emplace_back(detail::Item::of(name, parameter));
        model.description += fmt::format("\n'{}' of {}", name, item.type.text());
      }
    }
  }
  if (!model.engine) {
    detail::fail("{}: the optimizer has no sharded parameter. Use torch::save and torch::load.",
                 caller);
  }
  return model;
}

// Only the optimizer's own `load` knows the archive's form. It is left as it was.
OptimizerStateDict state_in(torch::serialize::InputArchive& archive,
                            const detail::OptimizerView& view) {
  torch::optim::Optimizer& optimizer = view.optimizer();
  detail::Swaps<std::remove_reference_t<decltype(optimizer.state())>> states;
  states.put(optimizer.state(), {});
  std::vector<std::unique_ptr<torch::optim::OptimizerOptions>> options;
  for (const auto& group : optimizer.param_groups()) {
    options.push_back(group.options().clone());
  }
  const auto restore_options = c10::make_scope_exit([&] {
    for (std::size_t group = 0; group < options.size(); ++group) {
      optimizer.param_groups()[group].set_options(std::move(options[group]));
    }
  });
  optimizer.load(archive);

  OptimizerStateDict result{view.outline(), {}};
  for (const auto& [name, group] : view.held()) {
    for (const auto& [field, slot] : view.state(name)) {
      const at::Tensor tensor = detail::tensor_of_field(slot);
      if (!tensor.defined()) {
        continue;
      }
      detail::require_within_storage(name, tensor);
      result.state.insert(fmt::format("{}.{}", name, field), tensor);
      if (!std::holds_alternative<at::Tensor*>(slot) ||
          (tensor.dim() == 0 && (field == "step" || !view.parameter(name)->type.sizes.empty()))) {
        result.scalar_fields.insert(field);
      }
    }
  }
  return result;
}

}  // namespace

void export_archive(torch::optim::Optimizer& optimizer, const std::filesystem::path& file) {
  const detail::ModelState model = parameters_as_model(optimizer, "export_archive");
  detail::Session session(model.engine,
                          "calling export_archive for an optimizer" + model.description);
  const auto items = detail::collect_optimizer(session, optimizer, {{"", &model}});
  const detail::Tensors wholes =
      detail::gather_whole(session, items.tensors, {.rank0_only = true, .cpu_offload = true});
  session.peers().together([&] {
    if (session.rank() != 0) {
      return;
    }
    const detail::OptimizerView view(optimizer, {{"", &model}});
    detail::Swaps<at::Tensor> swaps;
    for (std::size_t i = 0; i < wholes.size(); ++i) {
      const auto [name, field] = detail::split_key(items.tensors[i].name);
      const Fields fields = view.state(name);
      if (!fields.contains(field)) {
        detail::fail(
            "export_archive: rank 0 has not stepped '{}', and another rank has. Use "
            "fsdp::save_checkpoint.",
            name);
      }
      swaps.put(*std::get<at::Tensor*>(fields.at(field)), wholes[i]);
    }
    detail::write_archive(file, [&](auto& archive) { optimizer.save(archive); });
  });
}

void import_archive(torch::optim::Optimizer& optimizer, const std::filesystem::path& file) {
  const detail::ModelState model = parameters_as_model(optimizer, "import_archive");
  OptimizerStateDict state;
  {
    detail::Session session(model.engine,
                            "calling import_archive for an optimizer" + model.description);
    session.peers().together([&] {
      if (session.rank() == 0) {
        const detail::OptimizerView view(optimizer, {{"", &model}});
        detail::read_archive(file, fmt::format("a {} with these groups", view.adapter().type),
                             [&](auto& archive) { state = state_in(archive, view); });
      }
    });
  }
  detail::load_optimizer_dict(
      model, optimizer, state, {.rank0_only = true},
      {.caller = "import_archive", .place = fmt::format("'{}'", file.string())});
}

}  // namespace fsdp

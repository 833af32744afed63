// State dicts and checkpoints. They cross as lists and tuples, which the package gives their form.

#include <fsdp/checkpoint.h>
#include <fsdp/ema.h>
#include <fsdp/plain_copy.h>

#include <fsdp/stream_weights.h>
#include "python/optimizer.h"
#include "python/values.h"
#include "state/checkpoint/load.h"

namespace fsdp::python {
namespace {

using Path = std::filesystem::path;
using Names = std::vector<std::string>;
using Sizes = std::vector<std::int64_t>;
using Place = std::tuple<Sizes, std::int64_t, Sizes>;
using Entries = std::vector<std::tuple<std::string, at::Tensor, std::optional<Place>>>;
using Groups = std::vector<std::pair<Names, py::dict>>;
using Report = std::pair<Names, Names>;

Entries entries_of(const StateDict& state) {
  Entries entries;
  for (const auto& item : state) {
    const auto placed = state.placements.find(item.key());
    const auto within = state.within_rows.find(item.key());
    entries.emplace_back(
        item.key(), item.value(),
        placed == state.placements.end()
            ? std::nullopt
            : std::optional(Place(placed->second.whole_sizes, placed->second.first_row,
                                  within == state.within_rows.end() ? Sizes() : within->second)));
  }
  return entries;
}

StateDict state_dict_of(const Entries& entries) {
  StateDict state;
  for (const auto& [name, tensor, place] : entries) {
    state.insert(name, tensor);
    if (place) {
      const auto& [whole_sizes, first_row, within_rows] = *place;
      state.placements[name] = {whole_sizes, first_row};
      if (!within_rows.empty()) {
        state.within_rows[name] = within_rows;
      }
    }
  }
  return state;
}

Report report_of(const LoadReport& report) {
  return {report.missing, report.unexpected};
}

template <typename Function>
auto without_interpreter(const Function& function) {
  const py::gil_scoped_release unlocked;
  return function();
}

void bind_state_dicts(py::module_& module) {
  py::class_<WeightStream>(module, "WeightStream")
      .def(py::init([](const Node& node, std::optional<at::ScalarType> dtype) {
        return without_interpreter([&] { return stream_weights(node.module, {dtype}); });
      }))
      .def("next", &WeightStream::next, Unlocked());
  module.def(
      "state_dict",
      [](const Node& node, bool full, bool rank0_only, bool cpu_offload) {
        const auto get = full ? full_state_dict : sharded_state_dict;
        return entries_of(get(node.module, {rank0_only, cpu_offload}));
      },
      Unlocked());
  module.def(
      "load_state_dict",
      [](const Node& node, const Entries& entries, bool strict, bool rank0_only) {
        return report_of(
            load_state_dict(node.module, state_dict_of(entries), {strict, rank0_only}));
      },
      Unlocked());
  module.def("optimizer_state_dict", [](const Node& node, OptimizerMirror& optimizer, bool full,
                                        bool rank0_only, bool cpu_offload) {
    const auto get = full ? full_optimizer_state_dict : sharded_optimizer_state_dict;
    const OptimizerStateDict state =
        without_interpreter([&] { return get(node.module, optimizer, {rank0_only, cpu_offload}); });
    Groups groups;
    for (const auto& [parameters, options] : state.param_groups) {
      groups.emplace_back(parameters, table_of(options));
    }
    return py::make_tuple(state.type, groups, state.scalar_fields, entries_of(state.state));
  });
  module.def("load_optimizer_state_dict", [](const Node& node, OptimizerMirror& optimizer,
                                             const std::string& type, const Groups& groups,
                                             const std::set<std::string>& scalar_fields,
                                             const Entries& entries, bool strict, bool rank0_only) {
    OptimizerStateDict state{{type, {}, scalar_fields}, state_dict_of(entries)};
    for (const auto& [parameters, options] : groups) {
      state.param_groups.push_back({parameters, values_of(options)});
    }
    return report_of(without_interpreter([&] {
      return load_optimizer_state_dict(node.module, optimizer, state, {strict, rank0_only});
    }));
  });
  module.def(
      "full_tensor",
      [](const at::Tensor& rows, const std::optional<at::Tensor>& parameter) {
        return parameter ? full_tensor(rows, *parameter) : full_tensor(rows);
      },
      Unlocked());
  module.def("shard_tensor", shard_tensor, Unlocked());
  module.def(
      "update_ema",
      [](const Node& average, const Node& model, double decay) {
        update_ema(average.module, model.module, decay);
      },
      Unlocked());
  module.def(
      "refresh_copy",
      [](const Node* copy, const Node& model, std::optional<int> rank) {
        refresh_copy(copy ? std::optional<ModuleRef>(copy->module) : std::nullopt, model.module,
                     {rank});
      },
      Unlocked());
}

// It keeps the mirrors alive, since `TrainingState` owns nothing.
struct Subjects {
  Subjects(std::map<std::string, Node> models, py::dict optimizers,
           std::map<std::string, at::Generator> generators)
      : nodes(std::move(models)),
        mirrors(std::move(optimizers)),
        state{.generators = std::move(generators)} {
    for (const auto& [name, node] : nodes) {
      state.models.emplace(name, node.module);
    }
    for (const auto& [name, optimizer] : mirrors) {
      state.optimizers.emplace(name.cast<std::string>(), optimizer.cast<OptimizerMirror&>());
    }
  }

  std::map<std::string, Node> nodes;
  py::dict mirrors;
  TrainingState state;
};

// Python drops objects at any time, and can't throw then. So a save that nobody has waited for is
// left to the next save or load, or to the end of the program, which report its failure.
struct BackgroundSave {
  PendingSave* save;
  explicit BackgroundSave(PendingSave pending) : save(new PendingSave(std::move(pending))) {}
};

void bind_checkpoints(py::module_& module) {
  py::class_<Subjects>(module, "Subjects")
      .def(py::init<std::map<std::string, Node>, py::dict, std::map<std::string, at::Generator>>());
  py::class_<BackgroundSave>(module, "PendingSave", "A save that runs in the background.")
      .def("is_done", [](const BackgroundSave& self) { return self.save->is_done(); })
      .def("wait", [](const BackgroundSave& self) { self.save->wait(); }, Unlocked());
  module.def("save_checkpoint",
             [](const Path& folder, const Subjects& subjects, std::optional<std::int64_t> step,
                const py::dict& values, const py::dict& rank_values, std::optional<int> keep_last,
                const std::string& manner) -> std::optional<BackgroundSave> {
               const SaveOptions options{step, values_of(values), values_of(rank_values),
                                         keep_last};
               const py::gil_scoped_release unlocked;
               if (manner == "in memory") {
                 return BackgroundSave(save_checkpoint_in_memory(folder, subjects.state, options));
               }
               if (manner == "in background") {
                 return BackgroundSave(save_checkpoint_async(folder, subjects.state, options));
               }
               save_checkpoint(folder, subjects.state, options);
               return std::nullopt;
             });
  module.def(
      "load_checkpoint",
      [](const Path& folder, const Subjects& subjects, bool strict, const py::function& review,
         bool latest) -> py::object {
        std::int64_t format = 0;
        const auto add_to_report = [&](LoadedCheckpoint& found, std::int64_t version) {
          format = version;
          const py::gil_scoped_acquire locked;
          const auto [missing, unexpected] = review(table_of(found.values), version).cast<Report>();
          found.missing.insert(found.missing.end(), missing.begin(), missing.end());
          found.unexpected.insert(found.unexpected.end(), unexpected.begin(), unexpected.end());
        };
        const std::optional<LoadedCheckpoint> loaded = without_interpreter([&] {
          const LoadOptions options{.strict = strict};
          return latest
                     ? detail::load_latest_reviewed(folder, subjects.state, options, add_to_report)
                     : detail::load_reviewed(folder, subjects.state, options, add_to_report);
        });
        if (!loaded) {
          return py::none();
        }
        return py::make_tuple(py::make_tuple(loaded->missing, loaded->unexpected, loaded->step,
                                             loaded->saved_ranks, table_of(loaded->values),
                                             table_of(loaded->rank_values), loaded->from_memory),
                              format);
      });
  module.def("latest_checkpoint", latest_checkpoint, Unlocked());
  module.def("keep_last_checkpoints", keep_last_checkpoints, Unlocked());
}

}  // namespace

void bind_state(py::module_& module) {
  bind_state_dicts(module);
  bind_checkpoints(module);
  bind_pretrained(module);
}

}  // namespace fsdp::python

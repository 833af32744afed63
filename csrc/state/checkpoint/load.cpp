#include "state/checkpoint/load.h"

#include "compat/generator.h"
#include "state/checkpoint/background.h"
#include "state/checkpoint/saved_folder.h"
#include "state/checkpoint/subjects.h"
#include "state/files/checksum.h"
#include "state/model_load.h"
#include "state/optim/optimizer_load.h"
#include "state/values.h"

namespace fsdp {
namespace detail {
namespace {

using NameOfKey = std::function<std::string(const std::string&)>;

// It doesn't if it is of another kind of device, or LibTorch has changed the form.
bool takes_state(at::Generator& generator, const at::Tensor& state) {
  try {
    generator.set_state(state);
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

// All that one call will change, checked by its constructor.
class CheckpointLoad {
 public:
  CheckpointLoad(Session& session, const fs::path& path, const Subjects& subjects,
                 const TrainingState& state)
      : session_(&session), folder_(session, path) {
    Peers& peers = session.peers();
    peers.together([&] {
      for (const auto& [name, model] : subjects.models) {
        sources_.push_back(folder_.model(name));
        with_details([&](const Json& details) { require_same_codecs(details, name, model); });
        add_report(models_.emplace_back(model, *sources_.back()).report(), name);
      }
    });
    for (const auto& [name, optimizer] : state.optimizers) {
      plan_optimizer(name, optimizer, subjects);
    }
    if (folder_.is_foreign()) {
      for (const auto& [name, generator] : state.generators) {
        result_.missing.push_back(std::string(kUserGenerator) + name);
      }
      plan_samplers(state, Json::object());
      return;
    }
    peers.together([&] {
      folder_.store().check_files(peers.rank(), peers.size());
      with_details([&](const Json& details) {
        read_values(details);
        plan_samplers(state, details);
      });
    });
    for (const auto& [name, generator] : generators_of(state, session.device())) {
      if (name.starts_with(kUserGenerator) || !state.optimizers.empty()) {
        plan_generator(name, generator);
      }
    }
  }

  [[nodiscard]] LoadedCheckpoint& result() { return result_; }
  [[nodiscard]] std::int64_t version() const { return folder_.manifest().version; }

  void apply() {
    for (const ModelLoad& load : models_) {
      load.apply();
    }
    for (const auto& load : optimizers_) {
      load->apply();
    }
    for (const auto& [generator, state] : generators_) {
      compat::set_generator_state(generator, state);
    }
    for (const auto& [sampler, position] : samplers_) {
      sampler->restore(position);
    }
  }

 private:
  void with_details(const std::function<void(const Json&)>& read) const {
    interpreting(folder_.manifest().path(), [&] { read(folder_.manifest().details); });
  }

  // The bytes of two codecs may well have the same shape.
  void require_same_codecs(const Json& details, const std::string& name,
                           const ModelState& model) const {
    const Json codecs = details.value("codecs", Json::object());
    for (const auto& [key, number] : model.keys) {
      const Item& item = model.items[number];
      const std::string own =
          item.is_encoded() ? item.unit->precision().frozen_codec->name() : "none";
      if (const std::string saved = codecs.value(model_tensor_name(name, key), own); saved != own) {
        fail("'{}' was saved with the frozen_codec {:.100} in '{}', and this model has {}", key,
             saved, folder_.manifest().path().string(), own);
      }
    }
  }

  void add_report(const LoadReport& report, const std::string& object) {
    for (const auto list : {&LoadReport::missing, &LoadReport::unexpected}) {
      for (const std::string& key : report.*list) {
        (result_.*list).push_back(model_tensor_name(object, key));
      }
    }
  }

  at::Tensor fetch(const std::string& name) {
    if (!folder_.manifest().catalog.tensors.contains(name)) {
      throw Malformed("tensor '{}' is not among its tensors", name);
    }
    return folder_.store().fetch(name);
  }

  void plan_optimizer(const std::string& name, torch::optim::Optimizer& optimizer,
                      const Subjects& subjects) {
    std::optional<OptimizerOutline> outline;
    session_->peers().together([&] {
      sources_.push_back(folder_.optimizer(name));
      if (!folder_.is_foreign()) {
        with_details([&](const Json& all) { outline = outline_in(all.at("optimizers").at(name)); });
      }
    });
    optimizers_.push_back(std::make_unique<OptimizerLoad>(
        *session_, optimizer, subjects.for_optimizers(), std::move(outline), *sources_.back()));
    add_report(optimizers_.back()->report(), model_tensor_name(name, "state"));
  }

  Values values_in(const Json& json, const NameOfKey& tensor_name) {
    Values values = decode_values(json.at("plain"));
    for (const std::string& key : json.at("tensors").get<std::vector<std::string>>()) {
      values[key] = fetch(tensor_name(key));
    }
    return values;
  }

  void read_values(const Json& details) {
    const int rank = session_->rank();
    result_.step = folder_.manifest().step;
    result_.saved_ranks = static_cast<int>(folder_.manifest().catalog.files.size());
    result_.values = values_in(details.at("values"), value_tensor_name);
    if (result_.saved_ranks == session_->peers().size()) {
      result_.rank_values = values_in(
          details_of_rank(folder_.manifest(), rank).at("values"),
          [&](const std::string& key) { return own_tensor_name(rank, rank_value_key(key)); });
    }
  }

  void plan_samplers(const TrainingState& state, const Json& details) {
    const Json saved = details.value("samplers", Json::object());
    for (const auto& [name, sampler] : state.samplers) {
      if (!object_in(saved).contains(name)) {
        result_.missing.push_back("sampler." + name);
        continue;
      }
      const Json& at = saved.at(name);
      const auto count = [&](const char* key) {
        return static_cast<std::uint64_t>(count_in(at.at(key)));
      };
      const SamplerPosition position{.size = count("size"),
                                     .seed = at.at("seed").get<std::uint64_t>(),
                                     .epoch = count("epoch"),
                                     .samples = count("samples")};
      if (position.size != sampler.get().size() || position.samples > position.size) {
        fail(
            "sampler '{}' has {} samples, but the checkpoint's is at sample {} of {}. To begin "
            "another dataset, leave the sampler out.",
            name, sampler.get().size(), position.samples, position.size);
      }
      samplers_.emplace_back(&sampler.get(), position);
    }
  }

  // On another number of ranks, a generator goes on exactly if all ranks had it alike and have it
  // alike now. Any other gets a seed from its present and its saved state. So ranks that drew alike
  // still do, those that differed still differ, and none repeats its draws.
  void plan_generator(const std::string& name, const at::Generator& generator) {
    Peers& peers = session_->peers();
    const std::string present(bytes_in(compat::generator_state(generator)));
    const bool alike_now = peers.agree_on(present);
    const auto plan = [&](const Json& details) {
      const Json& saved = details.at("generators");
      if (!saved.contains(name)) {
        if (name.starts_with(kUserGenerator)) {
          result_.missing.push_back(name);
        }
        return;
      }
      const bool same_ranks = result_.saved_ranks == peers.size();
      const at::Tensor state =
          fetch(own_tensor_name(same_ranks ? peers.rank() : 0, generator_key(name)));
      at::Generator trial = generator.clone();
      const bool was_alike = saved.at(name).at("same_on_all_ranks").get<bool>();
      if (!(same_ranks || (alike_now && was_alike)) || !takes_state(trial, state)) {
        const std::string own = was_alike ? "" : std::to_string(peers.rank());
        trial.set_current_seed(digest_of(own + present + std::string(bytes_in(state))));
      }
      generators_.emplace_back(generator, trial.get_state());
    };
    peers.together([&] { with_details(plan); });
  }

  Session* session_;
  SavedFolder folder_;
  std::vector<std::unique_ptr<Source>> sources_;
  std::vector<ModelLoad> models_;
  std::vector<std::unique_ptr<OptimizerLoad>> optimizers_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
  std::vector<std::pair<Sampler*, SamplerPosition>> samplers_;
  LoadedCheckpoint result_;
};

}  // namespace

LoadedCheckpoint load_reviewed(const fs::path& folder, const TrainingState& state,
                               const LoadOptions& options, const LoadReview& review) {
  if (options.rank0_only) {
    fail("load_checkpoint has no rank0_only: each rank reads its own rows");
  }
  const Subjects subjects(state, "load_checkpoint", Intent::Load);
  wait_for_background();
  Session session(subjects.engine, fmt::format("calling load_checkpoint\nstrict = {}{}",
                                               options.strict, subjects.description));
  report_failed_saves(session.peers());
  CheckpointLoad load(session, folder, subjects, state);
  session.peers().together([&] {
    review(load.result(), load.version());
    if (options.strict) {
      require_complete(load.result(), fmt::format("can't load '{}'", folder.string()));
    }
  });
  session.finish_by_writing([&] { explain_partial_load([&] { load.apply(); }); });
  return load.result();
}

}  // namespace detail

LoadedCheckpoint load_checkpoint(const std::filesystem::path& folder, const TrainingState& state,
                                 const LoadOptions& options) {
  return detail::load_reviewed(folder, state, options, [](LoadedCheckpoint&, std::int64_t) {});
}

LoadedCheckpoint load_checkpoint(const std::filesystem::path& folder, ModuleRef module,
                                 const LoadOptions& options) {
  return load_checkpoint(folder, detail::state_of(module), options);
}

LoadedCheckpoint load_checkpoint(const std::filesystem::path& folder, ModuleRef module,
                                 torch::optim::Optimizer& optimizer, const LoadOptions& options) {
  return load_checkpoint(folder, detail::state_of(module, optimizer), options);
}

}  // namespace fsdp

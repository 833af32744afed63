#include "import/exported_model.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <fsdp/options.h>

#include <limits>
#include <mutex>

#include "compat/dispatch.h"
#include "import/module_tree.h"
#include "import/passes.h"
#include "import/run_graph.h"
#include "import/ties.h"
#include "tape/tape.h"

namespace fsdp::detail::importing {
namespace {

at::Tensor make_tensor(ModelFile& file, const Lifted& lifted) {
  const auto& [dtype, sizes] = lifted.stored.type;
  const compat::PlainScope plain;
  // These are made at once, and if one is expanded or has no values, the file doesn't bound it.
  constexpr std::int64_t kMaxUnstoredBytes = 1'000'000'000;
  if (lifted.kind != Lifted::Kind::Parameter &&
      lifted.stored.type.bytes() > std::max(kMaxUnstoredBytes, file.file().size())) {
    throw Malformed("'{}' has more bytes than the file, and more than {}", lifted.name,
                    kMaxUnstoredBytes);
  }
  if (lifted.kind != Lifted::Kind::Parameter && lifted.has_values) {
    at::Tensor tensor = at::empty(sizes, dtype);
    file.read(lifted.stored, 0, tensor);
    return tensor;
  }
  if (lifted.kind == Lifted::Kind::Buffer) {  // The load that the parameters need will fill it.
    return at::full(
        sizes, c10::isFloatingType(dtype) ? std::numeric_limits<double>::quiet_NaN() : 0, dtype);
  }
  const at::Tensor tensor = lifted.has_values
                                ? at::empty({0}, dtype)
                                : at::empty(sizes, at::dtype(dtype).device(at::kMeta));
  if (lifted.has_values) {
    file.read_later(lifted.stored, tensor);
  }
  return tensor.requires_grad_(lifted.requires_grad && lifted.kind == Lifted::Kind::Parameter);
}

// A program, with the tensors that it takes from the model.
struct Bound {
  Program program;
  std::vector<std::shared_ptr<at::Tensor>> tensors{};
};

class ExportedModel final : public ImportedModel {
 public:
  ExportedModel(ModelFile& file, Program program, const LoadModelOptions& options)
      : ImportedModel(program.classes.contains("") ? program.classes.at("") : "Module"),
        tree_(*this, program.classes),
        first_{std::move(program)} {
    const std::vector<std::size_t> ties = find_ties(first_.program, options.ties);
    const std::vector<Lifted>& lifted = first_.program.lifted;
    first_.tensors.resize(lifted.size());
    for (std::size_t i = 0; i < lifted.size(); ++i) {
      auto& tensor = first_.tensors[ties[i]];
      tensor = tensor ? tensor : std::make_shared<at::Tensor>(make_tensor(file, lifted[ties[i]]));
      first_.tensors[i] = tensor;
      add_to_tree(lifted[i], *tensor);
    }
    prepare(first_, options);
    if (!options.eval_file.empty()) {
      reading(options.eval_file, [&](ModelFile& second) { bind_evaluation(second, options); });
    }
    train(evaluation_ || first_.program.modes.is_training());
  }

  Values forward(Values inputs, const Keywords& keywords) override {
    const Bound& bound = evaluation_ && !is_training() ? *evaluation_ : first_;
    const Program& program = bound.program;
    tree_.require_unchanged();
    require_modes(program);
    const Values given = program.signature->flatten(inputs, keywords);  // NOLINT(*-optional-access)
    inputs.clear();
    const Surroundings surroundings{.device = device_for(given), .state = state_};
    Values all = take_tensors(bound, surroundings.device);
    all.insert(all.end(), given.begin(), given.end());
    Values operands = all;
    for (const Mutation& mutation : program.mutations) {  // Backward may need the old value.
      operands[mutation.input] = all[mutation.input].toTensor().clone();
    }
    Values outputs = run_graph(*program.graph, std::move(operands), surroundings);
    for (const Mutation& mutation : program.mutations) {
      const c10::AutoGradMode mode(c10::GradMode::is_enabled() &&
                                   mutation.input >= program.lifted.size());
      all[mutation.input].toTensor().copy_(outputs[mutation.output].toTensor());
    }
    outputs.erase(outputs.begin(), outputs.begin() + std::ssize(program.mutations));
    return program.signature->nest(std::move(outputs));  // NOLINT(*-optional-access)
  }

  using Module::to;

  void to(torch::Dtype /*dtype*/, bool /*non_blocking*/) override { refuse_cast(); }
  void to(torch::Device /*device*/, torch::Dtype /*dtype*/, bool /*non_blocking*/) override {
    refuse_cast();
  }

 private:
  [[noreturn]] static void refuse_cast() {
    fail(
        "an exported model can't be cast, since its graph names the dtypes that it had. Export it "
        "in the dtype that you want, or give fully_shard an mp_policy.");
  }

  void add_to_tree(const Lifted& lifted, const at::Tensor& tensor) {
    if (lifted.kind == Lifted::Kind::Parameter) {
      tree_.add_parameter(lifted.name, tensor);
    } else if (lifted.kind == Lifted::Kind::Buffer) {
      tree_.add_buffer(lifted.name, tensor);
    } else {
      return;
    }
    state_->insert(tensor.unsafeGetTensorImpl());
  }

  void bind_evaluation(ModelFile& file, const LoadModelOptions& options) {
    Bound bound{Program(file)};
    const std::vector<Lifted>& known = first_.program.lifted;
    for (const Lifted& lifted : bound.program.lifted) {
      const auto same = std::ranges::find(known, lifted.name, &Lifted::name);
      if (lifted.kind == Lifted::Kind::Constant) {
        bound.tensors.push_back(std::make_shared<at::Tensor>(make_tensor(file, lifted)));
      } else if (same != known.end() && same->stored.type == lifted.stored.type) {
        bound.tensors.push_back(first_.tensors[same - known.begin()]);
      } else {
        throw Malformed("its '{}' of {} is not in the first file, so it is another model",
                        lifted.name, lifted.stored.type.text());
      }
    }
    if (!first_.program.modes.is_training() || bound.program.modes.only_trains()) {
      throw Malformed("the first file must be exported after train(), and eval_file after eval()");
    }
    prepare(evaluation_.emplace(std::move(bound)), options);
  }

  void prepare(Bound& bound, const LoadModelOptions& options) {
    Program& program = bound.program;
    if (!program.custom_function.empty() && !options.differentiate_custom_functions) {
      throw Malformed(
          "the model runs a forward that belongs to none of its modules ({:.300}). If that is a "
          "torch.autograd.Function, export has lost its backward, so write it with ordinary "
          "operators, such as `x + (x.round() - x).detach()`. If the derivative of that forward is "
          "what you want, set "
          "LoadModelOptions::differentiate_custom_functions",
          program.custom_function);
    }
    const std::set<Slot> read = slots_read_by(*program.graph);
    for (std::size_t i = 0; i < program.lifted.size(); ++i) {
      const Lifted& lifted = program.lifted[i];
      if (lifted.kind != Lifted::Kind::Parameter && bound.tensors[i]->is_meta() &&
          read.contains(lifted.slot)) {
        throw Malformed(
            "'{}' was on the meta device, and no state dict holds it, so nothing could give it "
            "values. Build it on the CPU before you export",
            lifted.name);
      }
    }
    for (const auto& [path, name] : program.classes) {
      tree_.module_at(path);
    }
    if (options.activation_checkpoint.selects) {
      add_checkpoints(*program.graph, picked_by(options.activation_checkpoint, program));
    }
    find_last_uses(*program.graph);
  }

  [[nodiscard]] ModulesByPath picked_by(const wrap::Policy& policy, const Program& program) const {
    ModulesByPath picked;
    for (const auto& [path, module] : tree_.modules()) {
      wrap::Candidate candidate{.module = module.get(), .path = path};
      for (const at::Tensor& parameter : module->parameters()) {
        candidate.numel += parameter.numel();
      }
      if (ShardOptions unused;
          program.classes.contains(path) && policy.selects(candidate, unused)) {
        picked[path] = module;
      }
    }
    if (picked.empty()) {
      fail(
          "LoadModelOptions::activation_checkpoint is {}, which picks no module that the graph "
          "calls",
          policy.description);
    }
    return picked;
  }

  void require_modes(const Program& program) const {
    const auto require = [&](const std::string& path, bool training) {
      const bool is_covered = evaluation_ && training == is_training();
      if (const auto name = is_covered ? std::nullopt : program.modes.obstacle(path, training)) {
        fail(
            "{} is in {} mode, but its {} was exported in the other, and a graph can't switch. "
            "Export the model once after train() and once after eval(), give the second file as "
            "LoadModelOptions::eval_file, and switch only the whole model.",
            path.empty() ? "the model" : "'" + path + "'", training ? "training" : "evaluation",
            *name);
      }
    };
    require("", is_training());
    for (const auto& [path, module] : tree_.modules()) {
      require(path, module->is_training());
    }
  }

  [[nodiscard]] c10::Device device_for(const Values& inputs) const {
    for (const auto& own : first_.tensors) {
      if (state_->contains(own->unsafeGetTensorImpl())) {
        return own->device();
      }
    }
    const auto tensor = std::ranges::find_if(inputs, &c10::IValue::isTensor);
    return tensor == inputs.end() ? c10::kCPU : tensor->toTensor().device();
  }

  // `to` and `fully_shard` move only what is registered. The rest follows it here.
  Values take_tensors(const Bound& bound, c10::Device device) {
    const std::scoped_lock lock(mutex_);
    Values values;
    for (std::size_t i = 0; i < bound.tensors.size(); ++i) {
      const Lifted& lifted = bound.program.lifted[i];
      at::Tensor& tensor = *bound.tensors[i];
      if (lifted.kind == Lifted::Kind::Parameter && tensor.is_meta()) {
        fail(
            "'{}' has no values, since the model was exported on the meta device. Call "
            "fully_shard, "
            "which also works in one process, and then load_pretrained or load_checkpoint.",
            lifted.name);
      }
      Tape::realize(tensor);  // From here on the file may change.
      if (!state_->contains(tensor.unsafeGetTensorImpl()) && !tensor.is_meta() &&
          !lifted.stays_on_host && tensor.device() != device) {
        const compat::PlainScope plain;
        tensor = tensor.to(device);
      }
      values.emplace_back(tensor);
    }
    return values;
  }

  ModuleTree tree_;
  Bound first_;
  std::optional<Bound> evaluation_;
  std::shared_ptr<std::unordered_set<const c10::TensorImpl*>> state_ =
      std::make_shared<std::unordered_set<const c10::TensorImpl*>>();
  std::mutex mutex_;
};

}  // namespace

std::shared_ptr<ImportedModel> load_exported(ModelFile& file, const LoadModelOptions& options) {
  return std::make_shared<ExportedModel>(file, Program(file), options);
}

}  // namespace fsdp::detail::importing

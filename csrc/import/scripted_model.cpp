#include "import/scripted_model.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "import/modes.h"
#include "import/module_tree.h"
#include "import/nesting.h"
#include "tape/tape.h"

namespace fsdp::detail::importing {
namespace {

namespace jit = torch::jit;

std::string class_of(const jit::Module& module) {
  const std::optional<c10::QualifiedName>& name = module.type()->name();
  return name ? name->name() : "Module";
}

std::map<std::string, std::string> classes_in(const jit::Module& module) {
  std::map<std::string, std::string> classes;
  for (const auto& [path, child] : module.named_modules()) {
    classes[path] = class_of(child);
  }
  return classes;
}

bool reads_mode(const jit::Block& block) {
  return std::any_of(block.nodes().begin(), block.nodes().end(), [](const jit::Node* node) {
    return (node->kind() == c10::prim::GetAttr && node->s(c10::attr::name) == "training") ||
           std::ranges::any_of(node->blocks(), [](const jit::Block* b) { return reads_mode(*b); });
  });
}

// Scripted code asks its module for the mode, but a trace has constants. Those are outside any
// `if`.
FixedModes modes_of_trace(const jit::Graph& graph) {
  FixedModes modes;
  const bool is_scripted = reads_mode(*graph.block());
  for (const jit::Node* const node : graph.nodes()) {
    const c10::FunctionSchema* const schema = node->maybeSchema();
    const auto op = schema != nullptr
                        ? c10::Dispatcher::singleton().findSchema(schema->operator_name())
                        : std::nullopt;
    if (op && (!is_scripted || schema->argumentIndexWithName("train") ||
               schema->argumentIndexWithName("training"))) {
      modes.note("", *op, [&](std::string_view name) {
        const std::optional<int> index = schema->argumentIndexWithName(name);
        return index ? jit::toIValue(node->input(*index)) : std::nullopt;
      });
    }
  }
  return modes;
}

class ScriptedModel final : public ImportedModel {
 public:
  explicit ScriptedModel(const jit::Module& module)
      : ImportedModel(class_of(module)), module_(module), tree_(*this, classes_in(module)) {
    const std::optional<jit::Method> method = module.find_method("forward");
    if (!method) {
      throw Malformed("it has no method named forward");
    }
    schema_ = &method->function().getSchema();
    // Our own executor has no plan from earlier calls, whose fused kernels would read raw pointers.
    const std::shared_ptr<jit::Graph> graph = method->graph()->copy();
    jit::Inline(*graph);
    modes_ = modes_of_trace(*graph);
    executor_ = jit::GraphExecutor(graph, "forward");

    for (const auto& [path, child] : module.named_modules()) {
      parts_.emplace_back(child, &tree_.module_at(path));
      add_tensors(path, child);
    }
    // `train` passes on to the children, which come later.
    for (auto& [scripted, ours] : parts_) {
      ours->train(scripted.hasattr("training") ? scripted.is_training() : true);
    }
    if (modes_.obstacle("", is_training())) {
      train(!is_training());
    }
  }

  Values forward(Values inputs, const Keywords& keywords) override {
    tree_.require_unchanged();
    pass_on_modes();
    std::ranges::for_each(parameters_, &Tape::realize);  // From here on the file may change.
    inputs.insert(inputs.begin(), module_._ivalue());
    schema_->checkAndNormalizeInputs(inputs, keywords);
    {
      const jit::GraphOptimizerEnabledGuard as_written(false);
      executor_.run(inputs);
    }
    // After `self.count = self.count + 1` the attribute is a new tensor.
    for (Buffer& buffer : buffers_) {
      const c10::IValue now = buffer.owner.attr(buffer.name);
      if (now.isTensor() && !now.toTensor().is_same(buffer.tensor)) {
        buffer.tensor.set_data(now.toTensor().detach());
        buffer.owner.setattr(buffer.name, buffer.tensor);
      }
    }
    return elements_of(inputs.front());
  }

 private:
  struct Buffer {
    jit::Module owner;
    std::string name;
    at::Tensor tensor;
  };

  void add_tensors(const std::string& path, const jit::Module& module) {
    const std::string prefix = path.empty() ? "" : path + ".";
    for (const auto& [name, tensor] : module.named_parameters(/*recurse=*/false)) {
      tree_.add_parameter(prefix + name, parameters_.emplace_back(tensor));
    }
    for (const auto& [name, tensor] : module.named_buffers(/*recurse=*/false)) {
      tree_.add_buffer(prefix + name, buffers_.emplace_back(Buffer{module, name, tensor}).tensor);
    }
  }

  void pass_on_modes() {
    for (auto& [scripted, ours] : parts_) {
      if (const auto name = modes_.obstacle("", ours->is_training())) {
        fail(
            "a {} is in {} mode, but the model's {} is fixed in the other, as in a trace. Save it "
            "with torch.jit.script, or use torch.export, for a model that can switch.",
            ours->name(), ours->is_training() ? "training" : "evaluation", *name);
      }
      if (scripted.hasattr("training")) {
        scripted.setattr("training", ours->is_training());
      }
    }
  }

  jit::Module module_;
  ModuleTree tree_;
  const c10::FunctionSchema* schema_ = nullptr;
  FixedModes modes_;
  jit::GraphExecutor executor_;
  std::vector<std::pair<jit::Module, torch::nn::Module*>> parts_;
  std::vector<at::Tensor> parameters_;
  std::vector<Buffer> buffers_;
};

}  // namespace

std::shared_ptr<ImportedModel> adapt_scripted(const torch::jit::Module& module) {
  return std::make_shared<ScriptedModel>(module);
}

}  // namespace fsdp::detail::importing

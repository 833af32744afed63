#pragma once

// What `fsdp::activation_checkpoint` is made of.

#include <fsdp/detail/call_scope.h>

#include <functional>
#include <memory>
#include <vector>

namespace fsdp::detail {

class CheckpointScope {
 public:
  /// Before the forward. The module is null for a function.
  CheckpointScope(const TensorSlots& inputs, torch::nn::Module* module);

  void finish(const TensorSlots& outputs, std::function<std::vector<at::Tensor>()> run_again);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

template <typename Function, typename... Args>
auto run_checkpointed(torch::nn::Module* module, Function function, std::tuple<Args...> arguments) {
  // Each run gets its own copies of the arguments.
  const auto run = [function = std::make_shared<Function>(std::move(function)), arguments] {
    std::tuple<Args...> copies = arguments;
    return std::apply(*function, copies);
  };
  static_assert(has_tensors<decltype(run())>(),
                "activation_checkpoint needs a result that is a tensor, or a tuple, optional or "
                "container of tensors");
  if (!c10::GradMode::is_enabled()) {
    return run();
  }
  CheckpointScope scope(tensors_in(arguments), module);
  auto result = run();
  scope.finish(tensors_in(result), [run] {
    auto again = run();
    std::vector<at::Tensor> outputs;
    for (const at::Tensor* const output : tensors_in(again)) {
      outputs.push_back(*output);
    }
    return outputs;
  });
  return result;
}

}  // namespace fsdp::detail

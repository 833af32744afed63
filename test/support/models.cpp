#include "support/models.h"

namespace fsdp::test {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Held : torch::CustomClassHolder {
  std::function<Tensor(const Tensor&)> function;
};

struct Recompute : torch::autograd::Function<Recompute> {
  static Tensor forward(AutogradContext* context, const Tensor& input,
                        const c10::intrusive_ptr<Held>& held) {
    context->save_for_backward({input});
    context->saved_data["held"] = c10::IValue::make_capsule(held);
    return held->function(input);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const torch::AutoGradMode recording(true);
    const auto held =
        c10::static_intrusive_pointer_cast<Held>(context->saved_data["held"].toCapsule());
    const Tensor input = context->get_saved_variables()[0].detach().requires_grad_();
    held->function(input).backward(gradients[0]);
    return {input.grad(), Tensor()};
  }
};

}  // namespace

Tensor checkpoint(const std::function<Tensor(const Tensor&)>& function, const Tensor& input) {
  const auto held = c10::make_intrusive<Held>();
  held->function = function;
  return Recompute::apply(input, held);
}

}  // namespace fsdp::test

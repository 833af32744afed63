// The C++ classes around the steps.

#include <torch/serialize/archive.h>

#include "optim/steps.h"
#include "support/fail.h"

namespace fsdp {
namespace detail {
namespace {

template <typename Options>
at::Tensor step_groups(torch::optim::Optimizer& optimizer,
                       const torch::optim::Optimizer::LossClosure& closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_gradients(true);
    loss = closure();
  }
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    const auto* const options = dynamic_cast<const Options*>(&group.options());
    if (options == nullptr) {
      fail("a parameter group has options of another type than {}", c10::demangle_type<Options>());
    }
    std::vector<StepEntry> entries;
    for (const at::Tensor& parameter : group.params()) {
      if (parameter.grad().defined()) {
        auto& state = optimizer.state()[parameter.unsafeGetTensorImpl()];
        state = state ? std::move(state) : std::make_unique<OwnState>();
        entries.push_back({parameter, &dynamic_cast<OwnState&>(*state)});
      }
    }
    take_step(entries, *options);
  }
  return loss;
}

Fields fields_of(OwnState& state) {
  auto& [first, second, third] = state.tensors;
  return {{"step", &state.step}, {"first", &first}, {"second", &second}, {"third", &third}};
}

}  // namespace

void write_fields(torch::serialize::OutputArchive& archive, const Fields& fields) {
  for (const auto& [name, field] : fields) {
    const c10::IValue value = std::visit([](auto* each) { return c10::IValue(*each); }, field);
    if (!value.isTensor() || value.toTensor().defined()) {
      archive.write(name, value);
    }
  }
}

void read_fields(torch::serialize::InputArchive& archive, const Fields& fields) {
  for (const auto& [name, field] : fields) {
    if (c10::IValue value; archive.try_read(name, value)) {
      std::visit([&]<typename Type>(Type* each) { *each = value.to<Type>(); }, field);
    }
  }
}

void OwnState::serialize(torch::serialize::InputArchive& archive) {
  read_fields(archive, fields_of(*this));
}

void OwnState::serialize(torch::serialize::OutputArchive& archive) const {
  OwnState copy = *this;
  write_fields(archive, fields_of(copy));
}

}  // namespace detail

namespace optim {

Fields AdamW8bitOptions::fields() {
  return {{"lr", &lr_}, {"betas", &betas_}, {"eps", &eps_}, {"weight_decay", &weight_decay_}};
}

Fields MuonOptions::fields() {
  return {{"lr", &lr_},
          {"weight_decay", &weight_decay_},
          {"momentum", &momentum_},
          {"nesterov", &nesterov_},
          {"eps", &eps_},
          {"ns_steps", &ns_steps_},
          {"match_rms_adamw", &match_rms_adamw_},
          {"bfloat16", &bfloat16_}};
}

Fields AdafactorOptions::fields() {
  return {{"lr", &lr_},
          {"beta2_decay", &beta2_decay_},
          {"eps1", &eps1_},
          {"eps2", &eps2_},
          {"weight_decay", &weight_decay_},
          {"d", &d_},
          {"maximize", &maximize_}};
}

at::Tensor AdamW8bit::step(LossClosure closure) {
  return detail::step_groups<AdamW8bitOptions>(*this, closure);
}

at::Tensor Muon::step(LossClosure closure) {
  return detail::step_groups<MuonOptions>(*this, closure);
}

at::Tensor Adafactor::step(LossClosure closure) {
  return detail::step_groups<AdafactorOptions>(*this, closure);
}

}  // namespace optim
}  // namespace fsdp

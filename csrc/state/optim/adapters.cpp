#include "state/optim/adapters.h"

#include <c10/util/Type.h>
#include <fsdp/optim.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <mutex>

#include "support/fail.h"

namespace fsdp::detail {
namespace {

using Adapters = std::map<std::type_index, OptimizerAdapter>;

// The names are those of PyTorch's optimizers.
template <typename Options, typename State>
OptimizerAdapter adam_adapter(const char* type) {
  OptimizerAdapter adapter = make_adapter<Options, State>(
      type,
      [](Options& o) -> Fields {
        return {{"lr", &o.lr()},
                {"betas", &o.betas()},
                {"eps", &o.eps()},
                {"weight_decay", &o.weight_decay()},
                {"amsgrad", &o.amsgrad()}};
      },
      [](State& s) -> Fields {
        return {{"step", &s.step()},
                {"exp_avg", &s.exp_avg()},
                {"exp_avg_sq", &s.exp_avg_sq()},
                {"max_exp_avg_sq", &s.max_exp_avg_sq()}};
      });
  adapter.optional = {{"max_exp_avg_sq", "amsgrad"}};
  return adapter;
}

OptimizerAdapter sgd_adapter() {
  return make_adapter<torch::optim::SGDOptions, torch::optim::SGDParamState>(
      "SGD",
      [](torch::optim::SGDOptions& o) -> Fields {
        return {{"lr", &o.lr()},
                {"momentum", &o.momentum()},
                {"dampening", &o.dampening()},
                {"weight_decay", &o.weight_decay()},
                {"nesterov", &o.nesterov()}};
      },
      [](torch::optim::SGDParamState& s) -> Fields {
        return {{"momentum_buffer", &s.momentum_buffer()}};
      });
}

OptimizerAdapter rmsprop_adapter() {
  OptimizerAdapter adapter =
      make_adapter<torch::optim::RMSpropOptions, torch::optim::RMSpropParamState>(
          "RMSprop",
          [](torch::optim::RMSpropOptions& o) -> Fields {
            return {{"lr", &o.lr()},
                    {"alpha", &o.alpha()},
                    {"eps", &o.eps()},
                    {"weight_decay", &o.weight_decay()},
                    {"momentum", &o.momentum()},
                    {"centered", &o.centered()}};
          },
          [](torch::optim::RMSpropParamState& s) -> Fields {
            return {{"step", &s.step()},
                    {"square_avg", &s.square_avg()},
                    {"momentum_buffer", &s.momentum_buffer()},
                    {"grad_avg", &s.grad_avg()}};
          });
  adapter.optional = {{"momentum_buffer", "momentum"}, {"grad_avg", "centered"}};
  return adapter;
}

OptimizerAdapter adagrad_adapter() {
  OptimizerAdapter adapter =
      make_adapter<torch::optim::AdagradOptions, torch::optim::AdagradParamState>(
          "Adagrad",
          [](torch::optim::AdagradOptions& o) -> Fields {
            return {{"lr", &o.lr()},
                    {"lr_decay", &o.lr_decay()},
                    {"weight_decay", &o.weight_decay()},
                    {"initial_accumulator_value", &o.initial_accumulator_value()},
                    {"eps", &o.eps()}};
          },
          [](torch::optim::AdagradParamState& s) -> Fields {
            return {{"step", &s.step()}, {"sum", &s.sum()}};
          });
  adapter.always_has_state = true;
  return adapter;
}

// The names are those of the state's tensors in their order.
template <typename Options>
OptimizerAdapter own_adapter(const char* type, const std::vector<const char*>& names) {
  return make_adapter<Options, OwnState>(type, &Options::fields, [names](OwnState& state) {
    Fields fields{{"step", &state.step}};
    for (std::size_t i = 0; i < names.size(); ++i) {
      fields[names[i]] = &state.tensors.at(i);
    }
    return fields;
  });
}

Adapters stock_adapters() {
  Adapters stock{{typeid(torch::optim::SGD), sgd_adapter()},
                 {typeid(torch::optim::Adam),
                  adam_adapter<torch::optim::AdamOptions, torch::optim::AdamParamState>("Adam")},
                 {typeid(torch::optim::AdamW),
                  adam_adapter<torch::optim::AdamWOptions, torch::optim::AdamWParamState>("AdamW")},
                 {typeid(torch::optim::RMSprop), rmsprop_adapter()},
                 {typeid(torch::optim::Adagrad), adagrad_adapter()}};
  stock.emplace(typeid(fsdp::optim::AdamW), stock.at(typeid(torch::optim::AdamW)));
  for (auto& [type, adapter] : stock) {
    adapter.is_stock = true;
  }
  namespace ours = fsdp::optim;
  stock.emplace(typeid(ours::AdamW8bit),
                own_adapter<ours::AdamW8bitOptions>("AdamW8bit", {"exp_avg", "exp_avg_sq"}));
  stock.emplace(typeid(ours::Muon), own_adapter<ours::MuonOptions>("Muon", {"momentum_buffer"}));
  stock.emplace(typeid(ours::Adafactor), own_adapter<ours::AdafactorOptions>(
                                             "Adafactor", {"row_var", "col_var", "variance"}));
  return stock;
}

struct Registry {
  std::mutex mutex;
  Adapters adapters = stock_adapters();
};

Registry& registry() {
  static auto* const instance = new Registry;  // A static's destructor may save a checkpoint.
  return *instance;
}

}  // namespace

void register_adapter(std::type_index optimizer, OptimizerAdapter adapter) {
  const auto state = adapter.new_state();
  for (const auto& [name, field] : adapter.state(*state)) {
    if (name.empty() || name.find('.') != std::string::npos ||
        std::holds_alternative<std::tuple<double, double>*>(field)) {
      fail(
          "register_optimizer: field '{}' of {}'s state must have a name without a dot, and be a "
          "tensor, a number or a bool",
          name, adapter.type);
    }
  }
  const std::scoped_lock lock(registry().mutex);
  registry().adapters[optimizer] = std::move(adapter);
}

bool has_adapter(const torch::optim::Optimizer& optimizer) {
  const std::scoped_lock lock(registry().mutex);
  return registry().adapters.contains(typeid(optimizer));
}

OptimizerAdapter adapter_for(const torch::optim::Optimizer& optimizer) {
  if (dynamic_cast<const torch::optim::LBFGS*>(&optimizer) != nullptr) {
    fail("LBFGS keeps the same whole state on every rank. Save it with torch::save.");
  }
  if (const auto* const described = dynamic_cast<const DescribedOptimizer*>(&optimizer)) {
    return described->adapter();
  }
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().adapters.find(typeid(optimizer));
  if (found == registry().adapters.end()) {
    fail("the state of optimizer {} is unknown. Describe it with fsdp::register_optimizer.",
         c10::demangle(typeid(optimizer).name()));
  }
  return found->second;
}

}  // namespace fsdp::detail

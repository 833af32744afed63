#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <fsdp/activation_checkpoint.h>

#include <algorithm>

#include "compat/autograd.h"
#include "compat/generator.h"
#include "compat/graph.h"
#include "dispatch/handle_ops/precision.h"
#include "recompute/provenance.h"
#include "support/fail.h"

namespace fsdp::detail {
// What a computation depends on, besides its operands.
// NOLINTNEXTLINE(misc-use-internal-linkage): it is a member of CheckpointScope::State.
class Circumstances {
 public:
  explicit Circumstances(const std::vector<c10::Device>& devices) {
    for (const c10::Device device : devices) {
      const at::Generator& generator = at::globalContext().defaultGenerator(device);
      devices_.push_back({device.type(), generator, compat::generator_state(generator),
                          at::autocast::is_autocast_enabled(device.type()),
                          at::autocast::get_autocast_dtype(device.type())});
    }
  }

  void restore() const {
    for (const OfDevice& each : devices_) {
      compat::set_generator_state(each.generator, each.state);
      at::autocast::set_autocast_enabled(each.type, each.autocast);
      at::autocast::set_autocast_dtype(each.type, each.autocast_dtype);
    }
    at::autocast::set_autocast_cache_enabled(caches_casts_);
    at::autocast::clear_cache();
  }

  [[nodiscard]] std::vector<at::Generator> generators() const {
    std::vector<at::Generator> generators;
    generators.reserve(devices_.size());
    for (const OfDevice& each : devices_) {
      generators.push_back(each.generator);
    }
    return generators;
  }

 private:
  struct OfDevice {
    c10::DeviceType type;
    at::Generator generator;
    at::Tensor state;
    bool autocast;
    at::ScalarType autocast_dtype;
  };

  std::vector<OfDevice> devices_;
  bool caches_casts_ = at::autocast::is_autocast_cache_enabled();
};

namespace {

// A function may draw on the GPU that the thread uses, whatever its arguments are.
std::vector<c10::Device> devices_that_may_draw(const Tensors& inputs) {
  std::vector<c10::Device> devices{at::kCPU};
  const auto add = [&](c10::Device device) {
    if (!device.is_meta() && std::ranges::count(devices, device) == 0) {
      devices.push_back(device);
    }
  };
  for (const at::Tensor& input : inputs) {
    add(input.device());
  }
  if (const std::optional<c10::DeviceType> type = at::getAccelerator()) {
    const at::AcceleratorHooksInterface& hooks =
        at::globalContext().getAcceleratorHooksInterface(type);
    if (hooks.isAvailable()) {
      const c10::Device current = c10::impl::VirtualGuardImpl(*type).getDevice();
      if (hooks.hasPrimaryContext(current.index())) {
        add(current);
      }
    }
  }
  return devices;
}

std::vector<std::int64_t> versions_of(const Tensors& tensors) {
  std::vector<std::int64_t> versions;
  for (const at::Tensor& tensor : tensors) {
    versions.push_back(tensor.is_inference()
                           ? 0
                           : tensor.unsafeGetTensorImpl()->version_counter().current_version());
  }
  return versions;
}

std::vector<bool> training_flags_of(const torch::nn::Module* module) {
  std::vector<bool> flags;
  if (module != nullptr) {
    module->apply([&](const torch::nn::Module& each) { flags.push_back(each.is_training()); });
  }
  return flags;
}

// Each with a copy of its values.
std::vector<std::pair<at::Tensor, at::Tensor>> running_statistics_of(
    const torch::nn::Module* module) {
  std::vector<std::pair<at::Tensor, at::Tensor>> statistics;
  if (module != nullptr) {
    for (const auto& buffer : module->named_buffers()) {
      const std::string name = buffer.key().substr(buffer.key().rfind('.') + 1);
      if (name == "running_mean" || name == "running_var" || name == "num_batches_tracked") {
        statistics.emplace_back(buffer->variable_data(), buffer->detach().clone());
      }
    }
  }
  return statistics;
}

}  // namespace

struct CheckpointScope::State {
  [[nodiscard]] Tensors run_as_before(const compat::Rerun& run) {
    if (versions_of(inputs) != versions) {
      fail(
          "an argument of activation_checkpoint has been modified by an inplace operation since "
          "the "
          "forward, so that can't be repeated");
    }
    if (training_flags_of(module) != training) {
      fail(
          "train() or eval() has changed {} since its activation_checkpoint, so that can't be "
          "repeated",
          module->name());
    }
    const auto statistics = running_statistics_of(module);
    const Circumstances present(devices);
    const auto put_back = c10::make_scope_exit([&] { present.restore(); });
    circumstances.restore();
    const ActivationScope as_before(activations);
    const c10::AutoGradMode recording(true);
    recompute::Provenance provenance(circumstances.generators(), &forward);
    Tensors outputs = run();
    const std::optional<std::string> change = provenance.end_recomputation(outputs);
    for (const auto& [statistic, before] : statistics) {
      statistic.copy_(before);
    }
    if (change) {
      fail(
          "{} in activation_checkpoint can't be repeated, since {}. Nothing that it reads may "
          "change before backward: pass such a value as an argument or capture a copy, and clone() "
          "a tensor that is written later.",
          module != nullptr ? module->name() : "the function", *change);
    }
    return outputs;
  }

  torch::nn::Module* module;
  Tensors inputs;
  std::vector<std::int64_t> versions = versions_of(inputs);
  std::vector<bool> training = training_flags_of(module);
  std::vector<c10::Device> devices = devices_that_may_draw(inputs);
  Circumstances circumstances{devices};
  Activations activations = ActivationScope::current();
  compat::NewNodes nodes{};
  std::unique_ptr<recompute::Provenance> running =
      std::make_unique<recompute::Provenance>(circumstances.generators());
  recompute::ForwardRecord forward{};
};

CheckpointScope::CheckpointScope(const TensorSlots& inputs, torch::nn::Module* module) {
  Tensors defined;
  for (const at::Tensor* const input : inputs) {
    if (input->defined()) {
      defined.push_back(*input);
    }
  }
  state_ = std::make_shared<State>(State{.module = module, .inputs = std::move(defined)});
}

void CheckpointScope::finish(const TensorSlots& outputs, compat::Rerun run_again) {
  if (versions_of(state_->inputs) != state_->versions) {
    fail(
        "the function in activation_checkpoint wrote to one of its arguments, so it can't be "
        "repeated. Let it clone() that first.");
  }
  compat::collapse_graph(outputs, state_->nodes, [state = state_, run = std::move(run_again)] {
    return state->run_as_before(run);
  });
  Tensors results;
  for (const at::Tensor* const output : outputs) {
    results.push_back(*output);
  }
  // Only now are the activations gone, which the record would take for caches.
  state_->forward = std::exchange(state_->running, nullptr)->end_forward(results);
}

}  // namespace fsdp::detail

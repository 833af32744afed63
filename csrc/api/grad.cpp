#include <ATen/ops/zeros.h>
#include <fsdp/parameters.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <utility>

#include "engine/meeting.h"
#include "param/rows.h"
#include "support/fail.h"

namespace fsdp {
namespace {

// Takes the `.grad`s off some shards for a while.
class GradsSetAside {
 public:
  explicit GradsSetAside(const detail::Tensors& shards) {
    for (const at::Tensor& shard : shards) {
      before_.emplace_back(shard, std::exchange(shard.mutable_grad(), at::Tensor()));
    }
  }

  ~GradsSetAside() {
    for (; !before_.empty(); before_.pop_back()) {  // Backwards, since a shard may come twice.
      before_.back().first.mutable_grad() = before_.back().second;
    }
  }
  GradsSetAside(const GradsSetAside&) = delete;
  GradsSetAside& operator=(const GradsSetAside&) = delete;

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> before_;
};

std::vector<const detail::Managed*> checked_parameters(const detail::Tensors& parameters) {
  std::vector<const detail::Managed*> result;
  for (const at::Tensor& parameter : parameters) {
    const auto* const managed = parameter.defined() ? detail::find_parameter(parameter) : nullptr;
    if (managed == nullptr || !(parameter.is_same(managed->parameter().shard.lock()) ||
                                parameter.is_same(managed->parameter().handle.lock()))) {
      detail::fail(
          "fsdp::grad: tensor {} is no parameter of a sharded model. For others, call "
          "torch::autograd::grad.",
          result.size());
    }
    if (!parameter.requires_grad() || !managed->parameter().shard.lock().defined() ||
        managed->unit->reduction() != detail::Need::Reduce || managed->unit->settings().early) {
      detail::fail(
          "fsdp::grad: parameter '{}' is frozen, under no_sync, stepped in backward, or of a model "
          "that is gone",
          managed->name());
    }
    if (!result.empty() && result.front()->engine != managed->engine) {
      detail::fail("fsdp::grad: parameter '{}' is in another world than those before it",
                   managed->name());
    }
    result.push_back(managed);
  }
  if (result.empty()) {
    detail::fail("fsdp::grad was given no parameters");
  }
  return result;
}

}  // namespace

at::Tensor whole_parameter(const at::Tensor& parameter) {
  const detail::Managed* const managed = detail::find_by_storage(parameter);
  return managed != nullptr && managed->role == detail::Role::Shard
             ? detail::member_like(parameter, *managed)
             : parameter;
}

// A backward for these parameters alone, so that it is as lean as any other.
std::vector<at::Tensor> grad(const std::vector<at::Tensor>& outputs,
                             const std::vector<at::Tensor>& parameters,
                             const GradOptions& options) {
  const auto managed = checked_parameters(parameters);
  const std::shared_ptr<detail::Engine> engine = managed.front()->engine;
  if (!options.grad_outputs.empty() && options.grad_outputs.size() != outputs.size()) {
    detail::fail("fsdp::grad got {} grad_outputs for {} outputs", options.grad_outputs.size(),
                 outputs.size());
  }
  std::string purpose = "calling fsdp::grad";
  detail::Tensors shards;
  detail::Tensors inputs;
  for (const detail::Managed* const each : managed) {
    purpose += fmt::format("\n'{}' of unit {}", each->name(), each->unit->id());
    shards.push_back(each->parameter().shard.lock());
    inputs.insert(inputs.end(), {each->parameter().handle.lock(), shards.back()});
  }
  {
    detail::Meeting meeting(*engine, purpose);
    for (const detail::Managed* const each : managed) {
      meeting.require_reduced(*each->unit, "fsdp::grad");
    }
  }

  // One more root, so that a rank which used none of the parameters takes part too.
  const c10::AutoGradMode recording(true);
  inputs.push_back(at::zeros({}).requires_grad_());
  inputs.back().register_hook([engine](const at::Tensor&) { engine->backward().begin(); });
  detail::Tensors roots = outputs;
  roots.push_back(inputs.back().clone());
  detail::Tensors seeds = options.grad_outputs;
  seeds.resize(roots.size());

  const GradsSetAside aside(shards);
  torch::autograd::backward(roots, seeds, options.retain_graph, /*create_graph=*/false, inputs);
  detail::Tensors gradients;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    if (!gradients.emplace_back(shards[i].grad()).defined() && !options.allow_unused) {
      detail::fail(
          "fsdp::grad: no rank's outputs depend on parameter '{}'. If that is as it should "
          "be, pass {}.",
          managed[i]->name(), detail::by_language(".allow_unused = true", "allow_unused=True"));
    }
  }
  return gradients;
}

}  // namespace fsdp

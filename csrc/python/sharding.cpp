#include <fsdp/clip.h>
#include <fsdp/fixed_route.h>
#include <fsdp/full_parameters.h>
#include <fsdp/fully_shard.h>
#include <fsdp/hooks.h>
#include <fsdp/join.h>
#include <fsdp/local_scope.h>
#include <fsdp/no_sync.h>
#include <fsdp/stop_signal.h>

#include "api/memory_report.h"
#include "python/bindings.h"

namespace fsdp::python {
namespace {

// The mesh's two sizes, `reshard_after_forward`, `param_dtype`, `reduce_dtype`, for an offloaded
// unit `pin_memory`, the three codecs, `keep_matrices_whole`, `shard_over` and `data_ranks`. The
// package makes the casts at a boundary itself.
using Codecs = std::array<std::optional<NativeCodec>, 3>;
using Shape =
    std::tuple<std::optional<int>, std::optional<int>, std::variant<bool, int>,
               std::optional<at::ScalarType>, std::optional<at::ScalarType>, std::optional<bool>,
               Codecs, bool, std::optional<DeviceMesh>, std::optional<int>>;

void set_shape(ShardOptions& options, const Shape& shape) {
  MixedPrecisionPolicy& policy = options.mp_policy;
  std::optional<bool> pin_memory;
  Codecs codecs;
  std::tie(options.mesh.replicate, options.mesh.shard, options.reshard_after_forward,
           policy.param_dtype, policy.reduce_dtype, pin_memory, codecs, options.keep_matrices_whole,
           options.mesh.shard_over, options.mesh.data_ranks) = shape;
  options.offload_policy = pin_memory ? std::optional(CPUOffloadPolicy{*pin_memory}) : std::nullopt;
  policy.param_codec = codecs[0].value_or(NativeCodec()).codec;
  policy.reduce_codec = codecs[1].value_or(NativeCodec()).codec;
  policy.frozen_codec = codecs[2].value_or(NativeCodec()).codec;
}

std::vector<ModuleRef> modules_of(const std::vector<Node>& nodes) {
  std::vector<ModuleRef> modules;
  modules.reserve(nodes.size());
  for (const Node& node : nodes) {
    modules.emplace_back(node.module);
  }
  return modules;
}

// The function takes a node's address, its path and its elements, and returns a `Shape` or None.
wrap::Policy policy_of(py::object selects, std::string description) {
  return {.selects =
              [selects = share(std::move(selects))](const wrap::Candidate& candidate,
                                                    ShardOptions& options) {
                const py::gil_scoped_acquire locked;
                const auto shape = (*selects)(std::bit_cast<std::uintptr_t>(candidate.module),
                                              candidate.path, candidate.numel)
                                       .cast<std::optional<Shape>>();
                if (shape) {
                  set_shape(options, *shape);
                }
                return shape.has_value();
              },
          .description = std::move(description)};
}

void shard(const std::vector<Node>& roots, const World& world, const Shape& shape,
           const std::optional<wrap::Policy>& auto_wrap, bool sync_batch_norm,
           const std::vector<Node>& ignored_modules, const std::vector<at::Tensor>& ignored_params,
           const std::vector<std::pair<at::Tensor, std::int64_t>>& shard_dims) {
  ShardOptions options{.auto_wrap = auto_wrap,
                       .sync_batch_norm = sync_batch_norm,
                       .ignored_modules = modules_of(ignored_modules),
                       .ignored_params = ignored_params,
                       .world = world};
  set_shape(options, shape);
  std::unordered_map<const void*, std::int64_t> dims;
  for (const auto& [parameter, dim] : shard_dims) {
    dims[parameter.unsafeGetTensorImpl()] = dim;
  }
  options.shard_dim = [&](const at::Tensor& each) { return dims[each.unsafeGetTensorImpl()]; };
  fully_shard(modules_of(roots), options);
}

MemoryUse estimate(const Node& root, int ranks, const Shape& shape,
                   const std::optional<wrap::Policy>& auto_wrap,
                   const std::vector<Node>& ignored_modules,
                   const std::vector<at::Tensor>& ignored_params, int optimizer_states,
                   const std::optional<std::string>& backend, std::optional<std::int64_t> budget,
                   bool eight_bit_state, bool step_in_backward) {
  EstimateOptions options{.ranks = ranks,
                          .shard = {.auto_wrap = auto_wrap,
                                    .ignored_modules = modules_of(ignored_modules),
                                    .ignored_params = ignored_params},
                          .optimizer_states = optimizer_states,
                          .through_call = true,
                          .backend = backend,
                          .resident_budget = budget.value_or(kDefaultResidentBudget),
                          .eight_bit_state = eight_bit_state,
                          .step_in_backward = step_in_backward};
  set_shape(options.shard, shape);
  return estimate_memory(root.module, options);
}

void bind_memory(py::module_& module) {
  py::class_<MemoryUse>(module, "MemoryUse")
      .def_readonly("shards", &MemoryUse::shards)
      .def_readonly("gradients", &MemoryUse::gradients)
      .def_readonly("optimizer", &MemoryUse::optimizer)
      .def_readonly("gathered", &MemoryUse::gathered)
      .def_readonly("pool", &MemoryUse::pool)
      .def_readonly("total", &MemoryUse::total)
      .def_readonly("offloaded", &MemoryUse::offloaded)
      .def("__repr__", [](const MemoryUse& use) { return c10::str(use); });
  py::class_<MemoryReport>(module, "MemoryReport")
      .def_readonly("current", &MemoryReport::current)
      .def_readonly("peak", &MemoryReport::peak)
      .def("__repr__", [](const MemoryReport& report) { return c10::str(report); });
  module.def("estimate_memory", estimate, Unlocked());
  module.def(
      "memory_report",
      [](const Node& node, const detail::StateTensors& state) {
        return detail::report_memory(*node.module, state);
      },
      Unlocked());
}

void bind_controls(py::module_& module) {
  using Controls = ShardedModule;
  py::class_<Controls>(module, "Controls")
      .def(py::init([](const Node& node) { return sharded_module(node.module); }))
      .def("unshard", &Controls::unshard, Unlocked())
      .def("reshard", &Controls::reshard, Unlocked())
      .def("is_unsharded", &Controls::is_unsharded)
      .def("set_requires_gradient_sync", &Controls::set_requires_gradient_sync)
      .def("set_requires_all_reduce", &Controls::set_requires_all_reduce)
      .def("set_reshard_after_forward", &Controls::set_reshard_after_forward, Unlocked())
      .def("set_reshard_after_backward", &Controls::set_reshard_after_backward, Unlocked())
      .def("set_gradient_divide_factor", &Controls::set_gradient_divide_factor, Unlocked())
      .def(
          "set_prefetch",
          [](const Controls& controls, const std::vector<Node>& nodes, bool forward) {
            forward ? controls.set_modules_to_forward_prefetch(modules_of(nodes))
                    : controls.set_modules_to_backward_prefetch(modules_of(nodes));
          },
          Unlocked())
      .def("table", [](const Controls& controls) { return c10::str(controls); });
}

template <typename Guard>
py::class_<Scope<Guard>> bind_scope(py::module_& module, const char* name) {
  return py::class_<Scope<Guard>>(module, name).def("close", &Scope<Guard>::close, Unlocked());
}

// Between a module's forward pre-hook and its forward hook.
class Call {
 public:
  explicit Call(const Node& node) : scope_(std::make_unique<detail::CallScope>(*node.module)) {}

  void finish(std::vector<at::Tensor> outputs) {
    if (const auto scope = std::move(scope_)) {
      scope->after(detail::tensors_in(outputs));
    }
  }

 private:
  std::unique_ptr<detail::CallScope> scope_;
};

void bind_scopes(py::module_& module) {
  py::class_<Call>(module, "Call")
      .def(py::init([](const Node& node) {
        const py::gil_scoped_release unlocked;
        return std::make_unique<Call>(node);
      }))
      .def("finish", &Call::finish, Unlocked());
  bind_scope<LocalScope>(module, "LocalScope").def(py::init());
  bind_scope<NoSync>(module, "NoSync").def(py::init<const ShardedModule&>());
  bind_scope<Join>(module, "Join")
      .def(py::init([](const py::object& step, bool by_active_ranks, const World& world) {
        std::function<void()> callback;
        if (!step.is_none()) {
          callback = [held = share(step)] {
            const py::gil_scoped_acquire locked;
            (*held)();
          };
        }
        const py::gil_scoped_release unlocked;
        const auto divisor = by_active_ranks ? JoinDivisor::ActiveRanks : JoinDivisor::AllRanks;
        return std::make_unique<Scope<Join>>(callback, JoinOptions{divisor, world});
      }));
  bind_scope<FixedRoute>(module, "FixedRoute")
      .def(py::init([](const World& world) {
        const py::gil_scoped_release unlocked;
        return std::make_unique<Scope<FixedRoute>>(world);
      }))
      .def(
          "end_step", [](const Scope<FixedRoute>& scope) { scope.guard().end_step(); }, Unlocked())
      .def("is_fixed", [](const Scope<FixedRoute>& scope) { return scope.guard().is_fixed(); });
  bind_scope<StopSignal>(module, "StopSignal")
      .def(py::init<const std::vector<int>&, const World&>())
      .def(
          "requested", [](const Scope<StopSignal>& scope) { return scope.guard().requested(); },
          Unlocked());
  bind_scope<FullParameters>(module, "FullParameters")
      .def(py::init([](const Node& node, bool recurse, bool writeback) {
        const py::gil_scoped_release unlocked;
        return std::make_unique<Scope<FullParameters>>(
            node.module, FullParametersOptions{.recurse = recurse, .writeback = writeback});
      }));
}

}  // namespace

void bind_sharding(py::module_& module) {
  py::class_<wrap::Policy>(module, "Policy").def(py::init(&policy_of));
  module.def("name_matches", [](const std::string& pattern, const std::string& path) {
    ShardOptions unused;
    return wrap::by_name(pattern).selects({.path = path}, unused);
  });
  module.def("fully_shard", shard, Unlocked());
  module.def(
      "clip_grad_norm",
      [](const Node& node, double max_norm, double norm_type) {
        return clip_grad_norm(node.module, max_norm, norm_type);
      },
      Unlocked());
  bind_memory(module);
  bind_controls(module);
  bind_scopes(module);
}

}  // namespace fsdp::python

// Handles and shards as Python objects.

#include <fsdp/local_scope.h>
#include <fsdp/parameters.h>

#include "compat/autograd.h"
#include "compat/leaves.h"
#include "dispatch/rebinding.h"
#include "dispatch/shard_ops/whole.h"
#include "engine/engine.h"
#include "param/managed.h"
#include "param/rows.h"
#include "python/bindings.h"

namespace fsdp::python {
namespace {

THPVariable& variable_of(py::handle tensor) {
  return *reinterpret_cast<THPVariable*>(tensor.ptr());
}

py::list hooks_in(PyObject* table) {
  return table == nullptr ? py::list() : py::list(py::handle(table).attr("values")());
}

at::Tensor run_gradient_hooks(PyObject* table, at::Tensor gradient) {
  for (const py::handle hook : hooks_in(table)) {
    if (const py::object result = hook(gradient); !result.is_none()) {
      gradient = result.cast<at::Tensor>();
    }
  }
  return gradient;
}

// `register_hook` hands a table to autograd only if the tensor has none, and would then displace
// the engine's hooks. So handle and shard share tables that only the engine reads.
void share_hooks(const py::object& handle, const py::object& shard) {
  const py::object make_table = py::module_::import("collections").attr("OrderedDict");
  for (const auto table :
       {&THPVariable::backward_hooks, &THPVariable::post_accumulate_grad_hooks}) {
    PyObject*& own = variable_of(shard).*table;
    own = own == nullptr ? make_table().release().ptr() : own;
    Py_XSETREF(variable_of(handle).*table, Py_NewRef(own));
  }
  const at::Tensor& leaf = THPVariable_Unpack(handle.ptr());
  std::erase_if(torch::autograd::impl::hooks(leaf), [](const auto& hook) {
    return std::string_view(typeid(*hook.get()).name()).ends_with("PyFunctionTensorPreHookE");
  });
  // The shard keeps the handle alive, and a tensor its Python object.
  const THPVariable* const owner = &variable_of(handle);
  const auto has_any = [owner] {  // Without the interpreter: it reads two sizes.
    const auto has_entries = [](PyObject* table) {
      return table != nullptr && PyDict_GET_SIZE(table) > 0;
    };
    return has_entries(owner->backward_hooks) || has_entries(owner->post_accumulate_grad_hooks);
  };
  compat::add_hooks(
      leaf, {.has_any = has_any,
             .on_gradient =
                 [owner](const at::Tensor& gradient) {
                   const py::gil_scoped_acquire locked;
                   return run_gradient_hooks(owner->backward_hooks, gradient);
                 },
             .after_accumulation =
                 [owner](const at::Tensor& parameter) {
                   const py::gil_scoped_acquire locked;
                   for (const py::handle hook : hooks_in(owner->post_accumulate_grad_hooks)) {
                     hook(parameter);
                   }
                 }});
}

// The handle and the shard, if the tensor is one of them.
std::optional<std::pair<at::Tensor, at::Tensor>> handle_and_shard(const at::Tensor& tensor) {
  if (const detail::Managed* const managed = detail::find_parameter(tensor)) {
    const at::Tensor handle = managed->parameter().handle.lock();
    const at::Tensor shard = managed->parameter().shard.lock();
    if (shard.defined() && (tensor.is_same(handle) || tensor.is_same(shard))) {
      return std::pair(handle, shard);
    }
  }
  return std::nullopt;
}

// For raw pointers that outlive any call. It ends without an event for the schedule.
struct Hold {
  std::weak_ptr<detail::UnitOwner> unit;
  bool exact = false;

  void release() const {
    if (const auto owner = unit.lock()) {
      owner->engine().pager().let_go(exact ? owner->unit().exact() : owner->unit(),
                                     detail::Gatherer::Holder::Unshard);
    }
  }
};

Hold hold_unit_of(const at::Tensor& tensor) {
  const detail::Managed* const managed = detail::find_by_storage(tensor);
  if (managed == nullptr) {
    return {};
  }
  managed->engine->pager().hold(*managed->unit, detail::Gatherer::Holder::Unshard);
  return {managed->unit->owner, managed->unit->is_exact()};
}

}  // namespace

void bind_tensors(py::module_& module) {
  module.def("share_hooks", share_hooks);
  module.def("unhook", [](const at::Tensor& leaf) { compat::take_gradient_hook(leaf); });
  module.def("handle_and_shard", handle_and_shard);
  module.def("note_values", [](const at::Tensor& shard) {
    const detail::Managed& managed = *detail::find_parameter(shard);
    (*managed.unit)[managed.index].note_values();
  });
  module.def("ignore", detail::ignore);
  module.def("is_ignored", detail::is_ignored);
  module.def("is_managed", [](const at::Tensor& tensor) { return compat::is_keyed(tensor); });
  module.def("is_sharded", [](const at::Tensor& tensor) { return !!detail::find_sharded(tensor); });
  module.def("exports_a_copy", [](const at::Tensor& tensor) {
    const detail::Managed* const managed = detail::find_by_storage(tensor);
    return managed != nullptr &&
           (managed->is_sharded() ? !LocalScope::is_active()
                                  : !managed->engine->pager().is_lent(*managed->unit));
  });
  module.def("is_recomputing", [] {
    return compat::graph_task_id() != compat::kNoGraphTask && c10::GradMode::is_enabled();
  });
  module.def("local_tensor", local_tensor, Unlocked());
  module.def("whole_copy", detail::whole_copy, Unlocked());
  module.def("assign", detail::assign, Unlocked());
  module.def(
      "cut_state",
      [](const at::Tensor& whole, const at::Tensor& shard) {
        return detail::sharded_copy(whole, *detail::find_sharded(shard));
      },
      Unlocked());
  module.def("views_parameter", [](const at::Tensor& tensor) {
    const detail::Managed* const managed = detail::find_by_storage(tensor);
    return managed != nullptr && managed->role != detail::Role::Gradient &&
           managed->role != detail::Role::Derived;
  });
  py::class_<Hold>(module, "Hold").def("release", &Hold::release);
  module.def("hold_unit_of", hold_unit_of, Unlocked());
  module.def("whole_parameter", whole_parameter);
  module.def(
      "grad",
      [](const std::vector<at::Tensor>& outputs, const std::vector<at::Tensor>& parameters,
         std::vector<at::Tensor> grad_outputs, bool retain_graph, bool allow_unused) {
        return grad(outputs, parameters, {std::move(grad_outputs), retain_graph, allow_unused});
      },
      Unlocked());
}

}  // namespace fsdp::python

// What lets Python code take a sharded tensor for a DTensor. python/libfsdp/_dtensor.py has the
// rest.

#include "param/rows.h"
#include "python/bindings.h"

namespace fsdp::python {
namespace {

// Null unless the tensor is sharded as its parameter is, in a unit that has a mesh.
const py::object* distribution_of(const at::Tensor& tensor) {
  const detail::Managed* const managed = detail::find_sharded(tensor);
  return managed != nullptr && detail::is_cut_like(tensor, managed->parameter())
             ? static_cast<const py::object*>(managed->unit->distribution.get())
             : nullptr;
}

struct ClassAttribute {
  py::object dtensor;
  py::object is_tracing;
  py::object original;
};

// `isinstance` asks an object for `__class__` if its type is not the class. Every tensor comes here
// for that, so it is in C++. A compiler must see the plain tensor, whose operators it can trace.
PyObject* get_class(PyObject* self, void* closure) {
  HANDLE_TH_ERRORS
  const auto& attribute = *static_cast<const ClassAttribute*>(closure);
  const bool poses =
      distribution_of(THPVariable_Unpack(self)) != nullptr && !attribute.is_tracing().cast<bool>();
  return Py_NewRef(poses ? attribute.dtensor.ptr() : py::type::handle_of(self).ptr());
  END_HANDLE_TH_ERRORS
}

int set_class(PyObject* self, PyObject* value, void* closure) {
  PyObject* const original = static_cast<const ClassAttribute*>(closure)->original.ptr();
  return Py_TYPE(original)->tp_descr_set(original, self, value);
}

// Assigning to `Tensor.__class__` would change the metaclass, so this writes to the class's table.
void pose_as(py::object dtensor, py::object is_tracing) {
  const py::object base = py::module_::import("builtins").attr("object");
  static PyGetSetDef definition{"__class__", get_class, set_class, nullptr,
                                new ClassAttribute{std::move(dtensor), std::move(is_tracing),
                                                   base.attr("__dict__")["__class__"]}};
  auto* const type = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  py::handle(type->tp_dict)["__class__"] =
      py::reinterpret_steal<py::object>(PyDescr_NewGetSet(type, &definition));
  PyType_Modified(type);
}

// A sharded tensor with a copy of these rows. Nothing compares them, since each rank has others.
at::Tensor from_local(const at::Tensor& rows, const at::Tensor& shard) {
  const detail::Managed& managed = *detail::find_sharded(shard);
  TORCH_CHECK(rows.sizes() == managed.parameter().own_sizes, "libfsdp: this rank's rows of ",
              managed.describe(), " have the shape ", managed.parameter().own_sizes, ", and not ",
              rows.sizes());
  return detail::derived_tensor(
      managed,
      rows.detach().to(managed.rows_device(), rows.scalar_type(), /*non_blocking=*/false,
                       /*copy=*/true, at::MemoryFormat::Contiguous),
      {});
}

}  // namespace

void bind_dtensor(py::module_& module) {
  module.def("pose_as", pose_as);
  module.def("distribution_of", [](const at::Tensor& tensor) {
    const py::object* const distribution = distribution_of(tensor);
    return distribution == nullptr ? py::none() : *distribution;
  });
  module.def("set_distribution", [](const at::Tensor& shard, const py::dict& by_shard_count) {
    const detail::Managed* const managed = detail::find_sharded(shard);
    if (managed != nullptr && !managed->unit->distribution &&
        managed->unit->cuts() == detail::Cuts::Chunks) {
      const py::int_ count(managed->unit->layout().ranks());
      if (by_shard_count.contains(count)) {
        managed->unit->distribution = share(by_shard_count[count]);
      }
    }
  });
  module.def("from_local", from_local, Unlocked());
  module.def("lacks_values", [](const at::Tensor& tensor) {
    const detail::Managed* const managed = detail::find_sharded(tensor);
    return managed != nullptr && managed->role == detail::Role::Shard &&
           managed->parameter().lacks_values;
  });
}

}  // namespace fsdp::python

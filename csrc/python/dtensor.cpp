// What lets Python code take a sharded tensor for a DTensor. python/libfsdp/_dtensor.py has the
// rest.

#include <fmt/ranges.h>
#include <fsdp/device_mesh.h>

#include "param/rows.h"
#include "python/bindings.h"
#include "support/fail.h"

namespace fsdp::python {
namespace {

// Null unless the tensor is sharded as its parameter is, and that has a mesh.
const py::object* distribution_of(const at::Tensor& tensor) {
  const detail::Managed* const managed = detail::find_sharded(tensor);
  return managed != nullptr && detail::is_cut_like(tensor, managed->parameter())
             ? static_cast<const py::object*>(managed->parameter().distribution.get())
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

detail::Grid grid_with(const std::vector<int>& ranks) {
  const auto grid = detail::Grid::with_group(ranks);
  if (!grid) {
    detail::fail("the ranks {} don't lie along axes of a mesh, in ascending order", ranks);
  }
  return *grid;
}

DeviceMesh sub_mesh(const World& world, const std::string& name, const std::vector<int>& ranks) {
  std::vector<MeshAxis> axes;
  std::vector<int> strides;
  for (const auto& [size, stride] : grid_with(ranks).axes()) {
    axes.push_back({name, size});
    strides.push_back(stride);
  }
  return {world, axes, strides};
}

// The ranks along all axes of these groups, which have one rank in common.
std::vector<int> ranks_spanned(const std::vector<std::vector<int>>& groups, int rank) {
  detail::Grid all;
  for (const std::vector<int>& ranks : groups) {
    const auto wider = all.with(grid_with(ranks));
    if (!wider) {
      detail::fail("the groups of ranks {} are not sub-meshes of one mesh", groups);
    }
    all = *wider;
  }
  return all.group_of(rank);
}

}  // namespace

void bind_dtensor(py::module_& module) {
  module.def("pose_as", pose_as);
  module.def("distribution_of", [](const at::Tensor& tensor) {
    const py::object* const distribution = distribution_of(tensor);
    return distribution == nullptr ? py::none() : *distribution;
  });
  module.def("set_distribution", [](const at::Tensor& shard, const py::function& choose) {
    const detail::Managed* const managed = detail::find_sharded(shard);
    if (managed != nullptr && !managed->parameter().distribution &&
        managed->unit->cuts() == detail::Cuts::Chunks) {
      const py::object found =
          choose(shard, managed->unit->layout().ranks(), managed->parameter().shard_dim);
      (*managed->unit)[managed->index].distribution = found.is_none() ? nullptr : share(found);
    }
  });
  module.def("origin_of", [](const at::Tensor& tensor) {
    std::vector<std::int64_t> origin = detail::find_sharded(tensor)->parameter().own.origin;
    origin.resize(tensor.dim());
    return origin;
  });
  module.def("is_slice", [](const at::Tensor& tensor) {
    const detail::Managed* const managed = detail::find_by_storage(tensor);
    return managed != nullptr && managed->unit->is_sliced();
  });
  py::class_<DeviceMesh>(module, "SubMesh").def(py::init(&sub_mesh));
  module.def("ranks_spanned", ranks_spanned);
  module.def("declare_slice", declare_slice);
  module.def("from_local", from_local, Unlocked());
  module.def("lacks_values", [](const at::Tensor& tensor) {
    const detail::Managed* const managed = detail::find_sharded(tensor);
    return managed != nullptr && managed->role == detail::Role::Shard &&
           managed->parameter().lacks_values;
  });
}

}  // namespace fsdp::python

#include <fsdp/error.h>

#include "python/bindings.h"

namespace fsdp::python {

Shared share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            if (Py_IsInitialized() != 0) {
              const py::gil_scoped_acquire locked;
              delete held;
            }
          }};
}

namespace {

template <typename Kind>
py::object add_error(py::module_& module, const char* name, py::handle base) {
  const py::object type = py::register_local_exception<Kind>(module, name, base);
  type.attr("__module__") = "libfsdp";
  return type;
}

void bind_all(py::module_& module) {
  const py::object base = add_error<Error>(module, "Error", PyExc_RuntimeError);
  add_error<UsageError>(module, "UsageError", base);
  add_error<CheckpointError>(module, "CheckpointError", base);
  add_error<CommError>(module, "CommError", base);
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const c10::Error& error) {
      py::set_error(PyExc_RuntimeError, error.what_without_backtrace());
    } catch (python_error& error) {  // From Python code that autograd ran.
      error.restore();
    }
  });
  for (const auto bind :
       {bind_interpreter, bind_world, bind_mirror, bind_sharding, bind_tensors, bind_dtensor,
        bind_communication, bind_optimizer, bind_own_optimizers, bind_state}) {
    bind(module);
  }
}

}  // namespace
}  // namespace fsdp::python

// NOLINTNEXTLINE: the macro's own code.
PYBIND11_MODULE(_C, module) {
  fsdp::python::bind_all(module);
}

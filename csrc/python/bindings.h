#pragma once

// `libfsdp._C`. The engine works on C++ modules, so each call gets a *mirror* of the Python module
// tree: C++ modules with the same names and the same tensors.

#include <fsdp/codec.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/nn/module.h>

#include <memory>
#include <utility>

namespace fsdp::python {

namespace py = pybind11;

/// For every call that can wait for another rank or thread.
using Unlocked = py::call_guard<py::gil_scoped_release>;

/// One module of a mirror.
struct Node {
  std::shared_ptr<torch::nn::Module> module;
};

struct NativeCodec {
  CodecPtr codec;
};

/// Any thread may copy and drop it, also once the interpreter is gone.
using Shared = std::shared_ptr<py::object>;
Shared share(py::object object);

/// A guard whose destructor may throw, for a `with` statement.
template <typename Guard>
class Scope {
 public:
  template <typename... Args>
  explicit Scope(Args&&... args) : guard_(new Guard(std::forward<Args>(args)...)) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  ~Scope() {
    try {
      close(/*failed=*/true);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next call reports it.
    }
  }

  [[nodiscard]] Guard& guard() const {
    TORCH_CHECK(guard_ != nullptr, "libfsdp: the scope has ended");
    return *guard_;
  }

  /// With `failed`, the guard sees an exception on its way out.
  void close(bool failed) {
    struct Unwinding : std::exception {};
    struct End {
      Guard* guard;
      ~End() noexcept(false) { delete guard; }  // NOLINT(bugprone-unsafe-to-allow-exceptions)
    };
    try {
      const End end{std::exchange(guard_, nullptr)};
      if (failed) {
        throw Unwinding();
      }
    } catch (const Unwinding&) {  // NOLINT(bugprone-empty-catch): Python has the real one.
    }
  }

 private:
  Guard* guard_;
};

void bind_interpreter(py::module_& module);
void bind_world(py::module_& module);
void bind_mirror(py::module_& module);
void bind_sharding(py::module_& module);
void bind_tensors(py::module_& module);
void bind_dtensor(py::module_& module);
void bind_communication(py::module_& module);
void bind_optimizer(py::module_& module);
void bind_own_optimizers(py::module_& module);
void bind_pretrained(py::module_& module);
void bind_state(py::module_& module);

}  // namespace fsdp::python

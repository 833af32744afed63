#include "support/interpreter.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <string>
#include <string_view>

#include "comm/transport/backend_traits.h"
#include "python/bindings.h"
#include "python/waits.h"
#include "state/checkpoint/background.h"

namespace fsdp::python {
namespace {

bool holds_interpreter() {
  return Py_IsInitialized() != 0 && PyGILState_Check() != 0;
}

class PythonInterpreter final : public detail::Interpreter {
 public:
  explicit PythonInterpreter(py::object is_tracing) : is_tracing_(std::move(is_tracing)) {}

  void block(const std::function<void()>& waits) const override {
    if (holds_interpreter()) {
      const py::gil_scoped_release unlocked;
      waits();
    } else {
      waits();
    }
  }

  [[nodiscard]] Work interruptible(const Work& work, c10d::Backend& backend) const override {
    return work && detail::traits_of_backend(backend.getBackendName()).has_blocking_waits
               ? interruptible_work(work, backend.getBackendOptions()->timeout)
               : work;
  }

  void check_interrupt() const override { check_keyboard_interrupt(); }

  [[nodiscard]] std::string reword(std::string message) const override {
    using Spelling = std::pair<std::string_view, std::string_view>;
    for (const auto& [ours, pythons] :
         {Spelling("an fsdp::", "a fsdp::"), Spelling("fsdp::", "libfsdp."), Spelling("::", ".")}) {
      for (auto at = message.find(ours); at != std::string::npos;
           at = message.find(ours, at + pythons.size())) {
        message.replace(at, ours.size(), pythons);
      }
    }
    return message;
  }

  [[nodiscard]] bool is_python() const override { return true; }

  // Autograd and the engine never hold the interpreter when they ask. A compiler that makes a fake
  // of the handle can't take a gradient of another shape.
  [[nodiscard]] MemberGrad member_grad() const override {
    if (!holds_interpreter()) {
      return MemberGrad::Refused;
    }
    return is_tracing_().cast<bool>() ? MemberGrad::Undefined : MemberGrad::TheShards;
  }

  bool gather_dtensor(at::Tensor& tensor) const override {
    const py::gil_scoped_acquire locked;
    const py::object object = py::cast(tensor);
    if (!py::isinstance(object, py::module_::import("torch.distributed.tensor").attr("DTensor"))) {
      return false;
    }
    tensor = object.attr("full_tensor")().cast<at::Tensor>();
    return true;
  }

  [[nodiscard]] bool is_failing() const override { return failed || Interpreter::is_failing(); }

  std::atomic<bool> failed = false;

 private:
  py::object is_tracing_;
};

}  // namespace

void bind_interpreter(py::module_& module) {
  // Returns what to call before the interpreter ends.
  module.def("register_interpreter", [](py::object is_tracing) {
    auto* const interpreter = new PythonInterpreter(std::move(is_tracing));
    detail::set_interpreter(*interpreter);
    return py::cpp_function(
        [interpreter](bool failed) {
          interpreter->failed = failed;
          if (!failed) {
            detail::wait_for_background();
          }
        },
        Unlocked());
  });
}

}  // namespace fsdp::python

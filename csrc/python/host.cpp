#include "support/host.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <string>
#include <vector>

#include "python/bindings.h"
#include "python/waits.h"
#include "state/checkpoint/background.h"

namespace fsdp::python {
namespace {

bool holds_interpreter() {
  return Py_IsInitialized() != 0 && PyGILState_Check() != 0;
}

class PythonHost final : public detail::Host {
 public:
  using Wordings = std::vector<std::pair<std::string, std::string>>;

  PythonHost(Wordings wordings, py::object is_tracing)
      : wordings_(std::move(wordings)), is_tracing_(std::move(is_tracing)) {}

  void block(const std::function<void()>& waits) const override {
    if (holds_interpreter()) {
      const py::gil_scoped_release unlocked;
      waits();
    } else {
      waits();
    }
  }

  [[nodiscard]] Work interruptible(const Work& work, c10d::Backend& backend) const override {
    return work && backend.getBackendName() == "gloo"
               ? interruptible_work(work, backend.getBackendOptions()->timeout)
               : work;
  }

  void check_interrupt() const override { check_keyboard_interrupt(); }

  [[nodiscard]] std::string reword(std::string message) const override {
    for (const auto& [ours, pythons] : wordings_) {
      for (auto at = message.find(ours); at != std::string::npos;
           at = message.find(ours, at + pythons.size())) {
        message.replace(at, ours.size(), pythons);
      }
    }
    return message;
  }

  [[nodiscard]] bool has_module_hooks() const override { return true; }

  // Autograd and the engine never hold the interpreter when they ask. A compiler that makes a fake
  // of the handle can't take a gradient of another shape.
  [[nodiscard]] MemberGrad member_grad() const override {
    if (!holds_interpreter()) {
      return MemberGrad::Refused;
    }
    return is_tracing_().cast<bool>() ? MemberGrad::Undefined : MemberGrad::TheShards;
  }

  [[nodiscard]] bool is_failing() const override { return failed || Host::is_failing(); }

  std::atomic<bool> failed = false;

 private:
  Wordings wordings_;
  py::object is_tracing_;
};

}  // namespace

void bind_host(py::module_& module) {
  // Returns what to call before the interpreter ends.
  module.def("become_host", [](PythonHost::Wordings wordings, py::object is_tracing) {
    auto* const host = new PythonHost(std::move(wordings), std::move(is_tracing));
    detail::set_host(*host);
    return py::cpp_function(
        [host](bool failed) {
          host->failed = failed;
          if (!failed) {
            detail::wait_for_background();
          }
        },
        Unlocked());
  });
}

}  // namespace fsdp::python

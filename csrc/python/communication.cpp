// Collectives and comm hooks.

#include <fsdp/collectives.h>
#include <fsdp/default_comm_hooks.h>
#include <fsdp/sharded_module.h>

#include "python/bindings.h"
#include "support/fail.h"

namespace fsdp::python {
namespace {

// Python can keep both of these longer than C++ could.
struct Bucket {
  std::shared_ptr<GradBucket*> live;

  [[nodiscard]] GradBucket& get() const {
    if (*live == nullptr) {
      detail::fail("a comm hook's bucket was used after its reduction had ended");
    }
    return **live;
  }
};

struct Future {
  std::optional<GradFuture> future;
  std::optional<Bucket> source = std::nullopt;

  GradFuture take() {
    if (!future) {
      detail::fail("a GradFuture was used twice");
    }
    if (source) {
      static_cast<void>(source->get());
    }
    GradFuture taken = std::move(*future);
    future.reset();
    return taken;
  }
};

// A Python exception needs the interpreter even to be dropped, so only its text goes on.
template <typename Function>
auto in_python(const Function& function) {
  const py::gil_scoped_acquire locked;
  try {
    return function();
  } catch (const py::error_already_set& error) {
    throw UsageError(error.what());
  }
}

at::Tensor tensor_from_hook(const py::object& result) {
  if (!THPVariable_Check(result.ptr())) {
    detail::fail("expected a tensor, and got {}", std::string(py::repr(py::type::of(result))));
  }
  return result.cast<at::Tensor>();
}

CommHook hook_of(py::object function) {
  return [function = share(std::move(function))](GradBucket& bucket) {
    const auto live = std::make_shared<GradBucket*>(&bucket);
    const std::shared_ptr<void> ends(nullptr, [live](void*) { *live = nullptr; });
    GradFuture future = in_python([&] {
      const py::object result = (*function)(Bucket{live});
      return py::isinstance<Future>(result) ? result.cast<Future&>().take()
                                            : GradFuture(tensor_from_hook(result));
    });
    return std::move(future).then([ends](const at::Tensor& piece) { return piece; });
  };
}

template <GradFuture (GradBucket::*kCollective)(const at::Tensor&)>
Future on_bucket(const Bucket& bucket, const at::Tensor& tensor) {
  return {(bucket.get().*kCollective)(tensor), bucket};
}

template <GradFuture (*kHook)(GradBucket&)>
Future stock_hook(const Bucket& bucket) {
  return {kHook(bucket.get()), bucket};
}

void bind_comm_hooks(py::module_& module) {
  py::class_<Future>(module, "GradFuture", "A tensor that may still be on its way.")
      .def(py::init([](py::function finish) {
        return Future{GradFuture([finish = share(std::move(finish))] {
          return in_python([&] { return tensor_from_hook((*finish)()); });
        })};
      }))
      .def(
          "wait", [](Future& self) { return self.take().wait(); }, Unlocked())
      .def("then", [](Future& self, py::function next) {
        return Future{self.take().then([next = share(std::move(next))](const at::Tensor& tensor) {
                        return in_python([&] { return tensor_from_hook((*next)(tensor)); });
                      }),
                      self.source};
      });
  py::class_<Bucket>(module, "GradBucket", "A unit's gradients of one dtype on one rank.")
      .def("gradient", [](const Bucket& self) { return self.get().gradient(); })
      .def("unit", [](const Bucket& self) { return self.get().unit(); })
      .def("index", [](const Bucket& self) { return self.get().index(); })
      .def("world_size", [](const Bucket& self) { return self.get().world_size(); })
      .def("own_piece",
           [](const Bucket& self, const at::Tensor& flat) { return self.get().own_piece(flat); })
      .def("reduce_scatter", on_bucket<&GradBucket::reduce_scatter>, Unlocked())
      .def("all_reduce", on_bucket<&GradBucket::all_reduce>, Unlocked())
      .def("all_reduce_max", on_bucket<&GradBucket::all_reduce_max>, Unlocked());
  namespace stock = default_comm_hooks;
  module.def("reduce_scatter_hook", stock_hook<stock::reduce_scatter_hook>, Unlocked());
  module.def("all_reduce_hook", stock_hook<stock::all_reduce_hook>, Unlocked());
  module.def("fp16_compress_hook", stock_hook<stock::fp16_compress_hook>, Unlocked());
  module.def("bf16_compress_hook", stock_hook<stock::bf16_compress_hook>, Unlocked());
  module.def("register_comm_hook",
             [](const ShardedModule& controls, const py::object& function, bool recurse) {
               const CommHook hook = function.is_none() ? CommHook() : hook_of(function);
               const py::gil_scoped_release unlocked;
               controls.register_comm_hook(hook, recurse);
             });
}

}  // namespace

void bind_communication(py::module_& module) {
  using collectives::ReduceOp;
  py::enum_<ReduceOp>(module, "ReduceOp", py::module_local())
      .value("SUM", ReduceOp::Sum)
      .value("MEAN", ReduceOp::Mean)
      .value("MIN", ReduceOp::Min)
      .value("MAX", ReduceOp::Max);
  module.def("all_reduce", collectives::all_reduce, Unlocked());
  module.def("all_gather", collectives::all_gather, Unlocked());
  module.def("reduce_scatter", collectives::reduce_scatter, Unlocked());
  module.def("broadcast", collectives::broadcast, Unlocked());
  module.def("wait", collectives::wait, Unlocked());
  module.def("barrier", collectives::barrier, Unlocked());
  bind_comm_hooks(module);
}

}  // namespace fsdp::python

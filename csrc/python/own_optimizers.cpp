// The steps of our optimizers, stepping in backward, and codecs.

#include <fsdp/codec.h>

#include "api/stepping_scope.h"
#include "optim/steps.h"
#include "param/managed.h"
#include "python/bindings.h"
#include "support/fail.h"

namespace fsdp::python {
namespace {

// The number of steps so far, and the tensors.
using StepState = std::pair<std::int64_t, std::array<std::optional<at::Tensor>, 3>>;

template <typename Options>
std::vector<StepState> step_with(const std::vector<at::Tensor>& parameters,
                                 std::vector<StepState> states, const py::dict& group) {
  Options options;
  for (const auto& [name, field] : options.fields()) {
    std::visit(
        [&]<typename Type>(Type* value) { *value = group[name.c_str()].template cast<Type>(); },
        field);
  }
  const py::gil_scoped_release unlocked;
  std::vector<detail::OwnState> own(parameters.size());
  std::vector<detail::StepEntry> entries;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    own[i].step = states.at(i).first;
    std::ranges::transform(states[i].second, own[i].tensors.begin(),
                           [](const auto& tensor) { return tensor.value_or(at::Tensor()); });
    entries.push_back({parameters[i], &own[i]});
  }
  detail::take_step(entries, options);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    states[i].first = own[i].step;
    std::ranges::copy(own[i].tensors, states[i].second.begin());  // An undefined one becomes None.
  }
  return states;
}

class PythonCodec final : public Codec {
 public:
  explicit PythonCodec(py::object codec)
      : codec_(share(std::move(codec))), name_(codec_->attr("name")().cast<std::string>()) {}

  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] std::int64_t row_bytes(std::int64_t width) const override {
    return call<std::int64_t>("row_bytes", width);
  }
  [[nodiscard]] at::Tensor encode(const at::Tensor& rows) const override {
    return call<at::Tensor>("encode", rows);
  }
  void decode(const at::Tensor& bytes, const at::Tensor& rows) const override {
    call<void>("decode", bytes, rows);
  }

 private:
  // A Python exception needs the interpreter even to be dropped, so only its text goes on.
  template <typename Result, typename... Args>
  Result call(const char* method, const Args&... args) const {  // NOLINT(*-use-nodiscard)
    const py::gil_scoped_acquire locked;
    try {
      return codec_->attr(method)(args...).template cast<Result>();
    } catch (const std::exception& error) {
      detail::fail("the codec {} failed in {}: {}", name_, method, error.what());
    }
  }

  Shared codec_;
  std::string name_;
};

}  // namespace

void bind_own_optimizers(py::module_& module) {
  module.def("step_adamw_8bit", step_with<fsdp::optim::AdamW8bitOptions>);
  module.def("step_muon", step_with<fsdp::optim::MuonOptions>);
  module.def("step_adafactor", step_with<fsdp::optim::AdafactorOptions>);

  using Stepping = Scope<detail::SteppingScope>;
  py::class_<Stepping>(module, "SteppingScope")
      .def(py::init(
          [](const Node& node, const std::vector<at::Tensor>& parameters, py::object step) {
            const auto callback = [held = share(std::move(step))](const detail::Tensors& shards) {
              const py::gil_scoped_acquire locked;
              (*held)(shards);
            };
            const py::gil_scoped_release unlocked;
            return std::make_unique<Stepping>(*node.module, parameters, callback);
          }))
      .def("close", &Stepping::close, Unlocked());

  py::class_<NativeCodec>(module, "Codec")
      .def(py::init([](py::object codec) {
        return NativeCodec{std::make_shared<PythonCodec>(std::move(codec))};
      }))
      .def("name", [](const NativeCodec& self) { return self.codec->name(); })
      .def("row_bytes",
           [](const NativeCodec& self, std::int64_t width) { return self.codec->row_bytes(width); })
      .def("encode",
           [](const NativeCodec& self, const at::Tensor& rows) { return self.codec->encode(rows); })
      .def("decode", [](const NativeCodec& self, const at::Tensor& bytes, const at::Tensor& rows) {
        self.codec->decode(bytes, rows);
      });
  for (const auto& [name, make] :
       {std::pair("int8_codec", &codecs::int8), std::pair("fp8_codec", &codecs::fp8),
        std::pair("nf4_codec", &codecs::nf4)}) {
    module.def(name, [make](std::int64_t block) { return NativeCodec{make(block)}; });
  }
  module.def("is_encoded", [](const at::Tensor& tensor) {
    const detail::Managed* const managed = detail::find_parameter(tensor);
    return managed != nullptr && managed->parameter().decoded;
  });
}

}  // namespace fsdp::python

#include "device/kernels.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/resize_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "compat/dispatch.h"
#include "compat/storage.h"
#include "device/allocator.h"
#include "device/checker.h"
#include "device/generator.h"
#include "device/runtime.h"
#include "dispatch/call/op_traits.h"
#include "dispatch/call/trapped_call.h"

namespace fsdp::sim {
namespace {

constexpr c10::DispatchKey kKey = c10::DispatchKey::PrivateUse1;

// No backend uses this key, and it lies just below the engine's trap. So it sees the host's
// operators once the engine has made its waits.
constexpr c10::DispatchKey kHostKey = c10::DispatchKey::AutocastXLA;

std::function<void()>& interruption() {
  static std::function<void()> work;
  return work;
}

// A handle, or the rows of a shard or a gradient, whose storage borrows the engine's memory.
bool is_the_engines(const at::Tensor& tensor) {
  return compat::is_keyed(tensor) || (tensor.has_storage() && !tensor.storage().resizable());
}

// The CPU's operators inside a kernel are nothing that the program's modes should see.
struct InsideKernel {
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_modes{c10::autocast_dispatch_keyset.add(compat::kTrapKey)};
};

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool is_sim(const at::Tensor& tensor) {
  return tensor.device().type() == kType;
}

// Replaces each tensor in the value, which may be a list that the caller still holds.
void map_tensors(c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& function) {
  const c10::IValue before = value;
  if (value.isList()) {
    value = value.toList().copy();
  }
  detail::for_each_tensor(before, [&](const at::Tensor& tensor, int position) {
    if (position < 0) {
      value = function(tensor);
    } else {
      value.toList().set(position, function(tensor));
    }
  });
}

// One operator, run by the CPU's kernel on aliases of its operands.
class Kernel {
 public:
  Kernel(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(&op),
        stack_(&stack),
        takes_indices_(name().starts_with("aten::index") ||
                       name().starts_with("aten::_index_put")) {
    const std::vector<c10::Argument>& formals = op.schema().arguments();
    const std::span<c10::IValue> arguments = std::span(stack).last(formals.size());
    for (std::size_t i = 0; i < formals.size(); ++i) {
      take(formals[i], arguments[i]);
    }
  }

  void run() {
    const c10::Stream stream = current_stream(device_.value_or(kType));
    if (uses_the_engine_ && interruption()) {
      std::exchange(interruption(), nullptr)();
    }
    Checker::instance().launch(stream, name(), spans_);
    if (makes_the_host_wait()) {
      Checker::instance().wait_on_host(Checker::instance().record(stream), name());
    }
    const InsideKernel inside;
    const auto call = [&] {
      op_->redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack_);
    };
    if (op_->hasTag(at::Tag::nondeterministic_seeded)) {
      draw_from(generator_.value_or(default_generator(stream.device_index())), call);
    } else {
      call();
    }
    follow_resized_outputs(stream);
    for (c10::IValue& result : std::span(*stack_).last(op_->schema().returns().size())) {
      map_tensors(result, [&](const at::Tensor& tensor) { return result_for(tensor, stream); });
    }
  }

 private:
  struct Operand {
    at::Tensor tensor;
    at::Tensor alias;
  };

  [[nodiscard]] const std::string& name() const { return op_->schema().name(); }

  void take(const c10::Argument& formal, c10::IValue& argument) {
    if (argument.isDevice()) {
      expect_on(
          current_stream(std::exchange(argument, c10::Device(c10::kCPU)).toDevice()).device());
    } else if (argument.isGenerator()) {
      generator_ = std::exchange(argument, {}).toGenerator();
    }
    map_tensors(argument, [&](const at::Tensor& tensor) {
      const bool is_index = takes_indices_ && formal.name() == "indices";
      has_slow_index_ |= is_index && (tensor.scalar_type() == at::kBool || tensor.is_cpu());
      if (tensor.is_cpu() && (is_index || (tensor.dim() == 0 && !is_written(formal)))) {
        return tensor;
      }
      expect_on(tensor.device());
      if (!is_sim(tensor)) {
        return tensor;
      }
      uses_the_engine_ |= is_the_engines(tensor);
      spans_.push_back(span_of(tensor, is_written(formal)));
      const auto known = std::ranges::find_if(
          operands_, [&](const Operand& operand) { return operand.tensor.is_same(tensor); });
      return known != operands_.end()
                 ? known->alias
                 : operands_.emplace_back(Operand{tensor, host_alias(tensor)}).alias;
    });
  }

  void expect_on(c10::Device device) {
    TORCH_CHECK(device == device_.value_or(device), name(),
                ": Expected all tensors to be on the same device, but found at least two devices, ",
                device_.value_or(device), " and ", device, "!");
    device_ = device;
  }

  [[nodiscard]] bool makes_the_host_wait() const {
    return takes_indices_ ? has_slow_index_
                          : op_->hasTag(at::Tag::data_dependent_output) ||
                                op_->hasTag(at::Tag::dynamic_output_shape);
  }

  void fill(const at::Tensor& tensor, const at::Tensor& values, c10::Stream stream) const {
    const Span span = span_of(tensor, /*written=*/true);
    if (span.begin != span.end) {
      Checker::instance().launch(stream, name(), std::array{span});
      std::memmove(host_alias(tensor).data_ptr(), values.const_data_ptr(), span.end - span.begin);
    }
  }

  void follow_resized_outputs(c10::Stream stream) const {
    for (const auto& [tensor, alias] : operands_) {
      if (tensor.sizes() != alias.sizes()) {
        tensor.resize_(alias.sizes());
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides());
        fill(tensor, alias, stream);
      }
    }
  }

  [[nodiscard]] at::Tensor result_for(const at::Tensor& values, c10::Stream stream) const {
    for (const auto& [tensor, alias] : operands_) {
      if (alias.is_same(values)) {
        return tensor;
      }
    }
    if (values.layout() != at::kStrided) {
      return values.to(stream.device());
    }
    const at::Tensor resolved = values.resolve_conj().resolve_neg();
    at::Tensor result = at::empty_strided(resolved.sizes(), resolved.strides(),
                                          resolved.options().device(stream.device()));
    fill(result, resolved, stream);
    return result;
  }

  const c10::OperatorHandle* op_;
  torch::jit::Stack* stack_;
  bool takes_indices_;
  bool has_slow_index_ = false;
  bool uses_the_engine_ = false;
  std::optional<c10::Device> device_;
  std::optional<at::Generator> generator_;
  std::vector<Operand> operands_;
  std::vector<Span> spans_;
};

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& returns = op.schema().returns();
  const bool is_view =
      !returns.empty() && returns[0].alias_info() != nullptr && !returns[0].alias_info()->isWrite();
  if (is_view || op.schema().name() == "aten::set_" || op.schema().name() == "aten::is_set_to") {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);  // It reads no memory.
  } else {
    Kernel(op, *stack).run();
  }
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard on(device.value_or(kType));
  return at::detail::empty_generic(sizes, &device_allocator(), c10::DispatchKeySet(kKey),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<c10::Device> device, std::optional<bool> /*pinned*/) {
  const c10::DeviceGuard on(device.value_or(kType));
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(),
                                           c10::DispatchKeySet(kKey), c10::dtype_or_default(dtype));
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  const std::size_t bytes =
      at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), self.storage_offset());
  if (self.sizes() != sizes && bytes > self.storage().nbytes()) {
    resize_storage(self.storage(), bytes);
  }
  return at::native::resize_(self, sizes, format);
}

// A copy is asynchronous only from or to pinned memory. From other host memory the source is staged
// at once, and to other host memory the host waits.
at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  const c10::Stream stream = current_stream((is_sim(source) ? source : target).device());
  const std::array spans{span_of(source, /*written=*/false), span_of(target, /*written=*/true)};
  Checker& checker = Checker::instance();
  if (interruption() && (is_the_engines(source) || is_the_engines(target))) {
    std::exchange(interruption(), nullptr)();
  }
  const bool between_devices = is_sim(target) && target.device() != stream.device();
  if (between_devices) {
    checker.wait(stream, checker.record(current_stream(target.device())));
  }
  checker.launch(stream, "aten::copy_", spans);
  if (between_devices) {
    checker.wait(current_stream(target.device()), checker.record(stream));
  }
  const bool is_pageable = target.is_cpu() && !checker.is_pinned(spans[1].begin);
  if ((source.is_cpu() || target.is_cpu()) && target.numel() > 0 &&
      (!non_blocking || is_pageable)) {
    checker.wait_on_host(checker.record(stream), "a copy between host and device");
  }
  const InsideKernel inside;
  (is_sim(target) ? host_alias(target) : target.tensor_data())
      .copy_(is_sim(source) ? host_alias(source) : source);
  return target;
}

void record_stream(at::Tensor& self, c10::Stream stream) {
  device_allocator().recordStream(self.storage().data_ptr(), stream);
}

void log_on_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 torch::jit::Stack* stack) {
  using detail::OpKind;
  const detail::OpTraits& traits = detail::traits_of(op);
  if (keys.highestBackendKey() == c10::BackendComponent::CPUBit && traits.kind != OpKind::View &&
      traits.kind != OpKind::Metadata && traits.kind != OpKind::Composite &&
      traits.kind != OpKind::Like && traits.kind != OpKind::Rebind &&
      traits.kind != OpKind::Allocation && traits.kind != OpKind::Repack) {
    std::vector<Span> spans;
    const auto arguments = torch::jit::last(*stack, traits.access.size());
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      detail::for_each_tensor(arguments[i], [&](const at::Tensor& tensor, int /*position*/) {
        if (traits.access[i] != detail::Access::None && !compat::is_absent(tensor)) {
          spans.push_back(span_of(tensor, traits.access[i] == detail::Access::Write));
        }
      });
    }
    Checker::instance().run_on_host(op.schema().name(), spans);
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kHostKey), stack);
}

}  // namespace

void before_next_kernel(std::function<void()> work) {
  interruption() = std::move(work);
}

WatchHost::WatchHost() {
  if (is_installed()) {
    c10::impl::tls_set_dispatch_key_included(kHostKey, true);
    c10::impl::tls_set_dispatch_key_excluded(kHostKey, false);
  }
}

torch::Library* library(const char* space, c10::DispatchKey key) {
  return new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void take_over_kernels(c10::DispatchKey model, c10::DispatchKey key, torch::CppFunction (*make)()) {
  torch::Library& aten = *library("aten", key);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && op->hasKernelForDispatchKey(model) &&
        !op->hasKernelForDispatchKey(key)) {
      aten.impl(c10::toString(name).c_str(), make());
    }
  }
}

void register_kernels() {
  const auto on_the_cpu = [] { return torch::CppFunction::makeFromBoxedFunction<&run_kernel>(); };
  library("_", kHostKey)->fallback(torch::CppFunction::makeFromBoxedFunction<&log_on_host>());
  library("_", kKey)->fallback(on_the_cpu());

  torch::Library& aten = *library("aten", kKey);
  aten.impl("empty.memory_format", &empty);
  aten.impl("empty_strided", &empty_strided);
  aten.impl("resize_", &resize);
  aten.impl("_copy_from", &copy_from);
  aten.impl("record_stream", &record_stream);
  for (const c10::DispatchKey key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    library("aten", key)->impl("_copy_from", torch::CppFunction::makeFallthrough());
  }
  aten.impl("convolution", on_the_cpu());
  aten.impl("convolution_backward", on_the_cpu());
  take_over_kernels(c10::DispatchKey::CPU, kKey, on_the_cpu);
}

}  // namespace fsdp::sim

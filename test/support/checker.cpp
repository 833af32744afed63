#include "support/checker.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <torch/library.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "compat/dispatch.h"
#include "runtime/op_traits.h"

namespace fsdp::test {
namespace {

// No backend uses this key, and it lies just below the engine's trap. So it sees every operator,
// with its handles bound.
constexpr c10::DispatchKey kLogKey = c10::DispatchKey::AutocastXLA;

thread_local int thread_stream = 0;

void collect(const c10::IValue& argument, Checker::Tensors& tensors) {
  for (const c10::IValue& value :
       argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
    if (value.isTensor() && value.toTensor().defined()) {
      tensors.push_back(value.toTensor());
    }
  }
}

void log_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  const detail::OpTraits& traits = detail::traits_of(op);
  Checker& checker = *Checker::instance();
  if (traits.kind != detail::OpKind::Metadata && traits.kind != detail::OpKind::View &&
      traits.kind != detail::OpKind::Composite) {
    Checker::Tensors reads;
    Checker::Tensors writes;
    const auto arguments = torch::jit::last(*stack, traits.access.size());
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (traits.access[i] != detail::Access::None) {
        collect(arguments[i], traits.access[i] == detail::Access::Write ? writes : reads);
      }
    }
    if (checker.before_next_operator && (std::ranges::any_of(reads, compat::is_keyed) ||
                                         std::ranges::any_of(writes, compat::is_keyed))) {
      std::exchange(checker.before_next_operator, nullptr)();
    }
    checker.launch(thread_stream, op.schema().name(), reads, writes, /*collective=*/false);
    if (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape)) {
      checker.host_waits(op.schema().name());
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kLogKey), stack);
}

// Empty for a tensor with no memory of its own to touch.
std::pair<const char*, const char*> span_of(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.numel() == 0) {
    return {};
  }
  const auto* const base = static_cast<const char*>(
      tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
  std::int64_t last = tensor.storage_offset();
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return base == nullptr ? std::pair(base, base)
                         : std::pair(base + (tensor.storage_offset() * tensor.element_size()),
                                     base + ((last + 1) * tensor.element_size()));
}

void merge(Checker::Clock& into, const Checker::Clock& other) {
  // Unoptimized, the standard algorithms would take most of the checker's time here.
  const std::uint64_t* theirs = other.data();
  for (std::uint64_t& ours : into) {
    ours = *theirs > ours ? *theirs : ours;  // NOLINT(readability-use-std-min-max)
    ++theirs;
  }
}

class CheckedMark final : public detail::Mark {
 public:
  explicit CheckedMark(const Checker::Clock& event) : event_(event) {}

  void wait() override { Checker::instance()->wait_for(event_); }
  void wait_on_host() override { Checker::instance()->wait_on_host(event_); }

 private:
  Checker::Clock event_;
};

}  // namespace

Checker::On::On(int stream) : before_(std::exchange(thread_stream, stream)) {
  c10::impl::tls_set_dispatch_key_included(kLogKey, true);
  c10::impl::tls_set_dispatch_key_excluded(kLogKey, false);
}

Checker::On::~On() {
  thread_stream = before_;
}

Checker::Unlogged::Unlogged() : guard_(kLogKey) {}

const std::shared_ptr<Checker>& Checker::instance() {
  struct Installed {
    torch::Library library{torch::Library::IMPL, "_", kLogKey, __FILE__, __LINE__};
    std::shared_ptr<Checker> checker = std::make_shared<Checker>();
    Installed() { library.fallback(torch::CppFunction::makeFromBoxedFunction<&log_operator>()); }
  };
  static const auto* const installed = new Installed;  // Tensors outlive statics.
  return installed->checker;
}

int Checker::current_stream() {
  return thread_stream;
}

c10::Stream Checker::current() {
  return c10::Stream(c10::Stream::UNSAFE, c10::kCPU, thread_stream);
}

void Checker::wait(c10::Stream waiter, c10::Stream other) {
  wait(static_cast<int>(waiter.id()), static_cast<int>(other.id()));
}

void Checker::wait(int waiter, int other) {
  const std::scoped_lock lock(mutex_);
  merge(clocks_.at(waiter), clocks_.at(other));
}

void Checker::wait_for(const Clock& event) {
  const std::scoped_lock lock(mutex_);
  merge(clocks_.at(thread_stream), event);
}

void Checker::wait_on_host(const Clock& event) {
  host_waits("a copy");
  const std::scoped_lock lock(mutex_);
  merge(clocks_.at(kHost), event);
}

c10::Stream Checker::copy_stream(detail::Direction direction) {
  return c10::Stream(c10::Stream::UNSAFE, c10::kCPU,
                     kFirstCopyStream + static_cast<int>(direction));
}

std::shared_ptr<detail::Mark> Checker::run_on(c10::Stream stream,
                                              const std::function<void()>& work) {
  const On on(static_cast<int>(stream.id()));
  work();
  return std::make_shared<CheckedMark>(launch(thread_stream, "an event", {}, {}, false));
}

at::Tensor Checker::host_bytes(std::int64_t count, bool /*pinned*/) {
  at::Tensor bytes = at::empty({count}, at::kByte);
  const std::scoped_lock lock(mutex_);
  if (count > 0) {
    Allocation& allocation = allocations_.at(static_cast<const char*>(bytes.data_ptr()));
    allocation.on_host = true;
    allocation.stream = kHost;
  }
  return bytes;
}

Checker::Clock Checker::launch(int stream, const std::string& name, const Tensors& reads,
                               const Tensors& writes, bool collective) {
  const std::scoped_lock lock(mutex_);
  ++clocks_.at(kHost).at(kHost);
  merge(clocks_.at(stream), clocks_.at(kHost));  // The host has done all that came before.
  ++clocks_.at(stream).at(stream);
  for (const bool write : {false, true}) {
    for (const at::Tensor& tensor : write ? writes : reads) {
      const auto [begin, end] = span_of(tensor);
      const auto after = allocations_.upper_bound(begin);
      const auto found = after == allocations_.begin() ? allocations_.end() : std::prev(after);
      if (begin != end && found != allocations_.end() &&
          begin < found->first + found->second.bytes) {
        found->second.engines |= collective || compat::is_keyed(tensor);
        const int by = found->second.on_host && stream < kFirstCopyStream ? kHost : stream;
        log(found->second, {begin, end, write, by, clocks_.at(by).at(by), name});
        if (collective && found->second.on_host) {
          fault(name + " was given host memory");
        }
      }
    }
  }
  return clocks_.at(stream);
}

void Checker::log(Allocation& allocation, const Access& access) {
  const auto is_earlier = [&](const Access& other) {
    return other.time <= clocks_.at(access.stream).at(other.stream);
  };
  for (const Access& other : allocation.accesses) {
    if (other.begin < access.end && access.begin < other.end && (other.write || access.write) &&
        !is_earlier(other)) {
      fault(fmt::format("unordered: {} {} on stream {}, and {} {} on stream {}", other.name,
                        other.write ? "writes" : "reads", other.stream, access.name,
                        access.write ? "writes" : "reads", access.stream));
    }
  }
  // Whatever is ordered after this access is also after those that it covers.
  std::erase_if(allocation.accesses, [&](const Access& other) {
    return access.begin <= other.begin && other.end <= access.end &&
           (access.write || !other.write) && is_earlier(other);
  });
  allocation.accesses.push_back(access);
}

void Checker::allocated(const void* data, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  allocations_[static_cast<const char*>(data)] = {bytes, thread_stream, false, {}};
}

void Checker::freed(const void* data) {
  const std::scoped_lock lock(mutex_);
  const auto entry = allocations_.extract(static_cast<const char*>(data));
  if (!entry.empty() && entry.mapped().engines) {
    Allocation& allocation = entry.mapped();
    merge(clocks_.at(allocation.stream), clocks_.at(kHost));
    log(allocation,
        {entry.key(), entry.key() + allocation.bytes, true, allocation.stream, 0, "a free"});
  }
}

void Checker::forbid_host_waits(bool forbid) {
  const std::scoped_lock lock(mutex_);
  host_waits_forbidden_ = forbid;
}

void Checker::host_waits(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (host_waits_forbidden_) {
    fault("the host waits for the device in " + name);
  }
}

void Checker::fault(const std::string& text) {
  if (faults_.empty()) {  // At once, in case the race goes on to crash the process.
    std::cerr << "checker: " + text + "\n";
  }
  faults_.push_back(text);
}

std::vector<std::string> Checker::take_faults() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(faults_, {});
}

}  // namespace fsdp::test

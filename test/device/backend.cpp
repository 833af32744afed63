#include "device/backend.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/thread_pool.h>
#include <c10/util/env.h>
#include <fsdp/annotations.h>

#include <atomic>
#include <cstring>
#include <iostream>
#include <random>
#include <thread>
#include <utility>

#include "comm/health/address.h"
#include "compat/dispatch.h"
#include "device/allocator.h"
#include "device/checker.h"
#include "device/runtime.h"

namespace fsdp::sim {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

constexpr c10::StreamId kFirstBackendStream = 1000;

std::atomic<int> open_count = 0;  // NOLINT(*-avoid-non-const-global-variables)

const char* address(const at::Tensor& tensor) {
  return static_cast<const char*>(tensor.const_data_ptr());
}

bool lie_apart(const at::Tensor& a, const at::Tensor& b) {
  return address(a) >= address(b) + b.nbytes() || address(b) >= address(a) + a.nbytes();
}

class Work final : public c10d::Work {
 public:
  Work(c10::Stream stream, Clock end, Tensors outputs, Tensors stash)
      : stream_(stream),
        issued_on_(current_stream(stream.device())),
        kernels_before_(Checker::instance().kernels_on(issued_on_)),
        end_(std::move(end)),
        outputs_(std::move(outputs)),
        stash_(std::move(stash)) {}

  // The group keeps the tensors of a collective that nobody waits for until it has ended.
  ~Work() override {
    for (const at::Tensor& tensor : stash_) {
      device_allocator().recordStream(tensor.storage().data_ptr(), stream_);
    }
  }
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

  bool wait(std::chrono::milliseconds timeout) override {
    Checker& checker = Checker::instance();
    if (timeout != kNoTimeout) {
      checker.wait_on_host(end_, "Work::wait with a timeout");
    }
    if (!stash_.empty() && checker.kernels_on(issued_on_) == kernels_before_) {
      checker.count_exposed_collective();
    }
    checker.wait(current_stream(stream_.device()), end_);
    stash_.clear();
    return true;
  }

  bool isCompleted() override { return Checker::instance().has_happened(end_); }
  Tensors result() override { return outputs_; }

 private:
  c10::Stream stream_;
  c10::Stream issued_on_;
  std::int64_t kernels_before_;
  Clock end_;
  Tensors outputs_;
  Tensors stash_;
};

class Backend final : public c10d::Backend {
 public:
  explicit Backend(const compat::GroupSpec& spec)
      : c10d::Backend(spec.rank, spec.size),
        store_(spec.store),
        options_(c10::make_intrusive<Options>(getBackendName(), spec.timeout)),
        gloo_(compat::create_gloo(spec, detail::kLoopback)),
        random_(spec.rank),
        is_libfsdps_(spec.name.starts_with("libfsdp")) {
    open_count += is_libfsdps_ ? 1 : 0;
  }

  ~Backend() override {
    if (!is_closed_ && is_libfsdps_) {
      Checker::instance().fault("a group was destroyed without shutdown() or abort()");
    }
    if (!is_shut_down_) {
      Backend::abort();
    }
  }
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  // NOLINTNEXTLINE(readability-const-return-type): as the base has it.
  [[nodiscard]] const std::string getBackendName() const override { return "nccl_sim"; }
  [[nodiscard]] bool supportsCoalescing() const override { return true; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }

  bool supportsTensorAlloc(c10::DeviceIndex /*device*/) override { return true; }

  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    at::Tensor tensor = at::empty({size}, options);
    Checker::instance().count_registered(static_cast<std::int64_t>(tensor.nbytes()));
    return tensor;
  }

  void eagerConnectSingleDevice(at::Device device) override {
    TORCH_CHECK(device.type() == kType && device.has_index(),
                "a group needs a device with an index, and got ", device);
    if (stream_) {
      TORCH_CHECK(stream_->device() == device, "Tensor found on device ", device,
                  " but backend constrained to ", stream_->device());
      return;
    }
    const std::string place = c10::utils::get_env("NCCL_HOSTID").value_or("") + device.str();
    store_->set(c10::str("place/", getRank()), place);
    for (int peer = 0; peer < getSize(); ++peer) {
      TORCH_CHECK_WITH(DistBackendError,
                       peer == getRank() || store_->get_to_str(c10::str("place/", peer)) != place,
                       "Duplicate GPU detected: rank ", getRank(), " and rank ", peer, " both on ",
                       device);
    }
    static std::atomic<c10::StreamId> next = kFirstBackendStream;
    stream_.emplace(c10::Stream::UNSAFE, device, next++);
  }

  void shutdown() override {
    worker_.waitWorkComplete();
    is_shut_down_ = true;
    close();
  }

  void abort() override {
    if (is_shut_down_) {
      std::cerr << "abort() after shutdown() has used freed memory\n";
      std::abort();
    }
    close();
    compat::sever(*gloo_);
    worker_.waitWorkComplete();
  }

  WorkPtr _allgather_base(at::Tensor& full, at::Tensor& piece,
                          const c10d::AllgatherOptions& options) override {
    Tensors fulls{full};
    Tensors pieces{piece};
    return allgather_into_tensor_coalesced(fulls, pieces, options);
  }

  WorkPtr _reduce_scatter_base(at::Tensor& piece, at::Tensor& full,
                               const c10d::ReduceScatterOptions& options) override {
    Tensors fulls{full};
    Tensors pieces{piece};
    return reduce_scatter_tensor_coalesced(pieces, fulls, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& fulls, Tensors& pieces,
                                          const c10d::AllgatherOptions& options) override {
    check_pieces(fulls, pieces);
    return issue("an all-gather", pieces, fulls, options.asyncOp,
                 [this](at::Tensor& in, at::Tensor& out) {
                   at::Tensor copy = in.clone();
                   gloo_->_allgather_base(out, copy)->wait();
                 });
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& pieces, Tensors& fulls,
                                          const c10d::ReduceScatterOptions& options) override {
    check_pieces(fulls, pieces);
    return issue("a reduce-scatter", fulls, pieces, options.asyncOp,
                 [this, op = options.reduceOp.op_](at::Tensor& in, at::Tensor& out) {
                   out.copy_(reduce_on_host(in.clone(), op).view({getSize(), -1})[getRank()]);
                 });
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    TORCH_CHECK(tensors.size() == 1, "Expecting one tensor only but got multiple");
    return issue("an all-reduce", tensors, tensors, options.asyncOp,
                 [this, op = options.reduceOp.op_](at::Tensor& in, at::Tensor& /*out*/) {
                   reduce_on_host(in, op);
                 });
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return issue("a broadcast", tensors, tensors, options.asyncOp,
                 [this, root = options.rootRank](at::Tensor& in, at::Tensor& /*out*/) {
                   Tensors one{in};
                   gloo_->broadcast(one, {.rootRank = root})->wait();
                 });
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_sizes,
                        std::vector<std::int64_t>& input_sizes,
                        const c10d::AllToAllOptions& options) override {
    TORCH_CHECK(lie_apart(input, output), "an all-to-all can't work in place");
    return issue(
        "an all-to-all", {input}, {output}, options.asyncOp,
        [this, output_sizes, input_sizes, width = c10::multiply_integers(input.sizes().slice(1))](
            at::Tensor& in, at::Tensor& out) {
          std::vector<std::int64_t> received = output_sizes;
          std::vector<std::int64_t> sent = input_sizes;
          at::Tensor rows_in = in.view({-1, width});
          at::Tensor rows_out = out.view({-1, width});
          gloo_->alltoall_base(rows_out, rows_in, received, sent)->wait();
        });
  }

  // PyTorch's own checkpoints and DTensors need these three. Each ends before it returns.
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& /*options*/) override {
    at::Tensor piece = inputs.at(0).contiguous().view({-1});
    at::Tensor full = piece.new_empty({getSize() * piece.numel()});
    WorkPtr work = finished(_allgather_base(full, piece, {}));
    for (std::int64_t rank = 0; !outputs.empty() && rank < std::ssize(outputs[0]); ++rank) {
      outputs[0][rank].copy_(
          full.narrow(0, rank * piece.numel(), piece.numel()).view_as(inputs[0]));
    }
    return work;
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& /*options*/) override {
    return allgather(outputs, inputs, {});
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override {
    Tensors all{at::stack(getRank() == options.rootRank ? inputs.at(0)
                                                        : Tensors(getSize(), outputs.at(0)))};
    WorkPtr work = finished(broadcast(all, {.rootRank = options.rootRank}));
    outputs.at(0).copy_(all[0][getRank()]);
    return work;
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return issue("an all-reduce", tensors, tensors, options.asyncOp,
                 [this, op = options.reduceOp.op_](at::Tensor& in, at::Tensor& /*out*/) {
                   reduce_on_host(in, op);
                 });
  }

  WorkPtr barrier(const c10d::BarrierOptions& /*options*/) override {
    Tensors token{at::zeros({1}, stream_ ? stream_->device() : kType)};
    WorkPtr work = finished(allreduce(token, {}));
    current_stream(token[0].device()).synchronize();
    return work;
  }

 private:
  using Run = std::function<void(at::Tensor& in, at::Tensor& out)>;

  static WorkPtr finished(WorkPtr work) {
    if (work) {
      work->wait();
    }
    return work;
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    open_count -= !is_closed_.exchange(true) && is_libfsdps_ ? 1 : 0;
    closed_.notify_all();
  }

  at::Tensor reduce_on_host(const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
    const bool averages = op == c10d::ReduceOp::AVG;
    Tensors one{tensor};
    gloo_->allreduce(one, {.reduceOp = averages ? c10d::ReduceOp::SUM : op})->wait();
    return averages ? tensor.div_(getSize()) : tensor;
  }

  void check_pieces(const Tensors& fulls, const Tensors& pieces) const {
    for (std::size_t i = 0; i < fulls.size(); ++i) {
      const at::Tensor& full = fulls[i];
      const at::Tensor& piece = pieces.at(i);
      TORCH_CHECK(full.dtype() == piece.dtype() && full.dtype() == fulls[0].dtype());
      TORCH_CHECK(full.numel() == piece.numel() * getSize());
      TORCH_CHECK(
          lie_apart(piece, full) || address(piece) == address(full) + (getRank() * piece.nbytes()),
          "an overlap that is not NCCL's in-place form");
      const auto is_aligned = [](const at::Tensor& tensor) {
        return reinterpret_cast<std::uintptr_t>(address(tensor)) % 16 == 0;
      };
      // A piece that a DTensor's placement prescribes may have any length.
      TORCH_CHECK(
          !is_libfsdps_ || (is_aligned(full) && (is_aligned(piece) || !lie_apart(piece, full))),
          "libfsdp should keep NCCL on its fast path, with pieces that start on 16 bytes");
    }
  }

  // The thread that runs the collective must never free anything, so it gets an alias.
  at::Tensor checked_alias(const at::Tensor& tensor) {
    TORCH_CHECK_WITH(DistBackendError, !is_closed_, "NCCL communicator was aborted");
    TORCH_CHECK(tensor.is_contiguous(), "Tensors must be contiguous");
    TORCH_CHECK(!tensor.is_complex() && tensor.scalar_type() != at::kShort,
                "Input tensor data type is not supported for NCCL: ", tensor.scalar_type());
    TORCH_CHECK(!is_libfsdps_ || !annotations::is_managed(tensor),
                "a backend got a tensor that may own a unit, which its thread would then free");
    eagerConnectSingleDevice(tensor.device());
    const compat::PlainScope plain;
    return host_alias(tensor).view({-1});
  }

  WorkPtr issue(const char* name, const Tensors& inputs, const Tensors& outputs, bool is_async,
                const Run& run) {
    std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
    std::vector<Span> spans;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      pairs.emplace_back(checked_alias(inputs[i]), checked_alias(outputs[i]));
      spans.insert(spans.end(), {span_of(inputs[i], false), span_of(outputs[i], true)});
    }
    Checker& checker = Checker::instance();
    const c10::Stream stream = stream_.value();  // NOLINT(*-optional-access): it has connected.
    checker.wait(stream, checker.record(current_stream(stream.device())));
    const Clock end = checker.launch_collective(stream, name, spans);
    worker_.run([=, this, delay = std::chrono::microseconds(random_() % 300)]() mutable {
      Checker::instance().await_start(stream, end);
      for (const auto& [in, out] : pairs) {
        if (lie_apart(in, out) && out.numel() > 0) {
          std::memset(out.data_ptr(), kNanByte, out.nbytes());
        }
      }
      std::this_thread::sleep_for(delay);
      for (auto& [in, out] : pairs) {
        run_or_stall(run, in, out);
      }
      Checker::instance().finish(stream);
    });

    Tensors stash = inputs;
    stash.insert(stash.end(), outputs.begin(), outputs.end());
    WorkPtr work = c10::make_intrusive<Work>(stream, end, outputs, std::move(stash));
    static const bool drops_some = c10::utils::has_env("FSDP_TEST_NULL_WORK");
    if (!is_async || (drops_some && random_() % 8 == 0)) {
      work->wait();
      return {};
    }
    return work;
  }

  void run_or_stall(const Run& run, at::Tensor& in, at::Tensor& out) {
    const auto deadline = std::chrono::steady_clock::now() + options_->timeout;
    try {
      if (!is_closed_) {
        run(in, out);
      }
    } catch (const std::exception& error) {
      std::unique_lock lock(mutex_);
      if (!compat::is_lost_peer(error) ||
          !closed_.wait_until(lock, deadline, [&] { return is_closed_.load(); })) {
        std::cerr << "Watchdog caught a collective that failed or timed out: " << error.what();
        std::abort();
      }
    }
  }

  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<Options> options_;
  compat::Backend gloo_;
  std::mt19937 random_;
  bool is_libfsdps_;
  std::optional<c10::Stream> stream_;
  std::mutex mutex_;
  std::condition_variable closed_;
  std::atomic<bool> is_closed_ = false;
  std::atomic<bool> is_shut_down_ = false;
  c10::ThreadPool worker_{1};
};

}  // namespace

compat::Backend create_backend(const compat::GroupSpec& spec, std::optional<c10::Device> device) {
  compat::Backend group = c10::make_intrusive<Backend>(spec);
  if (device) {
    group->setBoundDeviceId(device);
    group->eagerConnectSingleDevice(*device);
  }
  return group;
}

int open_groups() {
  return open_count;
}

}  // namespace fsdp::sim

#include "comm/shm/backend.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>

#include "comm/shm/staging.h"
#include "compat/backends.h"
#include "compat/dispatch.h"
#include "support/fail.h"

namespace fsdp::shm {
namespace {

using TensorVector = std::vector<at::Tensor>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

char* address_of(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(),
              "shared memory takes only contiguous CPU tensors");
  return static_cast<char*>(tensor.data_ptr());
}

std::int64_t length_of(const at::Tensor& tensor) {
  return static_cast<std::int64_t>(tensor.nbytes());
}

// The collectives that this rank has posted and not completed. Any thread may call.
class Queue {
 public:
  explicit Queue(std::unique_ptr<Ring> ring) : ring_(std::move(ring)), staging_(ring_->arena()) {}

  // A peer may yet work on what is open, so that memory must never be used again.
  ~Queue() {
    if (!open_.empty()) {
      // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): stopping is safer than freeing it.
      static auto* const kept = new std::vector<std::deque<Open>>;
      static std::mutex mutex;
      const std::scoped_lock lock(mutex);
      kept->push_back(std::move(open_));
    }
  }
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  [[nodiscard]] Ring& ring() const { return *ring_; }

  std::int64_t post(const Collective& collective, const at::Tensor& input,
                    const at::Tensor& output) {
    collective.check();
    const std::scoped_lock lock(mutex_);
    complete(completed_ + std::ssize(open_) - Ring::kMaxOpen);
    Open open{.input = input, .output = output};
    Buffers buffers{.input = address_of(input), .output = address_of(output)};
    const bool in_place = buffers.input == buffers.output && length_of(input) == length_of(output);
    if (!ring_->arena().holds(buffers.output)) {
      open.staged_output = staging_.take(length_of(output));
      buffers.output = open.staged_output.get();
    }
    if (!ring_->arena().holds(buffers.input)) {
      if (!in_place) {
        open.staged_input = staging_.take(length_of(input));
      }
      buffers.input = in_place ? buffers.output : open.staged_input.get();
      std::copy_n(address_of(input), length_of(input), buffers.input);
    }
    open_.push_back(std::move(open));
    return ring_->post(collective, buffers);
  }

  // With all before it.
  void complete(std::int64_t number) {
    const std::scoped_lock lock(mutex_);
    while (completed_ <= number) {
      ring_->complete(completed_);
      ++completed_;
      Open open = std::move(open_.front());
      open_.pop_front();
      if (open.staged_output) {
        std::copy_n(open.staged_output.get(), length_of(open.output), address_of(open.output));
      }
      staging_.give_back(std::move(open.staged_input));
      staging_.give_back(std::move(open.staged_output));
    }
  }

 private:
  struct Open {
    at::Tensor input;
    at::Tensor output;
    Arena::Block staged_input{};
    Arena::Block staged_output{};
  };

  detail::InterpreterMutex mutex_;
  std::unique_ptr<Ring> ring_;
  Staging staging_;
  std::deque<Open> open_;
  std::int64_t completed_ = 0;
};

class QueuedWork final : public c10d::Work {
 public:
  QueuedWork(std::shared_ptr<Queue> queue, std::int64_t number)
      : queue_(std::move(queue)), number_(number) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    queue_->complete(number_);
    return true;
  }

  bool isCompleted() override {
    return queue_->ring().is_posted_by_all(number_) && wait(kNoTimeout);
  }

 private:
  std::shared_ptr<Queue> queue_;
  std::int64_t number_;
};

class SharedMemoryBackend final : public c10d::Backend {
 public:
  SharedMemoryBackend(std::unique_ptr<Ring> ring, compat::Backend gloo)
      : Backend(gloo->getRank(), gloo->getSize()),
        queue_(std::make_shared<Queue>(std::move(ring))),
        gloo_(std::move(gloo)) {}

  // NOLINTNEXTLINE(readability-const-return-type): as the base has it.
  [[nodiscard]] const std::string getBackendName() const override { return kName; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }

  bool supportsTensorAlloc(c10::DeviceIndex /*device*/) override { return true; }

  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    const at::ScalarType dtype = options.dtype().toScalarType();
    const auto bytes = size * static_cast<std::int64_t>(c10::elementSize(dtype));
    auto* const block = new Arena::Block(queue_->ring().arena().allocate(bytes));
    c10::DataPtr data(
        block->get(), block, [](void* owner) { delete static_cast<Arena::Block*>(owner); },
        c10::kCPU);
    return compat::tensor_over(
        c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(data)), 0, dtype, {size});
  }

  WorkPointer _allgather_base(at::Tensor& full, at::Tensor& piece,
                              const c10d::AllgatherOptions& /*options*/) override {
    check_piece(full, piece);
    TORCH_CHECK(full.dtype() == piece.dtype(), "an all-gather can't change the dtype");
    return post({.kind = Collective::Kind::AllGather, .count = length_of(piece)}, piece, full);
  }

  WorkPointer _reduce_scatter_base(at::Tensor& piece, at::Tensor& full,
                                   const c10d::ReduceScatterOptions& options) override {
    check_piece(full, piece);
    return post_reduction(Collective::Kind::ReduceScatter, options.reduceOp, full, piece);
  }

  WorkPointer allreduce(TensorVector& tensors, const c10d::AllreduceOptions& options) override {
    return post_reduction(Collective::Kind::AllReduce, options.reduceOp, only(tensors),
                          only(tensors));
  }

  WorkPointer broadcast(TensorVector& tensors, const c10d::BroadcastOptions& options) override {
    TORCH_CHECK(options.rootRank >= 0 && options.rootRank < getSize(), "no such root");
    return post({.kind = Collective::Kind::Broadcast,
                 .count = length_of(only(tensors)),
                 .root = static_cast<int>(options.rootRank)},
                only(tensors), only(tensors));
  }

  WorkPointer send(TensorVector& tensors, int peer, int tag) override {
    return detail::interpreter().interruptible(gloo_->send(tensors, peer, tag), *gloo_);
  }

  WorkPointer recv(TensorVector& tensors, int peer, int tag) override {
    return detail::interpreter().interruptible(gloo_->recv(tensors, peer, tag), *gloo_);
  }

  void abort() override {
    queue_->ring().close();
    compat::sever(*gloo_);
  }

 private:
  static const at::Tensor& only(const TensorVector& tensors) {
    TORCH_CHECK(tensors.size() == 1, "expected one tensor, and got ", tensors.size());
    return tensors.front();
  }

  void check_piece(const at::Tensor& full, const at::Tensor& piece) const {
    TORCH_CHECK(full.numel() == piece.numel() * getSize(), "expected ", getSize(), " pieces of ",
                piece.numel(), " elements, and got ", full.numel());
  }

  WorkPointer post_reduction(Collective::Kind kind, const c10d::ReduceOp& op,
                             const at::Tensor& input, const at::Tensor& output) {
    return post({.kind = kind,
                 .count = output.numel(),
                 .dtype = input.scalar_type(),
                 .output_dtype = output.scalar_type(),
                 .op = op.op_},
                input, output);
  }

  WorkPointer post(const Collective& collective, const at::Tensor& input,
                   const at::Tensor& output) {
    return c10::make_intrusive<QueuedWork>(queue_, queue_->post(collective, input, output));
  }

  std::shared_ptr<Queue> queue_;
  compat::Backend gloo_;
};

}  // namespace

compat::Backend make_backend(std::unique_ptr<Ring> ring, compat::Backend gloo) {
  return c10::make_intrusive<SharedMemoryBackend>(std::move(ring), std::move(gloo));
}

}  // namespace fsdp::shm

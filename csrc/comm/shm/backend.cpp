#include "comm/shm/backend.h"

#include <algorithm>
#include <utility>

#include "comm/shm/runner.h"
#include "compat/backends.h"
#include "compat/dispatch.h"
#include "support/fail.h"

namespace fsdp::shm {
namespace {

using Call = Runner::Call;
using TensorVector = std::vector<at::Tensor>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

class SharedMemoryBackend final : public c10d::Backend {
 public:
  SharedMemoryBackend(const char* name, std::shared_ptr<Runner> runner, compat::Backend gloo)
      : Backend(gloo->getRank(), gloo->getSize()),
        name_(name),
        runner_(std::move(runner)),
        gloo_(std::move(gloo)) {}

  // NOLINTNEXTLINE(readability-const-return-type): as the base has it.
  [[nodiscard]] const std::string getBackendName() const override { return name_; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }

  bool supportsTensorAlloc(c10::DeviceIndex /*device*/) override { return true; }

  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    const at::ScalarType dtype = options.dtype().toScalarType();
    const auto bytes = size * static_cast<std::int64_t>(c10::elementSize(dtype));
    auto* const block = new Arena::Block(runner_->ring().arena().allocate(bytes));
    c10::DataPtr data(
        block->get(), block, [](void* owner) { delete static_cast<Arena::Block*>(owner); },
        c10::kCPU);
    return compat::tensor_over(
        c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(data)), 0, dtype, {size});
  }

  [[nodiscard]] bool supportsCoalescing() const override { return true; }

  WorkPointer _allgather_base(at::Tensor& full, at::Tensor& piece,
                              const c10d::AllgatherOptions& /*options*/) override {
    return post({gathering(full, piece)});
  }

  WorkPointer allgather_into_tensor_coalesced(TensorVector& full, TensorVector& pieces,
                                              const c10d::AllgatherOptions& /*options*/) override {
    std::vector<Call> calls;
    calls.reserve(full.size());
    for (std::size_t i = 0; i < full.size(); ++i) {
      calls.push_back(gathering(full[i], pieces.at(i)));
    }
    return post(std::move(calls));
  }

  WorkPointer _reduce_scatter_base(at::Tensor& piece, at::Tensor& full,
                                   const c10d::ReduceScatterOptions& options) override {
    return post({scattering(piece, full, options.reduceOp)});
  }

  WorkPointer reduce_scatter_tensor_coalesced(TensorVector& pieces, TensorVector& full,
                                              const c10d::ReduceScatterOptions& options) override {
    std::vector<Call> calls;
    calls.reserve(full.size());
    for (std::size_t i = 0; i < full.size(); ++i) {
      calls.push_back(scattering(pieces.at(i), full[i], options.reduceOp));
    }
    return post(std::move(calls));
  }

  WorkPointer allreduce(TensorVector& tensors, const c10d::AllreduceOptions& options) override {
    return post(
        {reduction(Collective::Kind::AllReduce, options.reduceOp, only(tensors), only(tensors))});
  }

  WorkPointer broadcast(TensorVector& tensors, const c10d::BroadcastOptions& options) override {
    TORCH_CHECK(options.rootRank >= 0 && options.rootRank < getSize(), "no such root");
    const Collective collective{.kind = Collective::Kind::Broadcast,
                                .count = length_of(only(tensors)),
                                .root = static_cast<int>(options.rootRank)};
    return post({Call{collective, only(tensors), only(tensors)}});
  }

  WorkPointer send(TensorVector& tensors, int peer, int tag) override {
    return detail::interpreter().interruptible(gloo_->send(tensors, peer, tag), *gloo_);
  }

  WorkPointer recv(TensorVector& tensors, int peer, int tag) override {
    return detail::interpreter().interruptible(gloo_->recv(tensors, peer, tag), *gloo_);
  }

  void abort() override {
    runner_->ring().close();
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

  [[nodiscard]] Call gathering(const at::Tensor& full, const at::Tensor& piece) const {
    check_piece(full, piece);
    TORCH_CHECK(full.dtype() == piece.dtype(), "an all-gather can't change the dtype");
    return {{.kind = Collective::Kind::AllGather, .count = length_of(piece)}, piece, full};
  }

  [[nodiscard]] Call scattering(const at::Tensor& piece, const at::Tensor& full,
                                const c10d::ReduceOp& op) const {
    check_piece(full, piece);
    return reduction(Collective::Kind::ReduceScatter, op, full, piece);
  }

  static Call reduction(Collective::Kind kind, const c10d::ReduceOp& op, const at::Tensor& input,
                        const at::Tensor& output) {
    return {{.kind = kind,
             .count = output.numel(),
             .dtype = input.scalar_type(),
             .output_dtype = output.scalar_type(),
             .op = op.op_},
            input,
            output};
  }

  WorkPointer post(std::vector<Call> calls) {
    TORCH_CHECK(!calls.empty(), "expected at least one tensor");
    for (const auto& [collective, input, output] : calls) {
      collective.check();
      TORCH_CHECK(
          input.is_cpu() && input.is_contiguous() && output.is_cpu() && output.is_contiguous(),
          "shared memory takes only contiguous CPU tensors");
    }
    return runner_->start(std::move(calls));
  }

  const char* name_;
  std::shared_ptr<Runner> runner_;
  compat::Backend gloo_;
};

}  // namespace

compat::Backend make_backend(std::unique_ptr<Ring> ring, const compat::Backend& gloo,
                             std::vector<int> hosts) {
  if (std::ranges::max(hosts) == 0) {
    return c10::make_intrusive<SharedMemoryBackend>(kName, run_on_one_host(std::move(ring)), gloo);
  }
  return c10::make_intrusive<SharedMemoryBackend>(
      kTwoLevelName, run_on_two_levels(std::move(ring), gloo, std::move(hosts)), gloo);
}

}  // namespace fsdp::shm

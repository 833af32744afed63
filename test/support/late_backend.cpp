#include "support/late_backend.h"

#include <c10/core/thread_pool.h>
#include <fsdp/annotations.h>

#include <cstring>
#include <future>
#include <random>
#include <thread>
#include <utility>

#include "support/checker.h"
#include "support/watched_allocator.h"

namespace fsdp::test {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class LateWork final : public c10d::Work {
 public:
  LateWork(std::shared_future<void> done, const Checker::Clock& end, Tensors stash)
      : done_(std::move(done)), end_(end), stash_(std::move(stash)) {}

  // A Work that is dropped early leaves its job running, so the memory must outlast that.
  ~LateWork() override { done_.wait(); }
  LateWork(const LateWork&) = delete;
  LateWork& operator=(const LateWork&) = delete;

  bool wait(std::chrono::milliseconds timeout) override {
    if (timeout != kNoTimeout) {  // NCCL then polls.
      Checker::instance()->host_waits("Work::wait with a timeout");
    }
    Checker::instance()->wait_for(end_);
    done_.get();
    return true;
  }

 private:
  std::shared_future<void> done_;
  Checker::Clock end_;
  Tensors stash_;
};

char* address(const at::Tensor& tensor) {
  return static_cast<char*>(tensor.data_ptr());
}

// The same memory, without keeping it alive: the thread that runs the job must never free anything.
at::Tensor borrowed(const at::Tensor& tensor) {
  TORCH_CHECK(!annotations::is_managed(tensor),
              "a backend got a tensor that may own a unit, which Gloo's thread would then free");
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.options());
}

class LateBackend final : public c10d::Backend {
 public:
  LateBackend(compat::Backend gloo, bool may_return_no_work)
      : Backend(gloo->getRank(), gloo->getSize()),
        gloo_(std::move(gloo)),
        random_(getRank()),
        may_return_no_work_(may_return_no_work) {
    static int count = 0;
    stream_ += count++ % (Checker::kFirstCopyStream - stream_);
  }

  // NOLINTNEXTLINE(readability-const-return-type): as the base has it.
  [[nodiscard]] const std::string getBackendName() const override { return "late"; }
  [[nodiscard]] bool supportsCoalescing() const override { return true; }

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
    return issue("an all-gather", pieces, fulls, [this, options](at::Tensor& in, at::Tensor& out) {
      at::Tensor copy = in.clone();
      return gloo_->_allgather_base(out, copy, options);
    });
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& pieces, Tensors& fulls,
                                          const c10d::ReduceScatterOptions& options) override {
    check_pieces(fulls, pieces);
    return issue("a reduce-scatter", fulls, pieces,
                 [this, options](at::Tensor& in, at::Tensor& out) {
                   return gloo_->_reduce_scatter_base(out, in, options);
                 });
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return issue("an all-reduce", tensors, tensors, [this, options](at::Tensor& in, at::Tensor&) {
      Tensors one{in};
      return gloo_->allreduce(one, options);
    });
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return issue("a broadcast", tensors, tensors, [this, options](at::Tensor& in, at::Tensor&) {
      Tensors one{in};
      return gloo_->broadcast(one, options);
    });
  }

 private:
  void check_pieces(const Tensors& fulls, const Tensors& pieces) const {
    for (std::size_t i = 0; i < fulls.size(); ++i) {
      const at::Tensor& full = fulls[i];
      const at::Tensor& piece = pieces.at(i);
      TORCH_CHECK(full.dtype() == piece.dtype() && full.dtype() == fulls[0].dtype());
      TORCH_CHECK(full.numel() == piece.numel() * getSize());
      const bool apart = address(piece) >= address(full) + full.nbytes() ||
                         address(full) >= address(piece) + piece.nbytes();
      TORCH_CHECK(apart || address(piece) == address(full) + (getRank() * piece.nbytes()),
                  "an overlap that is not NCCL's in-place form");
      TORCH_CHECK(reinterpret_cast<std::uintptr_t>(address(full)) % 16 == 0 &&
                  reinterpret_cast<std::uintptr_t>(address(piece)) % 16 == 0);
    }
  }

  WorkPtr issue(const char* name, const Tensors& inputs, const Tensors& outputs,
                const std::function<WorkPtr(at::Tensor&, at::Tensor&)>& run) {
    const Checker::Unlogged unlogged;
    std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      TORCH_CHECK(inputs[i].is_contiguous() && outputs[i].is_contiguous() &&
                  !inputs[i].is_complex());
      pairs.emplace_back(borrowed(inputs[i]), borrowed(outputs[i]));
    }
    const auto job = std::make_shared<std::packaged_task<void()>>(
        [pairs, run, delay = std::chrono::microseconds(random_() % 300)]() mutable {
          for (const auto& [in, out] : pairs) {
            if (address(in) >= address(out) + out.nbytes() ||
                address(out) >= address(in) + in.nbytes()) {
              std::memset(address(out), kNanByte, out.nbytes());
            }
          }
          std::this_thread::sleep_for(delay);
          for (auto& [in, out] : pairs) {
            run(in, out)->wait();
          }
        });

    Checker& checker = *Checker::instance();
    checker.wait(stream_, Checker::current_stream());
    Tensors stash = inputs;
    stash.insert(stash.end(), outputs.begin(), outputs.end());
    WorkPtr work = c10::make_intrusive<LateWork>(
        job->get_future(), checker.launch(stream_, name, inputs, outputs, /*collective=*/true),
        stash);
    worker_.run([job] { (*job)(); });
    if (may_return_no_work_ && random_() % 8 == 0) {
      work->wait();
      return {};
    }
    return work;
  }

  compat::Backend gloo_;
  std::mt19937 random_;
  bool may_return_no_work_;
  int stream_ = Checker::kFirstBackendStream;
  c10::ThreadPool worker_{1};
};

}  // namespace

compat::Backend late_backend(compat::Backend gloo, bool may_return_no_work) {
  return c10::make_intrusive<LateBackend>(std::move(gloo), may_return_no_work);
}

}  // namespace fsdp::test

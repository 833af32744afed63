#include "comm/transport/transport.h"

#include <ATen/ops/view_as_real.h>

#include <utility>

#include "compat/dispatch.h"
#include "support/interpreter.h"

namespace fsdp::detail {
namespace {

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

at::Tensor as_bytes(const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(tensor.is_contiguous());
  return compat::tensor_over(tensor.storage(), tensor.storage_offset() * tensor.element_size(),
                             at::kByte, {static_cast<std::int64_t>(tensor.nbytes())});
}

// A backend's own thread may drop its tensors last, under a lock that the next collective needs. A
// keyed one would then free its unit there, and wait for the engine's lock. So a copy travels.
at::Tensor free_to_drop(const at::Tensor& tensor, Pending& pending) {
  if (!compat::is_keyed(tensor)) {
    return tensor;
  }
  at::Tensor copy = tensor.clone();
  pending.then([tensor, copy] { tensor.copy_(copy); });
  return copy;
}

class StockTransport final : public Transport {
 public:
  using Transport::Transport;

  [[nodiscard]] bool is_local() const override { return false; }

  [[nodiscard]] std::int64_t scratch_bytes(std::int64_t /*piece_bytes*/) const override {
    return 0;
  }

 protected:
  Pending start_all_gather(Tensors full, Tensors pieces) override {
    Pending pending;
    // As bytes, segments of any dtypes go in one call, even those that the backend doesn't know.
    if (!std::ranges::all_of(full, [](const at::Tensor& t) { return t.dtype() == at::kFloat; })) {
      std::ranges::transform(full, full.begin(), as_bytes);
      std::ranges::transform(pieces, pieces.begin(), as_bytes);
    }
    if (coalesces(full)) {
      pending.add(backend().allgather_into_tensor_coalesced(full, pieces));
    } else {
      for (std::size_t i = 0; i < full.size(); ++i) {
        pending.add(backend()._allgather_base(full[i], pieces[i]));
      }
    }
    return pending;
  }

  Pending start_reduce_scatter(Tensors pieces, Tensors full,
                               const at::Tensor& /*scratch*/) override {
    Pending pending;
    for (std::size_t i = 0; i < full.size(); ++i) {
      if (full[i].is_complex()) {
        full[i] = as_real(full[i]);
        pieces[i] = as_real(pieces[i]);
      }
    }
    if (coalesces(full)) {
      pending.add(backend().reduce_scatter_tensor_coalesced(pieces, full));
    } else {
      for (std::size_t i = 0; i < full.size(); ++i) {
        pending.add(backend()._reduce_scatter_base(pieces[i], full[i]));
      }
    }
    return pending;
  }

 private:
  [[nodiscard]] bool coalesces(const Tensors& tensors) const {
    const auto like_first = [&](const at::Tensor& t) { return t.dtype() == tensors[0].dtype(); };
    return tensors.size() > 1 && backend().supportsCoalescing() &&
           std::ranges::all_of(tensors, like_first);
  }
};

}  // namespace

void Pending::add(c10::intrusive_ptr<c10d::Work> work) {
  if (work) {
    works_.push_back(std::move(work));
  }
}

void Pending::wait() {
  // A Gloo send or receive may be waited for only once.
  for (const auto& work : std::exchange(works_, {})) {
    work->wait();
  }
  for (const auto& step : std::exchange(steps_, {})) {
    step();
  }
}

std::int64_t Transport::bytes_sent(const Tensors& tensors) const {
  std::int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    bytes += is_local() ? 0 : static_cast<std::int64_t>(tensor.nbytes());
  }
  return bytes;
}

bool Transport::can_cast(at::ScalarType from, at::ScalarType to) const {
  return from == to || traits_->can_sum(from, to);
}

void Transport::count_into(Stats& stats) const {
  stats.all_reduces += sent_.all_reduces;
  stats.all_gather_bytes += sent_.all_gather_bytes;
  stats.reduce_scatter_bytes += sent_.reduce_scatter_bytes;
  stats.all_reduce_bytes += sent_.all_reduce_bytes;
  stats.all_to_all_bytes += sent_.all_to_all_bytes;
}

Pending Transport::all_gather(Tensors full, Tensors pieces) {
  sent_.all_gather_bytes += bytes_sent(full);
  return start_all_gather(std::move(full), std::move(pieces));
}

Pending Transport::reduce_scatter(Tensors pieces, Tensors full, const at::Tensor& scratch) {
  sent_.reduce_scatter_bytes += bytes_sent(full);
  return start_reduce_scatter(std::move(pieces), std::move(full), scratch);
}

void Transport::send(const at::Tensor& tensor, int peer, Pending& pending) {
  Tensors tensors{tensor};
  pending.add(interpreter().interruptible(backend().send(tensors, peer, kDataTag), backend()));
}

void Transport::receive(const at::Tensor& tensor, int peer, Pending& pending) {
  Tensors tensors{tensor};
  pending.add(interpreter().interruptible(backend().recv(tensors, peer, kDataTag), backend()));
}

Pending Transport::all_to_all(const at::Tensor& received,
                              const std::vector<std::int64_t>& received_bytes,
                              const at::Tensor& sent, const std::vector<std::int64_t>& sent_bytes) {
  sent_.all_to_all_bytes += sent.numel() - sent_bytes[rank()];
  Pending pending;
  if (!sent.is_cpu() && !sent.is_meta() && !is_local()) {
    at::Tensor output = received;
    at::Tensor input = sent;
    std::vector<std::int64_t> output_sizes = received_bytes;
    std::vector<std::int64_t> input_sizes = sent_bytes;
    pending.add(backend().alltoall_base(output, input, output_sizes, input_sizes));
    return pending;
  }
  // Only ranks that have something for one another then wait for one another.
  const Tensors from = received.split_with_sizes(received_bytes);
  const Tensors to = sent.split_with_sizes(sent_bytes);
  for (int peer = 0; peer < size() && sent.is_cpu(); ++peer) {
    if (peer != rank() && received_bytes[peer] > 0) {
      receive(from[peer], peer, pending);
    }
    if (peer != rank() && sent_bytes[peer] > 0) {
      send(to[peer], peer, pending);
    }
  }
  from[rank()].copy_(to[rank()]);
  return pending;
}

Pending Transport::all_reduce(const Tensors& tensors, c10d::ReduceOp::RedOpType op) {
  Pending pending;
  c10d::AllreduceOptions options;
  options.reduceOp = op;
  for (const at::Tensor& tensor : tensors) {
    if (const std::int64_t bytes = bytes_sent({tensor}); bytes > 0) {
      Tensors one{as_real(free_to_drop(tensor, pending))};
      ++sent_.all_reduces;
      sent_.all_reduce_bytes += bytes;
      pending.add(backend_->allreduce(one, options));
    }
  }
  return pending;
}

Pending Transport::broadcast(const at::Tensor& tensor, int root) {
  Pending pending;
  if (!is_local() && tensor.numel() > 0) {
    Tensors tensors{as_bytes(free_to_drop(tensor, pending))};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    pending.add(backend_->broadcast(tensors, options));
  }
  return pending;
}

std::shared_ptr<Transport> stock_transport(Backend backend) {
  return std::make_shared<StockTransport>(std::move(backend));
}

std::shared_ptr<Transport> make_transport(Backend backend, c10::Device device) {
  // Gloo's send and recv take only CPU tensors. A lone rank has no pairs, so it only copies.
  if (!backend || backend->getSize() == 1 ||
      (device.is_cpu() && traits_of(backend).prefers_pairwise)) {
    return pairwise_transport(std::move(backend));
  }
  return stock_transport(std::move(backend));
}

}  // namespace fsdp::detail

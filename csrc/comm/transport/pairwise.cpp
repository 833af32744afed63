// Each rank sends every peer exactly the piece that the peer needs, all at once. There is no second
// round, so Gloo's own thread moves the data while this one computes, and the sum is left for
// `wait`.

#include <ATen/ops/add.h>

#include <utility>

#include "comm/transport/transport.h"
#include "compat/dispatch.h"
#include "support/align.h"

namespace fsdp::detail {
namespace {

// A tensor like `piece`, in the memory of `base`.
at::Tensor piece_at(const at::Tensor& base, std::int64_t byte_offset, const at::Tensor& piece) {
  return compat::tensor_over(base.storage(),
                             (base.storage_offset() * base.element_size()) + byte_offset,
                             piece.scalar_type(), piece.sizes());
}

std::int64_t bytes_of(const at::Tensor& tensor) {
  return tensor.numel() * tensor.element_size();
}

class PairwiseTransport final : public Transport {
 public:
  using Transport::Transport;

  [[nodiscard]] bool is_local() const override { return size() == 1; }

  [[nodiscard]] std::int64_t scratch_bytes(std::int64_t piece_bytes) const override {
    return round_up(piece_bytes, kAlignment) * (size() - 1);
  }

 protected:
  Pending start_all_gather(Tensors full, Tensors pieces) override {
    Pending pending;
    for (std::size_t i = 0; i < full.size(); ++i) {
      for (int distance = 1; distance < size(); ++distance) {
        receive(part(full[i], behind(distance), pieces[i]), behind(distance), pending);
        send(pieces[i], ahead(distance), pending);
      }
      part(full[i], rank(), pieces[i]).copy_(pieces[i]);
    }
    return pending;
  }

  Pending start_reduce_scatter(Tensors pieces, Tensors full, const at::Tensor& scratch) override {
    Pending pending;
    std::vector<Tensors> terms(full.size());
    std::int64_t scratch_used = 0;
    for (std::size_t i = 0; i < full.size(); ++i) {
      terms[i].push_back(part(full[i], rank(), pieces[i]));
      for (int distance = 1; distance < size(); ++distance) {
        terms[i].push_back(piece_at(scratch, scratch_used, pieces[i]));
        scratch_used += round_up(bytes_of(pieces[i]), kAlignment);  // As in a flat shard.
        TORCH_INTERNAL_ASSERT(scratch.is_meta() || scratch_used <= bytes_of(scratch));
        receive(terms[i].back(), behind(distance), pending);
        send(part(full[i], ahead(distance), pieces[i]), ahead(distance), pending);
      }
    }
    pending.then([pieces = std::move(pieces), terms = std::move(terms)]() mutable {
      for (std::size_t i = 0; i < pieces.size(); ++i) {
        sum_into(pieces[i], terms[i]);
      }
    });
    return pending;
  }

 private:
  // The order is fixed, so a run repeats bit for bit.
  static void sum_into(at::Tensor& total, const Tensors& terms) {
    if (terms.size() == 1) {
      total.copy_(terms[0]);
    }
    for (std::size_t i = 1; i < terms.size(); ++i) {
      at::add_out(total, i == 1 ? terms[0] : total, terms[i]);
    }
  }

  static at::Tensor part(const at::Tensor& full, int owner, const at::Tensor& piece) {
    return piece_at(full, owner * bytes_of(piece), piece);
  }

  [[nodiscard]] int ahead(int distance) const { return (rank() + distance) % size(); }
  [[nodiscard]] int behind(int distance) const { return ahead(size() - distance); }
};

}  // namespace

std::shared_ptr<Transport> pairwise_transport(Backend backend) {
  return std::make_shared<PairwiseTransport>(std::move(backend));
}

}  // namespace fsdp::detail

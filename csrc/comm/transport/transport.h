#pragma once

#include <ATen/core/Tensor.h>
#include <fsdp/stats.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>
#include "comm/transport/backend_traits.h"

namespace fsdp::detail {

using Backend = c10::intrusive_ptr<c10d::Backend>;
using Tensors = std::vector<at::Tensor>;

/// A collective that has been issued. Its tensors are off limits until `wait` has returned.
class Pending {
 public:
  /// A backend that finished in the order of the current stream may return null.
  void add(c10::intrusive_ptr<c10d::Work> work);

  /// Adds to what remains to be done once the data has arrived.
  void then(std::function<void()> step) { steps_.push_back(std::move(step)); }

  /// Blocks the host for CPU tensors, and only the current stream under NCCL.
  void wait();
  [[nodiscard]] bool is_done() const { return works_.empty() && steps_.empty(); }

 private:
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
  std::vector<std::function<void()>> steps_;
};

/// The collectives on one group. They match by the order of the calls, and start after the work on
/// the current stream. In the lists, `full[i]` has as many elements as `size()` times `pieces[i]`.
class Transport {
 public:
  /// The backend may be null for a lone CPU rank.
  explicit Transport(Backend backend)
      : backend_(std::move(backend)), traits_(&traits_of(backend_)) {}
  virtual ~Transport() = default;

  [[nodiscard]] int rank() const { return backend_ ? backend_->getRank() : 0; }
  [[nodiscard]] int size() const { return backend_ ? backend_->getSize() : 1; }
  [[nodiscard]] std::string name() const { return backend_ ? backend_->getBackendName() : "none"; }
  [[nodiscard]] const BackendTraits& traits() const { return *traits_; }

  /// Whether the collectives are plain copies that never reach a backend.
  [[nodiscard]] virtual bool is_local() const = 0;

  Pending all_gather(Tensors full, Tensors pieces);

  /// Sums. A piece may be this rank's part of its full tensor. `scratch` holds `scratch_bytes`.
  Pending reduce_scatter(Tensors pieces, Tensors full, const at::Tensor& scratch);
  [[nodiscard]] virtual std::int64_t scratch_bytes(std::int64_t piece_bytes) const = 0;

  /// Whether a reduce-scatter can write the sum of one dtype as another.
  [[nodiscard]] bool can_cast(at::ScalarType from, at::ScalarType to) const;

  /// Both are flat bytes, with a part of the given size for each rank in turn.
  Pending all_to_all(const at::Tensor& received, const std::vector<std::int64_t>& received_bytes,
                     const at::Tensor& sent, const std::vector<std::int64_t>& sent_bytes);

  // These two work in place, on contiguous tensors.
  Pending all_reduce(const Tensors& tensors, c10d::ReduceOp::RedOpType op);
  Pending broadcast(const at::Tensor& tensor, int root);

  /// Adds what this transport has sent.
  void count_into(Stats& stats) const;

 protected:
  virtual Pending start_all_gather(Tensors full, Tensors pieces) = 0;
  virtual Pending start_reduce_scatter(Tensors pieces, Tensors full, const at::Tensor& scratch) = 0;

  [[nodiscard]] c10d::Backend& backend() const { return *backend_; }

  // For CPU tensors.
  void send(const at::Tensor& tensor, int peer, Pending& pending);
  void receive(const at::Tensor& tensor, int peer, Pending& pending);

 private:
  [[nodiscard]] std::int64_t bytes_sent(const Tensors& tensors) const;

  Backend backend_;
  const BackendTraits* traits_;
  Stats sent_;
};

/// Uses the backend's own all-gather and reduce-scatter.
std::shared_ptr<Transport> stock_transport(Backend backend);

/// Builds both from `send` and `recv` between every pair of ranks. Gloo's own reduce-scatter
/// all-reduces a copy of its whole input, and its all-gather goes through a temporary.
std::shared_ptr<Transport> pairwise_transport(Backend backend);

/// The faster of the two for this backend and device.
std::shared_ptr<Transport> make_transport(Backend backend, c10::Device device);

/// For an estimate: it moves nothing, but asks for the memory that a job on "nccl", "gloo" or "shm"
/// would.
std::shared_ptr<Transport> dry_transport(const std::string& backend, int rank, int size);

/// Tags for `send` and `recv`, far from those that a program which shares the group would pick.
inline constexpr int kDataTag = 0x66736400;
inline constexpr int kControlTag = kDataTag + 1;
inline constexpr int kBackgroundTag = kDataTag + 2;

}  // namespace fsdp::detail

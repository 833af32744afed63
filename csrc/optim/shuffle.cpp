#include "optim/shuffle.h"

#include <ATen/ops/empty.h>

#include <numeric>

namespace fsdp::detail {
namespace {

std::int64_t padded_bytes(const at::Tensor& tensor) {
  return round_up(static_cast<std::int64_t>(tensor.nbytes()), kAlignment);
}

std::vector<std::int64_t> bytes_by_peer(const std::vector<Tensors>& by_peer) {
  std::vector<std::int64_t> bytes(by_peer.size());
  for (std::size_t peer = 0; peer < by_peer.size(); ++peer) {
    for (const at::Tensor& tensor : by_peer[peer]) {
      bytes[peer] += padded_bytes(tensor);
    }
  }
  return bytes;
}

// Visits each tensor with its place in the buffer.
template <typename Visit>
void for_each_place(const std::vector<Tensors>& by_peer, const at::Tensor& buffer,
                    const Visit& visit) {
  std::int64_t offset = 0;
  for (const Tensors& tensors : by_peer) {
    for (const at::Tensor& tensor : tensors) {
      visit(tensor, buffer.narrow(0, offset, static_cast<std::int64_t>(tensor.nbytes()))
                        .view(tensor.scalar_type())
                        .view(tensor.sizes()));
      offset += padded_bytes(tensor);
    }
  }
}

}  // namespace

void Shuffle::start() {
  const int rank = meeting_->world().rank();
  const Tensors own = std::exchange(sent_[rank], {});
  copy_pieces(std::exchange(targets_[rank], {}), own);
  const std::vector<std::int64_t> sent_bytes = bytes_by_peer(sent_);
  const std::vector<std::int64_t> received_bytes = bytes_by_peer(targets_);
  const auto buffer_for = [&](const std::vector<std::int64_t>& bytes) {
    return at::empty({std::reduce(bytes.begin(), bytes.end())},
                     at::device(meeting_->memory().device()).dtype(at::kByte));
  };
  outgoing_ = buffer_for(sent_bytes);
  incoming_ = buffer_for(received_bytes);
  for_each_place(std::exchange(sent_, {}), outgoing_,
                 [](const at::Tensor& tensor, const at::Tensor& place) { place.copy_(tensor); });
  pending_ = meeting_->start_all_to_all(meeting_->world(), incoming_, received_bytes, outgoing_,
                                        sent_bytes);
}

void Shuffle::finish() {
  meeting_->wait(pending_);
  for_each_place(targets_, incoming_,
                 [](const at::Tensor& tensor, const at::Tensor& place) { tensor.copy_(place); });
  outgoing_.reset();
  incoming_.reset();
}

}  // namespace fsdp::detail

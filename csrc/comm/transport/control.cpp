#include "comm/transport/control.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cstring>

#include "compat/backends.h"
#include "support/fail.h"
#include "support/interpreter.h"

namespace fsdp::detail {
namespace {

constexpr std::int64_t kMaxKeptWidth = 1024;

}  // namespace

// A background thread's messages have no place in the order of shared memory's collectives.
ControlChannel::ControlChannel(Backend backend, std::shared_ptr<Watch> watch, int tag)
    : backend_(std::move(backend)),
      watch_(std::move(watch)),
      tag_(tag),
      gathers_(tag == kControlTag && traits_of(backend_).shares_memory),
      is_fake_(traits_of(backend_).is_fake) {}

int ControlChannel::row_of(int rank) const {
  return gathers_ ? rank : (rank + size() - this->rank()) % size();
}

at::Tensor ControlChannel::gather_rows(const Message& own, std::int64_t width) {
  const int rank = backend_->getRank();
  const int size = backend_->getSize();
  at::Tensor rows = at::zeros({size, width}, at::kLong);
  auto* const first = rows.data_ptr<std::int64_t>() + (row_of(rank) * width);
  first[0] = std::ssize(own);
  std::copy_n(own.begin(), std::min(first[0], width - 1), first + 1);
  if (gathers_) {
    at::Tensor row = rows.select(0, rank);
    backend_->_allgather_base(rows, row)->wait();
    return rows;
  }
  // Bruck's all-gather: the rows in hand double in each round.
  for (int have = 1; have < size; have *= 2) {
    const int count = std::min(have, size - have);
    Tensors incoming{rows.narrow(0, have, count)};
    Tensors outgoing{rows.narrow(0, 0, count)};
    for (const auto& work : {backend_->recv(incoming, (rank + have) % size, tag_),
                             backend_->send(outgoing, (rank + size - have) % size, tag_)}) {
      interpreter().interruptible(work, *backend_)->wait();
    }
  }
  return rows;
}

std::vector<Message> ControlChannel::exchange(const Message& own) {
  const int size = this->size();
  if (size == 1 || is_fake_) {
    std::vector<Message> echoes(size, own);
    return echoes;
  }
  const Watch::Wait waiting(tag_ == kControlTag ? watch_.get() : nullptr);
  for (std::int64_t width = width_;;) {
    const at::Tensor rows = gather_rows(own, width);
    std::vector<Message> messages(size);
    std::int64_t needed = 0;
    for (int i = 0; i < size; ++i) {
      const std::int64_t* const row = rows.const_data_ptr<std::int64_t>() + (row_of(i) * width);
      needed = std::max(needed, row[0] + 1);
      messages[i].assign(row + 1, row + std::min(row[0] + 1, width));
    }
    if (needed <= width) {
      return messages;
    }
    width = needed;
    width_ = std::min(needed, kMaxKeptWidth);
  }
}

std::vector<std::string> ControlChannel::exchange_text(const std::string& own) {
  Message packed((own.size() / sizeof(std::int64_t)) + 1);  // Always ends in a zero byte.
  std::memcpy(packed.data(), own.data(), own.size());
  std::vector<std::string> texts;
  for (const Message& message : exchange(packed)) {
    texts.emplace_back(reinterpret_cast<const char*>(message.data()));
  }
  return texts;
}

std::string ControlChannel::explain(const std::exception& error) const {
  const bool for_want_of_peers =
      compat::is_lost_peer(error) || dynamic_cast<const CommError*>(&error) != nullptr;
  return watch_ ? watch_->explain(reason_of(error), for_want_of_peers) : reason_of(error);
}

}  // namespace fsdp::detail

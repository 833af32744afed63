#include "comm/transport/control.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <set>
#include <span>

#include "comm/health/address.h"
#include "compat/backends.h"
#include "support/fail.h"
#include "support/interpreter.h"

namespace fsdp::detail {
namespace {

// In words. A packet holds the length of a message, and as much of it as fits.
constexpr std::int64_t kFirstWidth = 24;
constexpr std::int64_t kMaxKeptWidth = 1024;

void fill_packet(const Message& words, std::span<std::int64_t> packet) {
  packet[0] = std::ssize(words);
  std::copy_n(words.begin(), std::min(words.size(), packet.size() - 1), packet.begin() + 1);
}

std::span<std::int64_t> words_in(const at::Tensor& tensor) {
  return {tensor.data_ptr<std::int64_t>(), static_cast<std::size_t>(tensor.numel())};
}

Message concatenated(const std::set<Message>& messages) {
  Message words;
  for (const Message& message : messages) {
    words.push_back(std::ssize(message));
    words.insert(words.end(), message.begin(), message.end());
  }
  return words;
}

}  // namespace

Message message_of(std::string_view text) {
  Message packed((text.size() / sizeof(std::int64_t)) + 1);  // Always ends in a zero byte.
  text.copy(reinterpret_cast<char*>(packed.data()), text.size());
  return packed;
}

std::string text_of(const Message& message) {
  return reinterpret_cast<const char*>(message.data());
}

Message signed_by(int rank, Message message) {
  message.insert(message.begin(), rank);
  return message;
}

std::vector<Message> by_rank(const std::vector<Message>& signed_messages, int size) {
  std::vector<Message> messages(size);
  for (const Message& message : signed_messages) {
    if (!message.empty()) {
      messages.at(message.front()).assign(message.begin() + 1, message.end());
    }
  }
  return messages;
}

// A background thread's messages have no place in the order of shared memory's collectives.
ControlChannel::ControlChannel(Backend backend, std::shared_ptr<Watch> watch, int tag)
    : backend_(std::move(backend)),
      watch_(std::move(watch)),
      tag_(tag),
      gathers_(tag == kControlTag && traits_of(backend_).is_on_one_host),
      is_fake_(traits_of(backend_).is_fake) {}

c10::intrusive_ptr<c10d::Work> ControlChannel::send(const at::Tensor& tensor, int peer) {
  Tensors tensors{tensor};
  return interpreter().interruptible(backend_->send(tensors, peer, tag_), *backend_);
}

c10::intrusive_ptr<c10d::Work> ControlChannel::receive(const at::Tensor& tensor, int peer) {
  Tensors tensors{tensor};
  return interpreter().interruptible(backend_->recv(tensors, peer, tag_), *backend_);
}

// Sends to the rank that far behind, and returns the words of the one that far ahead.
Message ControlChannel::pass_along(const Message& words, int distance) {
  const int from = (rank() + distance) % size();
  const int to = (rank() + size() - distance) % size();
  std::int64_t& sent_width = sent_widths_.try_emplace(to, kFirstWidth).first->second;
  std::int64_t& received_width = received_widths_.try_emplace(from, kFirstWidth).first->second;
  const at::Tensor first = at::empty({received_width}, at::kLong);
  const auto arrival = receive(first, from);
  Pending sending;
  const at::Tensor own = at::zeros({std::max(sent_width, std::ssize(words) + 1)}, at::kLong);
  fill_packet(words, words_in(own));
  for (const at::Tensor& packet : own.tensor_split(at::IntArrayRef(sent_width))) {
    if (packet.numel() > 0) {
      sending.add(send(packet, to));
    }
  }
  arrival->wait();
  const std::int64_t length = words_in(first)[0];
  Message received(words_in(first).begin() + 1, words_in(first).end());
  if (length >= received_width) {
    const at::Tensor rest = at::empty({length + 1 - received_width}, at::kLong);
    receive(rest, from)->wait();
    received.insert(received.end(), words_in(rest).begin(), words_in(rest).end());
  }
  received.resize(length);
  sending.wait();
  sent_width = std::min(own.numel(), kMaxKeptWidth);
  received_width = std::min(std::max(received_width, length + 1), kMaxKeptWidth);
  return received;
}

// After each round a rank has heard, directly or not, from twice as many.
std::vector<Message> ControlChannel::gather_in_rounds(const Message& own) {
  std::set<Message> known{own};
  for (int distance = 1; distance < size(); distance *= 2) {
    const Message words = pass_along(concatenated(known), distance);
    for (auto length = words.begin(); length != words.end(); length += *length + 1) {
      known.emplace(length + 1, length + 1 + *length);
    }
  }
  return {known.begin(), known.end()};
}

std::vector<Message> ControlChannel::gather_at_once(const Message& own) {
  std::int64_t& kept_width = sent_widths_.try_emplace(rank(), kFirstWidth).first->second;
  for (std::int64_t width = kept_width;;) {
    at::Tensor packets = at::zeros({size(), width}, at::kLong);
    at::Tensor packet = packets.select(0, rank());
    fill_packet(own, words_in(packet));
    backend_->_allgather_base(packets, packet)->wait();
    std::set<Message> known;
    std::int64_t needed = 0;
    for (auto row = words_in(packets).begin(); row != words_in(packets).end(); row += width) {
      needed = std::max(needed, *row + 1);
      known.emplace(row + 1, row + std::min(*row + 1, width));
    }
    if (needed <= width) {
      return {known.begin(), known.end()};
    }
    width = needed;
    kept_width = std::min(needed, kMaxKeptWidth);
  }
}

std::vector<Message> ControlChannel::distinct(const Message& own) {
  if (size() == 1 || is_fake_) {
    return {own};
  }
  const Watch::Wait waiting(tag_ == kControlTag ? watch_.get() : nullptr);
  return gathers_ ? gather_at_once(own) : gather_in_rounds(own);
}

std::vector<Message> ControlChannel::exchange(const Message& own) {
  return is_fake_ ? std::vector(size(), own) : by_rank(distinct(signed_by(rank(), own)), size());
}

std::vector<std::string> ControlChannel::exchange_text(const std::string& own) {
  std::vector<std::string> texts(size());
  std::ranges::transform(exchange(message_of(own)), texts.begin(), text_of);
  return texts;
}

std::string ControlChannel::explain(const std::exception& error) const {
  const bool for_want_of_peers =
      compat::is_lost_peer(error) || dynamic_cast<const CommError*>(&error) != nullptr;
  return watch_ ? watch_->explain(reason_of(error), for_want_of_peers) : reason_of(error);
}

std::vector<int> hosts_of(ControlChannel& channel, const std::string& view) {
  std::map<std::string, int> numbers;
  std::vector<int> hosts;
  for (const std::string& identity : channel.exchange_text(network_identity() + view)) {
    hosts.push_back(numbers.try_emplace(identity, numbers.size()).first->second);
  }
  return hosts;
}

}  // namespace fsdp::detail

#include "comm/transport/transport.h"

#include <torch/torch.h>

#include <catch2/generators/catch_generators.hpp>

#include "comm/transport/control.h"
#include "support/world.h"

namespace fsdp::test {
namespace {

using detail::Tensors;

TEST_CASE("both transports gather and reduce several segments", "[transport]") {
  const auto make = GENERATE(&detail::pairwise_transport, &detail::stock_transport);
  const auto transport = make(new_gloo_group());
  const auto count = [](std::int64_t piece, at::ScalarType dtype) {
    return torch::arange(piece * ranks()).to(dtype);
  };
  const Tensors whole{count(4, at::kFloat), count(2, at::kBFloat16), count(3, at::kDouble)};
  Tensors full;
  Tensors pieces;
  for (const at::Tensor& segment : whole) {
    full.push_back(torch::zeros_like(segment));
    pieces.push_back(segment.chunk(ranks())[rank()].clone());
  }
  transport->all_gather(full, pieces).wait();
  REQUIRE(std::ranges::equal(full, whole, torch::equal));

  // The first segment is reduced in place.
  full = {whole[0] * (rank() + 1), whole[2] * (rank() + 1)};
  pieces = {full[0].chunk(ranks())[rank()], torch::zeros({3}, at::kDouble)};
  transport->reduce_scatter(pieces, full, torch::empty({transport->scratch_bytes(40)}, at::kByte))
      .wait();
  const int weights = ranks() * (ranks() + 1) / 2;
  REQUIRE(torch::equal(pieces[0], whole[0].chunk(ranks())[rank()] * weights));
  REQUIRE(torch::equal(pieces[1], whole[2].chunk(ranks())[rank()] * weights));
}

TEST_CASE("the control channel gives each different message once", "[transport]") {
  using detail::Message;
  detail::ControlChannel channel(new_gloo_group());
  for (const int length : {1, 22, 23, 2000, 1}) {
    REQUIRE(channel.distinct(Message(length, 7)) == std::vector<Message>(1, Message(length, 7)));
    const std::vector<Message> found = channel.distinct(Message(length, rank() % 2));
    REQUIRE(std::ssize(found) == std::min(ranks(), 2));
    REQUIRE(found.front() == Message(length, 0));
    REQUIRE(found.back() == Message(length, ranks() > 1 ? 1 : 0));
  }
}

TEST_CASE("the control channel carries messages of any lengths", "[transport]") {
  detail::ControlChannel channel(new_gloo_group());
  for (const int scale : {0, 1, 15, 16, 3000, 2}) {
    const auto message = [&](std::int64_t r) {
      return detail::Message(scale * ((r + 1) % 3), r - 1);
    };
    const auto messages = channel.exchange(message(rank()));
    REQUIRE(std::ssize(messages) == ranks());
    for (int r = 0; r < ranks(); ++r) {
      REQUIRE(messages[r] == message(r));
    }
  }
  const auto text = [](std::size_t r) { return std::string(r * 4, 'x'); };
  REQUIRE(channel.exchange_text(text(rank())).back() == text(ranks() - 1));
}

}  // namespace
}  // namespace fsdp::test

#include <cmath>

#include "support/models.h"

namespace fsdp::test {
namespace {

TEST_CASE("seed_ranks gives each rank its own draws, and a run repeats", "[ranks]") {
  const auto draws = [](std::uint64_t before, std::optional<std::uint64_t> seed) {
    torch::manual_seed(before);
    seed_ranks(seed, world());
    return collectives::all_gather(torch::rand({1}, world().device()), world());
  };
  const Tensor first = draws(1, std::nullopt);
  REQUIRE(torch::equal(first, draws(1, std::nullopt)));
  REQUIRE(torch::equal(draws(1, 5), draws(2, 5)));
  const Tensor all = torch::cat({first, draws(2, std::nullopt), draws(1, 5), draws(1, 6)});
  REQUIRE(std::get<0>(torch::_unique(all)).numel() == 4L * ranks());
}

TEST_CASE("mean_over_ranks weighs each rank's value", "[ranks]") {
  const int n = ranks();
  REQUIRE(mean_over_ranks(rank(), 1, world()) == (n - 1) / 2.0);
  REQUIRE(std::abs(mean_over_ranks(rank() + 1, rank() + 1, world()) - (((2 * n) + 1) / 3.0)) <
          1e-12);
  REQUIRE(mean_over_ranks(rank() == 0 ? 3 : std::nan(""), rank() == 0 ? 2 : 0, world()) == 3);

  const Tensor loss = torch::full({2}, 1.0 * rank(), torch::requires_grad()) * 2;
  const Tensor mean = mean_over_ranks(loss, 1, world());
  REQUIRE_FALSE(mean.requires_grad());
  REQUIRE(torch::equal(mean, torch::full({2}, n - 1.0)));
  REQUIRE(mean_over_ranks(torch::tensor(rank()), 1, world()).item<double>() == (n - 1) / 2.0);
  require_refusal([&] { mean_over_ranks(1.0, -1, world()); }, {"the weight is -1"});
}

}  // namespace
}  // namespace fsdp::test

#include <sys/stat.h>
#include <torch/torch.h>

#include <catch2/generators/catch_generators.hpp>
#include <deque>
#include <thread>

#include "comm/bootstrap/shared_memory.h"
#include "comm/shm/ring.h"
#include "support/checks.h"

namespace fsdp::test {
namespace {

using at::Tensor;
using Op = c10d::ReduceOp;
using std::chrono::milliseconds;

// Several tasks a share, and no multiple of a vector's length.
constexpr std::int64_t kLongPiece = 150'001;

// Every rank of a group in one process, so that a case can hold one back.
class Rings {
 public:
  explicit Rings(int size, milliseconds timeout = std::chrono::seconds(60)) {
    std::vector<std::string> addresses;
    addresses.reserve(static_cast<std::size_t>(size));
    for (int r = 0; r < size; ++r) {
      addresses.push_back(rings_.emplace_back(r, timeout).address());
    }
    for (shm::Ring& ring : rings_) {
      ring.connect(addresses);
    }
  }

  shm::Ring& operator[](int r) { return rings_.at(r); }

  // Of one number a rank. Returns where that rank's result will be.
  const double& post_sum(int r, double value) {
    char* const cell = cells_.emplace_back(shm::Arena::own().allocate(sizeof(double))).get();
    const double& result = *new (cell) double(value);
    rings_.at(r).post({.kind = shm::Collective::Kind::AllReduce,
                       .count = 1,
                       .dtype = at::kDouble,
                       .output_dtype = at::kDouble},
                      {.input = cell, .output = cell});
    return result;
  }

 private:
  std::deque<shm::Ring> rings_;
  std::vector<shm::Arena::Block> cells_;
};

// A lone rank gets Gloo's, and is held to the same results.
compat::Backend new_shared_group() {
  return detail::share_memory(new_gloo_group(), "shm", std::chrono::seconds(60));
}

// Small whole numbers, whose sums are exact in every dtype.
Tensor numbers_of(int r, std::int64_t count, at::ScalarType dtype) {
  return ((torch::arange(count) * (r + 2)) % 13).to(dtype);
}

Tensor numbers_of_all(std::int64_t count, at::ScalarType dtype) {
  std::vector<Tensor> all(ranks());
  std::ranges::generate(all, [&, r = 0]() mutable { return numbers_of(r++, count, dtype); });
  return torch::stack(all);
}

Tensor placed(const compat::Backend& group, const Tensor& values, bool in_arena) {
  return in_arena && ranks() > 1
             ? group->allocateTensor(values.numel(), values.options()).copy_(values)
             : values.clone();
}

template <typename Options>
Options under(Op::RedOpType op) {
  Options options;
  options.reduceOp = op;
  return options;
}

TEST_CASE("every collective, at every size, in shared memory or outside it", "[backend]") {
  const compat::Backend group = new_shared_group();
  REQUIRE(detail::traits_of(group).shares_memory == (ranks() > 1));
  for (const auto& [piece, dtype] :
       std::vector<std::pair<std::int64_t, at::ScalarType>>{{0, at::kFloat},
                                                            {1, at::kDouble},
                                                            {33, at::kBFloat16},
                                                            {70, at::kHalf},
                                                            {5, at::kInt},
                                                            {kLongPiece, at::kFloat}}) {
    for (const int placing : {0, 1, 2}) {  // Last, ranks differ.
      CAPTURE(piece, dtype, placing);
      const auto own = [&](std::int64_t count) {
        return placed(group, numbers_of(rank(), count, dtype),
                      (placing == 2 ? rank() % 2 : placing) == 1);
      };
      const Tensor all = numbers_of_all(piece * ranks(), dtype);
      Tensor small = own(piece);
      Tensor full = own(piece * ranks());
      group->_reduce_scatter_base(small, full)->wait();
      REQUIRE(small.equal(all.sum(0).to(dtype).narrow(0, rank() * piece, piece)));
      REQUIRE(full.equal(all[rank()]));

      small = own(piece);
      group->_allgather_base(full, small)->wait();
      REQUIRE(full.equal(numbers_of_all(piece, dtype).flatten()));

      for (const auto& [op, expected] : {std::pair(Op::SUM, all.sum(0).to(dtype)),
                                         {Op::MIN, all.amin(0)},
                                         {Op::MAX, all.amax(0)}}) {
        std::vector<Tensor> tensors{own((piece * ranks()) - (piece > 0 ? 1 : 0))};
        group->allreduce(tensors, under<c10d::AllreduceOptions>(op))->wait();
        REQUIRE(tensors[0].equal(expected.narrow(0, 0, tensors[0].numel())));
      }

      std::vector<Tensor> tensors{own(piece)};
      c10d::BroadcastOptions from_last;
      from_last.rootRank = ranks() - 1;
      group->broadcast(tensors, from_last)->wait();
      REQUIRE(tensors[0].equal(numbers_of(ranks() - 1, piece, dtype)));
    }
  }
}

TEST_CASE("segments of any sizes go in one call", "[backend]") {
  const auto transport = detail::stock_transport(new_shared_group());
  std::vector<std::int64_t> counts(shm::kMaxSegments + 5, 3);
  counts[2] = 0;
  counts[4] = kLongPiece;
  std::vector<Tensor> full;
  std::vector<Tensor> pieces;
  for (const std::int64_t count : counts) {
    full.push_back(numbers_of(rank(), count * ranks(), at::kFloat) + std::ssize(full));
    pieces.push_back(torch::empty({count}));
  }
  transport->reduce_scatter(pieces, full, {}).wait();
  transport->all_gather(full, pieces).wait();
  for (std::int64_t i = 0; i < std::ssize(counts); ++i) {
    REQUIRE(full[i].equal((numbers_of_all(counts[i] * ranks(), at::kFloat) + i).sum(0)));
  }
}

TEST_CASE("shared memory gives the bits that the pairwise transport gives", "[backend][one_host]") {
  const auto reduced_by = [](const std::shared_ptr<detail::Transport>& transport) {
    const Tensor full = (torch::arange(1000 * ranks()) + (0.37 * rank())).sin().exp();
    const Tensor piece = torch::empty({1000});
    const auto scratch_bytes = transport->scratch_bytes(static_cast<std::int64_t>(piece.nbytes()));
    transport->reduce_scatter({piece}, {full}, torch::empty({scratch_bytes}, at::kByte)).wait();
    return piece;
  };
  const Tensor expected = reduced_by(detail::pairwise_transport(new_gloo_group()));
  REQUIRE(reduced_by(detail::stock_transport(new_shared_group())).equal(expected));
}

TEST_CASE("more collectives than the ring holds may be open, and end in any order", "[backend]") {
  const compat::Backend group = new_shared_group();
  std::vector<std::pair<Tensor, c10::intrusive_ptr<c10d::Work>>> open;
  for (std::int64_t i = 0; i < 3 * shm::Ring::kMaxOpen; ++i) {
    std::vector<Tensor> tensors{torch::full({3}, i)};
    open.emplace_back(tensors[0], group->allreduce(tensors));
  }
  for (std::int64_t n = 0; n < std::ssize(open); ++n) {
    const std::int64_t i = rank() % 2 == 0 ? n : std::ssize(open) - 1 - n;
    open[i].second->wait();
    REQUIRE(open[i].first.equal(torch::full({3}, i * ranks())));
  }
}

TEST_CASE("a reduction sums, scales and widens in one pass", "[backend]") {
  constexpr std::int64_t kPiece = 77;
  const auto dtype = GENERATE(at::kBFloat16, at::kHalf, at::kFloat);
  std::vector<Tensor> terms;
  std::vector<shm::Buffers> buffers;
  const Tensor total = torch::empty({kPiece}, at::kDouble);
  for (int r = 0; r < 4; ++r) {  // In half precision, their sum alone would overflow.
    terms.push_back(numbers_of(r, 4 * kPiece, dtype) * 4096);
    buffers.push_back({.input = static_cast<char*>(terms.back().data_ptr()),
                       .output = static_cast<char*>(total.data_ptr())});
  }
  const shm::Collective mean{.kind = shm::Collective::Kind::ReduceScatter,
                             .count = kPiece,
                             .dtype = dtype,
                             .output_dtype = at::kDouble,
                             .op = Op::AVG};
  REQUIRE(mean.tasks_in_share(4) == 1);
  mean.do_task(buffers, 2, 0);
  REQUIRE(total.equal(torch::stack(terms).to(at::kDouble).mean(0).chunk(4)[2]));

  shm::Collective narrowing = mean;
  narrowing.output_dtype = at::kChar;
  require_refusal([&] { narrowing.check(); }, {"shared memory can't do a reduce-scatter"});
}

TEST_CASE("a rank that is ahead does the work of those behind", "[backend]") {
  Rings group(3);
  const std::array results{&group.post_sum(0, 1), &group.post_sum(1, 2), &group.post_sum(2, 4)};
  group[2].complete(0);
  REQUIRE(std::ranges::all_of(results, [](const double* sum) { return *sum == 7; }));
}

TEST_CASE("a long wait sleeps, and a late rank wakes it", "[backend]") {
  const auto cpu_seconds = [] {
    timespec time{};
    ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) + (1e-9 * static_cast<double>(time.tv_nsec));
  };
  Rings group(2);
  const double& sum = group.post_sum(0, 1);
  const std::jthread late([&] {
    std::this_thread::sleep_for(milliseconds(400));
    group.post_sum(1, 2);
  });
  const double before = cpu_seconds();
  group[0].complete(0);
  REQUIRE(cpu_seconds() - before < 0.05);
  REQUIRE(sum == 3);
}

TEST_CASE("a wait that can't end says why", "[backend]") {
  Rings group(2, milliseconds(150));
  group.post_sum(0, 1);
  REQUIRE_THROWS_WITH(group[0].complete(0), "timed out after 150 ms");
  group[1].close();
  REQUIRE_THROWS_WITH(group[0].complete(0), "rank 1 of the group has closed it");
  group[1].post({.kind = shm::Collective::Kind::Broadcast},
                {.input = shm::Arena::own().base(), .output = shm::Arena::own().base()});
  REQUIRE_THROWS_WITH(group[0].complete(0),
                      ContainsSubstring("issued an all-reduce of 1 x Double") &&
                          ContainsSubstring("rank 1 a broadcast"));
}

TEST_CASE("ranks that choose otherwise all end up on one backend", "[backend]") {
  const auto choose = [](const std::string& others) {
    return detail::share_memory(new_gloo_group(), rank() == 0 ? "gloo" : others,
                                std::chrono::seconds(60));
  };
  REQUIRE(choose("")->getBackendName() == "gloo");
  require_disagreement([&] { choose("shm"); }, {"FSDP_BACKEND is shm, but it is gloo on another"});
}

TEST_CASE("the arena is the user's alone, has no name, and gives its pages back", "[backend]") {
  shm::Arena& arena = shm::Arena::own();
  const auto status = [&] {
    struct stat found{};
    REQUIRE(::stat(arena.locator().substr(0, arena.locator().find(':')).c_str(), &found) == 0);
    return found;
  };
  REQUIRE((status().st_mode & 0777U) == 0600U);
  REQUIRE(status().st_nlink == 0);

  constexpr std::int64_t kBytes = 8'388'608;
  shm::Arena::Block block = arena.allocate(kBytes);
  const char* const address = block.get();
  const std::int64_t held = status().st_blocks * 512;
  block.reset();
  REQUIRE(held - (status().st_blocks * 512) >= kBytes - 8192);
  REQUIRE(arena.allocate(kBytes).get() == address);
  REQUIRE_THROWS_WITH(arena.allocate(1LL << 60), ContainsSubstring("not enough memory"));
}

}  // namespace
}  // namespace fsdp::test

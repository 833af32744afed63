#include "support/saved.h"

#include <ftw.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <numeric>
#include <sstream>

#include "state/files/checksum.h"

namespace fsdp::test {

Awkward::Awkward(std::uint64_t seed) {
  torch::manual_seed(seed);
  tokens = register_module("tokens", nn::Embedding(11, 6));
  hidden = register_module("hidden", nn::Linear(6, 6));
  unused = register_module("unused", nn::Linear(2, 3));
  head = register_module("head", nn::Linear(nn::LinearOptions(6, 11).bias(false)));
  scale = register_parameter("scale", torch::rand({}) + 1);
  one_row = register_parameter("one_row", torch::randn({1, 6}));
  empty = register_parameter("empty", torch::randn({0, 4}));
  wide = register_parameter("wide", torch::randn({6}, torch::kDouble));
  register_parameter("replicated", torch::randn({6}));
  register_parameter("tied", tokens->weight);
  count = register_buffer("count", torch::randint(100, {}, torch::kLong));
  register_buffer("mask", torch::rand({5}) > 0.5);
}

Tensor Awkward::loss(int rank, int step) {
  const Tensor x = tokens(token_batch(rank, step, {8}, 11)) + one_row + parameters(false)[4];
  const Tensor y = (hidden(x).tanh() * wide).to(x.scalar_type());
  return (head(y) * scale + y.matmul(tokens->weight.t())).square().mean() + empty.sum();
}

void Awkward::train_steps(torch::optim::Optimizer& optimizer, int first, int end) {
  for (int step = first; step < end; ++step) {
    optimizer.zero_grad();
    loss(rank(), step).backward();
    optimizer.step();
    count += 1;
  }
}

StateDict plain_state(const nn::Module& module) {
  StateDict state = module.named_parameters();
  state.update(module.named_buffers());
  return state;
}

void require_same(const StateDict& found, const StateDict& expected, double tolerance) {
  const auto sorted_keys = [](const StateDict& state) {
    std::vector<std::string> keys = state.keys();
    std::ranges::sort(keys);
    return keys;
  };
  REQUIRE(sorted_keys(found) == sorted_keys(expected));
  for (const auto& item : expected) {
    INFO("tensor: " << item.key());
    const Tensor tensor = found[item.key()].detach().cpu();
    REQUIRE(tensor.scalar_type() == item->scalar_type());
    REQUIRE(tensor.sizes() == item->sizes());
    REQUIRE(torch::allclose(tensor, item->detach().cpu(), tolerance, tolerance));
  }
}

void require_same(const OptimizerStateDict& found, const OptimizerStateDict& expected) {
  REQUIRE(found.type == expected.type);
  REQUIRE(found.scalar_fields == expected.scalar_fields);
  REQUIRE(found.param_groups.size() == expected.param_groups.size());
  for (std::size_t i = 0; i < found.param_groups.size(); ++i) {
    REQUIRE(found.param_groups[i].params == expected.param_groups[i].params);
    REQUIRE((found.param_groups[i].options == expected.param_groups[i].options));
  }
  require_same(found.state, expected.state);
}

SharedFolder::SharedFolder() {
  static int folders = 0;
  const auto job = collectives::broadcast(torch::tensor(::getpid()), 0, world()).item<int>();
  path_ = fs::temp_directory_path() / c10::str("libfsdp-test-", job, "-", folders++);
  on_rank_0([&] {
    remove_tree(path_);
    fs::create_directory(path_);
  });
}

// NOLINTNEXTLINE(bugprone-exception-escape): that would fail the test, as it should.
SharedFolder::~SharedFolder() {
  if (std::uncaught_exceptions() == 0) {  // After a failure it stays, to be looked at.
    on_rank_0([&] { remove_tree(path_); });
  }
}

void on_rank_0(const std::function<void()>& work) {
  collectives::barrier(world());
  if (rank() == 0) {
    work();
  }
  collectives::barrier(world());
}

void in_world_of(int size, const std::function<void(const World&)>& work) {
  static int worlds = 0;
  const std::string name = c10::str("part-", worlds++);
  std::optional<World> part;
  if (rank() < size) {
    std::vector<int> members(size);
    std::iota(members.begin(), members.end(), 0);
    part.emplace(own_groups(name, members));
    work(*part);
  }
  collectives::barrier(world());
}

void remove_tree(const fs::path& folder) {
  constexpr int kMaxOpenFolders = 16;
  const auto remove_entry = [](const char* path, const struct stat*, int, FTW*) {
    static_cast<void>(std::remove(path));
    return 0;
  };
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it is safe without FTW_CHDIR.
  ::nftw(folder.c_str(), remove_entry, kMaxOpenFolders, FTW_DEPTH + FTW_PHYS);
}

std::string read_file(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

void write_file(const fs::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

std::vector<std::string> entries_of(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  REQUIRE_THAT(text, ContainsSubstring(from));
  return text.replace(text.find(from), from.size(), to);
}

std::string resealed(std::string manifest) {
  constexpr std::size_t kAt = std::string_view(R"({"libfsdp_checksum":")").size();
  manifest.resize(std::max(manifest.size(), kAt + detail::kChecksumDigits));
  return manifest.replace(kAt, detail::kChecksumDigits,
                          detail::checksum_of(manifest.substr(kAt + detail::kChecksumDigits)));
}

std::string safetensors_file(const std::string& header, const std::string& data) {
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{header.size()});
  return std::string(length.data(), length.size()) + header + data;
}

void require_file_error(const std::function<void()>& work,
                        std::initializer_list<std::string> phrases) {
  std::string message = "nothing was thrown";
  try {
    work();
  } catch (const CheckpointError& error) {
    message = error.what();
  }
  for (const std::string& phrase : phrases) {
    REQUIRE_THAT(message, ContainsSubstring(phrase));
  }
  const Tensor own = torch::tensor(static_cast<std::int64_t>(detail::digest_of(message)));
  REQUIRE(collectives::all_gather(own, world()).eq(own).all().item<bool>());
}

}  // namespace fsdp::test

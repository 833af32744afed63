#include <catch2/generators/catch_generators.hpp>
#include <cstdlib>

#include "support/saved.h"

namespace fsdp::test {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): no save is under way at these times.
// Pairs of ranks pose as hosts, each with a memory of its own.
class Hosts {
 public:
  Hosts() { move_to(rank() / 2); }
  ~Hosts() {
    ::unsetenv("FSDP_MEMORY_DIR");
    before_ ? ::setenv("FSDP_HOST", before_->c_str(), 1) : ::unsetenv("FSDP_HOST");
  }
  Hosts(const Hosts&) = delete;
  Hosts& operator=(const Hosts&) = delete;

  void move_to(int host, std::optional<int> name = {}) const {
    fs::create_directory(memory_of(host));
    ::setenv("FSDP_HOST", std::to_string(name.value_or(host)).c_str(), 1);
    ::setenv("FSDP_MEMORY_DIR", memory_of(host).c_str(), 1);
  }
  [[nodiscard]] fs::path memory_of(int host) const { return folder_ / std::to_string(host); }
  [[nodiscard]] fs::path parent() const { return folder_ / "checkpoints"; }

 private:
  SharedFolder folder_;
  std::optional<std::string> before_ = c10::utils::get_env("FSDP_HOST");
};
// NOLINTEND(concurrency-mt-unsafe)

struct Resumable {
  explicit Resumable(std::uint64_t seed, const ShardOptions& options = {}) : model(seed) {
    shard_children(model, options);
    optimizer = std::make_unique<torch::optim::Adam>(distinct_parameters(model));
  }

  void keep(const Hosts& hosts, int step) {
    model.train_steps(*optimizer, step - 1, step);
    save_checkpoint_in_memory(hosts.parent(), model, *optimizer,
                              {.step = step, .rank_values = {{"rank", rank()}}})
        .wait();
  }

  // NOLINTNEXTLINE(readability-make-member-function-const): it changes the model.
  LoadedCheckpoint resume(const Hosts& hosts) {
    return load_latest_checkpoint(hosts.parent(), model, *optimizer).value_or(LoadedCheckpoint());
  }

  Awkward model;
  std::unique_ptr<torch::optim::Adam> optimizer;
};

TEST_CASE("a job resumes from memory, whichever host it has lost", "[state][in_memory]") {
  const int hosts_in_job = (ranks() + 1) / 2;
  for (const Mesh& mesh : all_meshes()) {
    const Hosts hosts;
    Resumable first(1, {.mesh = mesh});
    REQUIRE_FALSE(first.resume(hosts).step);
    for (const int step : {1, 2, 3}) {
      first.keep(hosts, step);
    }
    const StateDict weights = full_state_dict(first.model);
    const OptimizerStateDict moments = full_optimizer_state_dict(first.model, *first.optimizer);
    for (int lost = 0; lost < hosts_in_job; ++lost) {
      // The ranks come back in another order, and those of the lost host on a new one.
      const int host = (ranks() - 1 - rank()) / 2;
      hosts.move_to(host == lost && hosts_in_job > 1 ? hosts_in_job : host);
      Resumable second(2);
      const LoadedCheckpoint loaded = second.resume(hosts);
      REQUIRE(loaded.from_memory);
      REQUIRE(loaded.step == 3);
      REQUIRE(loaded.rank_values.at("rank").toInt() == rank());
      require_same(full_state_dict(second.model), weights);
      require_same(full_optimizer_state_dict(second.model, *second.optimizer), moments);
    }
    hosts.move_to(rank() == 1 ? hosts_in_job : rank() / 2, /*name=*/rank() / 2);  // In a container.
    REQUIRE(first.resume(hosts).step == 3);
    in_world_of(1, [&](const World& alone) {
      hosts.move_to(0);
      Resumable fewer(2, {.world = alone});
      REQUIRE(fewer.resume(hosts).from_memory == (hosts_in_job <= 2));
      if (hosts_in_job <= 2) {
        require_same(full_state_dict(fewer.model), weights);
      }
    });
  }
}

TEST_CASE("memory counts only while it is later than the disk, and whole", "[state][in_memory]") {
  const Hosts hosts;
  Resumable job(1);
  const auto save = [&](int step) {
    save_checkpoint(hosts.parent() / c10::str("step-", step), job.model, *job.optimizer,
                    {.step = step});
  };
  const auto require_resumed = [&](std::optional<std::int64_t> step, bool from_memory) {
    const LoadedCheckpoint loaded = job.resume(hosts);
    REQUIRE(loaded.step == step);
    REQUIRE(loaded.from_memory == from_memory);
  };
  const auto in_all_slots = [&](const std::string& name, const auto& change) {
    on_rank_0([&] {
      for (const auto& entry : fs::recursive_directory_iterator(hosts.parent().parent_path())) {
        if (entry.path().filename() == name && fs::exists(entry.path().parent_path() / "label")) {
          change(entry.path());
        }
      }
    });
  };
  job.keep(hosts, 1);
  on_rank_0([&] { remove_tree(hosts.parent()); });
  require_resumed(std::nullopt, false);

  save(1);
  job.keep(hosts, 2);
  save_checkpoint(hosts.parent() / "best", job.model);
  require_resumed(2, true);
  save(3);
  require_resumed(3, false);
  job.keep(hosts, 4);
  on_rank_0([&] { remove_tree(hosts.parent() / "step-3"); });
  require_resumed(2, true);

  job.keep(hosts, 5);
  job.keep(hosts, 6);
  in_all_slots("manifest.json", [](const fs::path& path) {  // As if a kill had cut the save short.
    if (read_file(path).find(R"("step":6)") != std::string::npos) {
      fs::remove(path.parent_path() / "label");
    }
  });
  require_resumed(5, true);
  in_all_slots("rank-00000.safetensors", [](const fs::path& path) {
    std::string bytes = read_file(path);
    ++bytes[20];
    write_file(path, bytes);
  });
  require_resumed(1, false);
  require_refusal(
      [&] {
        save_checkpoint_in_memory(hosts.parent(), job.model, *job.optimizer, {.keep_last = 1})
            .wait();
      },
      {"no keep_last"});
}

}  // namespace
}  // namespace fsdp::test

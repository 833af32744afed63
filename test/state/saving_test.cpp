// What a save may touch, and which checkpoints are found and kept.

#include <c10/util/ScopeExit.h>
#include <sys/fsuid.h>
#include <sys/stat.h>
#include <unistd.h>

#include <catch2/generators/catch_generators.hpp>

#include "state/files/leftovers.h"
#include "support/saved.h"

namespace fsdp::test {
namespace {

using Entries = std::vector<std::string>;

struct Saver {
  Saver() {
    shard(model);
    optimizer = std::make_unique<torch::optim::Adam>(model.parameters());
  }

  void save(const std::string& name, const SaveOptions& options = {}) const {
    save_checkpoint(folder / name, model, *optimizer, options);
  }

  void save_steps(const std::string& prefix, std::initializer_list<int> steps,
                  std::optional<int> keep_last = std::nullopt) const {
    for (const int step : steps) {
      save(c10::str(prefix, step), {.step = step, .keep_last = keep_last});
    }
  }

  // No rank goes on to change the folder before all have looked.
  [[nodiscard]] Entries entries(const std::string& name = "") const {
    Entries found = entries_of(folder / name);
    collectives::barrier(world());
    return found;
  }

  [[nodiscard]] std::string latest() const {
    const auto found = latest_checkpoint(folder.path());
    collectives::barrier(world());
    return found ? found->filename() : "";
  }

  SharedFolder folder;
  Stack model{2};
  std::unique_ptr<torch::optim::Adam> optimizer;
};

// It differs if the entry was replaced, or its owner or permissions have changed.
std::string identity_of(const fs::path& path) {
  struct stat status{};
  REQUIRE(::lstat(path.c_str(), &status) == 0);
  return c10::str(status.st_ino, " ", status.st_uid, ":", status.st_gid, " ", status.st_mode);
}

TEST_CASE("pruning touches only the series that is saved", "[state][saving]") {
  Saver run;
  for (const char* const name : {"best", "best-step-3", "gpt2", "step-3-ema", "step-03-seed4"}) {
    run.save(name, {.step = 3});
  }
  for (const int step : {9, 10}) {
    run.save_steps("critic-", {step}, 1);
    run.save_steps("step-", {step}, 1);
    run.save(fmt::format("step-{:02}-seed5", step), {.step = step, .keep_last = 1});
    run.save(c10::str("epoch", step - 8), {.step = step, .keep_last = 1});
  }
  run.save("last", {.step = 10, .keep_last = 1});
  REQUIRE(run.entries() == Entries{"best", "best-step-3", "critic-10", "epoch2", "gpt2", "last",
                                   "step-03-seed4", "step-10", "step-10-seed5", "step-3-ema"});
}

TEST_CASE("keep_last_checkpoints prunes the series of the latest", "[state][saving]") {
  Saver run;
  run.save_steps("other-", {1, 2});
  run.save_steps("step-", {1, 2, 3, 4});
  run.save("best");
  keep_last_checkpoints(run.folder.path(), 2);  // On all ranks at once.
  collectives::barrier(world());
  REQUIRE(run.entries() == Entries{"best", "other-1", "other-2", "step-3", "step-4"});
  require_refusal([&] { keep_last_checkpoints(run.folder.path(), 0); }, {"1 or more"});
}

TEST_CASE("pruning keeps to the parent that the caller named", "[state][saving]") {
  Saver run;
  run.save_steps("far/step-", {1, 2});
  run.save_steps("near/step-", {1});
  on_rank_0([&] { fs::create_directory_symlink("../far/step-2", run.folder / "near/step-2"); });
  run.save("near/step-2/", {.step = 2, .keep_last = 1});
  REQUIRE(run.entries("far") == Entries{"step-1", "step-2"});
  REQUIRE(run.entries("near") == Entries{"step-2"});
}

TEST_CASE("pruning spares what a link names, and counts only whole checkpoints",
          "[state][saving]") {
  Saver run;
  run.save_steps("", {1, 2, 3, 4});
  on_rank_0([&] {
    fs::create_directory_symlink("1", run.folder / "best");
    fs::remove(run.folder / "4/rank-00000.safetensors");
    keep_last_checkpoints(run.folder.path(), 1);
  });
  REQUIRE(run.entries() == Entries{"1", "3", "4", "best"});
}

TEST_CASE("pruning removes only the files that a manifest lists", "[state][saving]") {
  Saver run;
  run.save_steps("step-", {1, 2});
  on_rank_0([&] {
    write_file(run.folder / "step-1/eval.csv", "kept");
    write_file(run.folder / "step-1/rank-00009.safetensors", "kept");
    const fs::path piece = run.folder / "step-1/rank-00000.safetensors";
    write_file(piece, std::string(fs::file_size(piece), 'x'));  // It is no longer ours.
  });
  run.save_steps("step-", {3}, 1);
  REQUIRE(run.entries() == Entries{"step-1", "step-3"});
  REQUIRE(run.entries("step-1") ==
          Entries{"eval.csv", "rank-00000.safetensors", "rank-00009.safetensors"});
  REQUIRE(run.latest() == "step-3");
}

TEST_CASE("a run that goes back resumes and keeps its new branch", "[state][saving]") {
  Saver run;
  run.save_steps("step-", {100, 200, 300}, 3);
  on_rank_0([&] {  // Its host's clock was far ahead.
    const fs::path manifest = run.folder / "step-300/manifest.json";
    write_file(manifest, resealed(replaced(read_file(manifest), "saved_at\":", "saved_at\":9")));
  });
  run.save_steps("step-", {110}, 3);
  REQUIRE(run.latest() == "step-110");
  run.save_steps("step-", {120, 130}, 3);
  REQUIRE(run.entries() == Entries{"step-110", "step-120", "step-130"});
  run.save_steps("step-", {120});
  REQUIRE(run.latest() == "step-120");
}

TEST_CASE("the latest checkpoint is the one to resume from", "[state][saving]") {
  Saver run;
  REQUIRE_FALSE(latest_checkpoint(run.folder / "absent"));
  on_rank_0([&] {
    fs::create_directory(run.folder / "adapters-1");
    write_file(run.folder / "adapters-1/manifest.json", "{}");
    write_file(run.folder / "adapters-1/rank-8.safetensors", safetensors_file("{}", ""));
    write_file(run.folder / "notes-1", "");
  });
  REQUIRE(run.latest().empty());
  save_checkpoint(run.folder / "first", run.model, {.step = 200});
  save_checkpoint(run.folder / "a-second", run.model);
  REQUIRE(run.latest() == "a-second");
  run.save_steps("step-", {100});
  save_checkpoint(run.folder / "best", run.model, {.step = 100});
  REQUIRE(run.latest() == "step-100");

  on_rank_0([&] { write_file(run.folder / "best/manifest.json", "{"); });
  require_file_error([&] { latest_checkpoint(run.folder.path()); }, {"best", "is moved away"});
  run.save_steps("step-", {101}, 1);  // Another series is not its concern.
  REQUIRE_FALSE(fs::exists(run.folder / "step-100"));
}

TEST_CASE("checkpoints of format version 1 come first, and can be replaced and pruned",
          "[state][saving]") {
  Saver run;
  on_rank_0([&] {
    for (const char* const name : {"step-1", "step-7", "step-8"}) {
      fs::copy(fs::path(FSDP_TEST_DIR) / "state/version-1", run.folder / name);
    }
  });
  REQUIRE(run.latest() == "step-8");
  run.save_steps("step-", {1, 0}, 3);
  REQUIRE(run.latest() == "step-0");
  REQUIRE(run.entries() == Entries{"step-0", "step-1", "step-8"});
  REQUIRE(std::ssize(run.entries("step-1")) == ranks() + 1);
}

TEST_CASE("a save refuses a file of the user's that is in its way", "[state][saving]") {
  Saver run;
  run.save("saved");
  on_rank_0([&] { fs::create_directory(run.folder / "empty"); });
  const auto refuse = [&](const std::string& folder, const std::string& name) {
    on_rank_0([&] { write_file(run.folder / folder / name, "{}"); });
    const Entries before = run.entries(folder);
    require_file_error([&] { run.save(folder); }, {"'" + name + "'", "Move it away"});
    REQUIRE(run.entries(folder) == before);
    REQUIRE(read_file(run.folder / folder / name) == "{}");
    on_rank_0([&] { fs::remove(run.folder / folder / name); });
  };
  for (const char* const name : {"rank-8.safetensors", "rank-00000.safetensors", "manifest.json"}) {
    refuse("empty", name);
    refuse("saved", name);
  }
}

TEST_CASE("an export replaces only the folder's model", "[state][saving]") {
  Saver run;
  const auto split = [&] {
    save_pretrained(run.folder.path(), run.model, {.max_file_bytes = 200});
  };
  const fs::path part = run.folder / "model-00002-of-00002.safetensors";
  on_rank_0([&] {
    write_file(run.folder / "model-00001-of-00007.safetensors", "kept");
    write_file(run.folder / "rank-8.safetensors", "kept");
  });
  split();
  split();
  REQUIRE(run.entries().size() == 5);
  save_pretrained(run.folder.path(), run.model);
  REQUIRE(run.entries() ==
          Entries{"model-00001-of-00007.safetensors", "model.safetensors", "rank-8.safetensors"});
  on_rank_0([&] { write_file(part, "kept"); });
  require_file_error(split, {part.filename(), "Move it away"});
  REQUIRE(read_file(part) == "kept");
  on_rank_0([&] { fs::remove(part); });
  split();
  REQUIRE_FALSE(fs::exists(run.folder / "model.safetensors"));
}

TEST_CASE("the folder and all else in it stay what they were", "[state][saving]") {
  Saver run;
  const bool exporting = GENERATE(false, true);
  const fs::path out = run.folder / "out";
  on_rank_0([&] {
    fs::create_directories(out / "logs");
    write_file(out / "logs/today", "a log");
    fs::create_symlink("logs/today", out / "newest");
    fs::create_directory_symlink("out", run.folder / "link");
    REQUIRE((::geteuid() != 0 || ::chown(out.c_str(), 1234, 4321) == 0));
    fs::permissions(out, static_cast<fs::perms>(02770));
  });
  const auto identities = [&] {
    return std::vector{identity_of(out), identity_of(out / "logs"), identity_of(out / "logs/today"),
                       identity_of(out / "newest"), identity_of(run.folder / "link")};
  };
  const auto before = identities();
  const fs::path working = fs::current_path();
  fs::current_path(out);
  const auto back = c10::make_scope_exit([&] { fs::current_path(working); });
  for (const fs::path& path : {out, out / "", run.folder / "link", fs::path(".")}) {
    exporting ? save_pretrained(path, run.model, {.max_file_bytes = 200})
              : save_checkpoint(path, run.model);
    REQUIRE(identities() == before);
    REQUIRE(run.entries() == Entries{"link", "out"});
    REQUIRE(std::ssize(run.entries("out")) == 3 + (exporting ? 2 : ranks()));
    load_pretrained(path, run.model);
  }
  const fs::path list = out / (exporting ? "model.safetensors.index.json" : "manifest.json");
  REQUIRE((::geteuid() != 0 || identity_of(list).find(":4321 ") != std::string::npos));
}

TEST_CASE("a save works in a parent that it may neither write nor list", "[state][saving]") {
  constexpr uid_t kNobody = 65534;
  Saver run;
  on_rank_0([&] {
    fs::create_directory(run.folder / "step-1");
    fs::permissions(run.folder / "step-1", fs::perms::all);
    fs::permissions(run.folder.path(), static_cast<fs::perms>(0111));
  });
  {
    ::setfsuid(kNobody);  // Root could anyway. For anyone else this does nothing.
    const auto back = c10::make_scope_exit([] { ::setfsuid(::geteuid()); });
    run.save_steps("step-", {1, 1});
  }
  on_rank_0([&] { fs::permissions(run.folder.path(), fs::perms::owner_all); });
  REQUIRE(run.latest() == "step-1");
}

TEST_CASE("a save leaves alone one that is still running in its folder", "[state][saving]") {
  Saver run;
  const fs::path staging = run.folder / "step-1/.fsdp-checkpoint-staging-elsewhere-0";
  std::optional<detail::StagingLock> lock;
  on_rank_0([&] {
    fs::create_directories(staging);
    write_file(staging / "rank-00000.safetensors", "half");
    lock.emplace(staging);
  });
  require_file_error([&] { run.save("step-1"); }, {"another process is saving"});
  lock.reset();
  run.save_steps("step-", {2}, 1);  // It can't see the locks of another host.
  REQUIRE(read_file(staging / "rank-00000.safetensors") == "half");
  run.save("step-1");
  REQUIRE_FALSE(fs::exists(staging));
}

}  // namespace
}  // namespace fsdp::test

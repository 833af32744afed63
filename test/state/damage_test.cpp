#include <sys/fsuid.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>

#include "support/saved.h"

namespace fsdp::test {
namespace {

// A model with a checkpoint from before its last step, and one from after.
struct Saved {
  Saved() {
    shard_children(model);
    optimizer = std::make_unique<torch::optim::Adam>(model.parameters());
    take_step(model, *optimizer, 0);
    save_checkpoint(folder / "good", model, *optimizer);
    take_step(model, *optimizer, 1);
    save_checkpoint(folder / "other", model, *optimizer);
    weights = full_state_dict(model);
    moments = full_optimizer_state_dict(model, *optimizer);
  }

  void require_rejected(const std::function<void()>& damage,
                        std::initializer_list<std::string> phrases) const {
    on_rank_0([&] {
      remove_tree(bad);
      fs::copy(folder / "good", bad);
      damage();
    });
    require_file_error([&] { load_checkpoint(bad, model, *optimizer); }, phrases);
    require_same(full_state_dict(model), weights);
    require_same(full_optimizer_state_dict(model, *optimizer), moments);
  }

  void require_whole(const fs::path& path) const {
    Stack plain(2, 64);
    load_checkpoint(path, plain);
    require_same(plain_state(plain), weights);
  }

  SharedFolder folder;
  fs::path bad = folder / "bad";
  std::string last_piece = c10::str("rank-0000", ranks() - 1, ".safetensors");
  Stack model{2, 64};
  std::unique_ptr<torch::optim::Adam> optimizer;
  StateDict weights;
  OptimizerStateDict moments;
};

// While one lives, the last rank can't write more than a kilobyte to a file.
class FullDisk {
 public:
  FullDisk() {
    ::getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit small{.rlim_cur = 1024, .rlim_max = before_.rlim_max};
    static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
    ::setrlimit(RLIMIT_FSIZE, rank() == ranks() - 1 ? &small : &before_);
  }
  ~FullDisk() { ::setrlimit(RLIMIT_FSIZE, &before_); }
  FullDisk(const FullDisk&) = delete;
  FullDisk& operator=(const FullDisk&) = delete;

 private:
  rlimit before_{};
};

TEST_CASE("a damaged piece is named on every rank, and nothing is loaded", "[state][damage]") {
  Saved saved;
  const std::string name = saved.last_piece;
  const fs::path piece = saved.bad / name;
  const auto flip = [&](std::size_t at) {
    std::string bytes = read_file(piece);
    ++bytes[at];
    write_file(piece, bytes);
  };
  saved.require_rejected([&] { fs::remove(piece); }, {name, "tensor 'layer", "No such file"});
  saved.require_rejected([&] { fs::resize_file(piece, fs::file_size(piece) / 2); },
                         {name, "tensor 'layer", "truncated"});
  saved.require_rejected([&] { fs::resize_file(piece, 3); }, {name, "truncated"});
  saved.require_rejected([&] { fs::resize_file(piece, fs::file_size(piece) + 1); },
                         {name, "bytes follow"});
  // Before the generators' state lies the last optimizer tensor, which is the last to be loaded.
  saved.require_rejected([&] { flip(fs::file_size(piece) - 6000); },
                         {name, "tensor 'state.layer1.", "corrupt"});
  saved.require_rejected([&] { flip(fs::file_size(piece) - 1); }, {name, "generators", "corrupt"});
  saved.require_rejected([&] { flip(7); }, {name, "not a safetensors file", "limit is 100000000"});
  saved.require_rejected(
      [&] { fs::copy(saved.folder / "other" / name, piece, fs::copy_options::overwrite_existing); },
      {name, "tensor 'layer", "from another checkpoint"});
  saved.require_rejected(
      [&] {
        fs::remove(piece);
        ::mkfifo(piece.c_str(), S_IRWXU);
      },
      {name, "not a regular file"});
}

TEST_CASE("a damaged manifest is named on every rank", "[state][damage]") {
  Saved saved;
  const fs::path manifest = saved.bad / "manifest.json";
  const auto edit = [&](const std::string& from, const std::string& to, bool reseal) {
    return [=] {
      const std::string text = replaced(read_file(manifest), from, to);
      write_file(manifest, reseal ? resealed(text) : text);
    };
  };
  saved.require_rejected([&] { fs::remove(manifest); }, {"manifest.json", "No such file"});
  saved.require_rejected([&] { fs::resize_file(manifest, 500); },
                         {"manifest.json", "JSON is invalid"});
  saved.require_rejected([&] { write_file(manifest, "[]"); }, {"not a libfsdp manifest"});
  saved.require_rejected([&] { write_file(manifest, std::string(100000, '[')); }, {"nested"});
  saved.require_rejected(edit(R"("lr":0.001)", R"("lr":0.003)", false),
                         {"manifest.json", "checksum"});
  saved.require_rejected(edit(R"("version":2)", R"("version":3)", false),
                         {"format version 3", "Upgrade"});
  saved.require_rejected(edit(R"("name":"rank-)", R"("name":"../good/rank-)", true),
                         {"not inside the folder"});
  saved.require_rejected(edit(R"("shape":[64,64])", R"("shape":[64,4611686018427387904])", true),
                         {"tensor 'layer0.weight'", "too large"});
  saved.require_rejected(edit(R"("shape":[64,64])", R"("shape":[65,64])", true),
                         {"tensor 'layer0.weight'", "a piece is missing"});
  saved.require_rejected([&] { remove_tree(saved.bad); }, {"bad", "No such file"});
  require_file_error([&] { load_checkpoint(saved.folder.path(), saved.model); },
                     {"latest_checkpoint"});
  require_file_error([&] { load_checkpoint("", saved.model); }, {"path is empty"});
}

TEST_CASE("a checkpoint of another model is refused", "[state][damage]") {
  Saved saved;
  const fs::path good = saved.folder / "good";
  Stack narrower(2, 32);
  Stack deeper(3, 64);
  shard(narrower);
  shard(deeper);
  require_refusal(
      [&] { load_checkpoint(good, narrower, {.strict = false}); },
      {"'layer0.weight' is Float[64, 64] in '" + good.string(), "expected Float[32, 32]"});
  require_refusal([&] { load_checkpoint(good, deeper); },
                  {good, "2 missing: 'layer2.weight', 'layer2.bias'"});
  REQUIRE(load_checkpoint(saved.folder / "other", deeper, {.strict = false}).missing.size() == 2);
  REQUIRE(full_state_dict(deeper)["layer1.weight"].equal(saved.weights["layer1.weight"]));

  save_checkpoint(good, saved.model);
  require_refusal([&] { load_checkpoint(good, saved.model, *saved.optimizer); },
                  {"holds no optimizer"});
  if (ranks() > 1) {
    require_file_error(
        [&] { load_checkpoint(rank() == 0 ? good : saved.folder / "other", saved.model); },
        {"the same checkpoint"});
  }
  require_disagreement([&] { save_checkpoint(saved.folder / std::to_string(rank()), saved.model); },
                       {"the folder '"});
}

TEST_CASE("a failed save leaves the earlier checkpoint whole", "[state][damage]") {
  Saved saved;
  const fs::path path = saved.folder / "other";
  take_step(saved.model, *saved.optimizer, 2);
  const auto on_full_disk = [&](const std::function<void()>& save) {
    require_file_error(
        [&] {
          const FullDisk full;
          save();
        },
        {saved.last_piece, "tensor 'layer", "File too large"});
    collectives::barrier(world());
    REQUIRE(entries_of(saved.folder.path()) == std::vector<std::string>{"good", "other"});
    saved.require_whole(path);
  };
  on_full_disk([&] { save_checkpoint(path, saved.model); });
  on_full_disk([&] { save_checkpoint_async(path, saved.model).wait(); });
  on_full_disk([&] { const PendingSave dropped = save_checkpoint_async(path, saved.model); });
}

TEST_CASE("the next save or load reports a background save that failed", "[state][damage]") {
  Saved saved;
  const fs::path next = saved.folder / "next";
  const auto fail_unheard = [&] {
    const FullDisk full;
    PendingSave pending = save_checkpoint_async(saved.folder / "lost", saved.model);
    static_cast<void>(latest_checkpoint(saved.folder.path()));  // It waits.
    return pending;
  };
  for (const std::function<void()>& call : std::vector<std::function<void()>>{
           [&] { save_checkpoint(next, saved.model); },
           [&] { save_checkpoint_async(next, saved.model).wait(); },
           [&] { save_pretrained(next, saved.model); },
           [&] { load_checkpoint(saved.folder / "good", saved.model); },
           [&] { load_pretrained(saved.folder / "good", saved.model); }}) {
    const PendingSave pending = fail_unheard();  // Once it is reported, it may be dropped.
    require_file_error(call, {"an earlier background save failed", "lost", "File too large"});
  }
  PendingSave pending = fail_unheard();
  on_rank_0([&] { REQUIRE_THROWS_AS(pending.wait(), CheckpointError); });
  if (ranks() > 1) {
    require_file_error([&] { save_checkpoint(next, saved.model); }, {"background save failed"});
  }
  if (rank() > 0) {
    REQUIRE_THROWS_AS(pending.wait(), CheckpointError);  // It never says that all went well.
  }
  save_checkpoint(next, saved.model);
  saved.require_whole(next);
  REQUIRE(entries_of(saved.folder.path()) == std::vector<std::string>{"good", "next", "other"});
}

TEST_CASE("a read-only folder is named", "[state][damage]") {
  constexpr uid_t kNobody = 65534;
  Saved saved;
  const auto allow = [&](fs::perms permissions) {
    on_rank_0([&] {
      fs::permissions(saved.folder.path(), permissions);
      fs::permissions(saved.folder / "other", permissions);
    });
  };
  allow(static_cast<fs::perms>(0555));
  ::setfsuid(kNobody);  // Root could write anyway. For anyone else this does nothing.
  for (const char* const name : {"other", "new"}) {
    require_file_error([&] { save_checkpoint(saved.folder / name, saved.model); },
                       {saved.folder / name, "Permission denied"});
  }
  ::setfsuid(::geteuid());
  allow(fs::perms::owner_all);
  saved.require_whole(saved.folder / "other");
}

TEST_CASE("a save refuses a place that it would harm or can't write", "[state][damage]") {
  const SharedFolder folder;
  Stack model(1);
  shard(model);
  save_pretrained(folder / "model", model);
  save_checkpoint(folder / "checkpoint", model);
  on_rank_0([&] { write_file(folder / "file", "kept"); });
  require_file_error([&] { save_checkpoint(folder / "model", model); },
                     {"holds 'model.safetensors'"});
  require_file_error([&] { save_pretrained(folder / "checkpoint", model); },
                     {"it is a checkpoint"});
  require_file_error([&] { save_checkpoint(folder / "file", model); }, {"Not a directory"});
  require_file_error([&] { save_checkpoint(folder / "file/inside", model); }, {"Not a directory"});
  REQUIRE(read_file(folder / "file") == "kept");
  REQUIRE(entries_of(folder.path()) == std::vector<std::string>{"checkpoint", "file", "model"});
}

}  // namespace
}  // namespace fsdp::test

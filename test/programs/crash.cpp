// Kills ranks while they save and prune, and checks a property after each kill.
//
//   crash whole|untouched FOLDER KILLS SEED links|no-links
//
// "whole": each folder holds the last save that returned, or a later one, whole.
// "untouched": whatever is saved and pruned, no file of the user's has changed.
// With "no-links", the file system has no hard links.

#include <sys/mman.h>
#include <sys/stat.h>
#include <torch/torch.h>

#include <fstream>
#include <sstream>

#include "killing.h"

namespace {

namespace fs = std::filesystem;
using killing::counted;
using killing::require;
using killing::shared;

struct Trainer {
  Trainer() {
    fsdp::fully_shard(model);
    optimizer = std::make_unique<torch::optim::SGD>(model->parameters(),
                                                    torch::optim::SGDOptions(0).momentum(0.5));
  }

  // Every weight and every moment of a step's state is that step's number.
  void go_to(std::int64_t step) const {
    for (torch::Tensor& parameter : model->parameters()) {
      parameter.detach().fill_(step);
      auto state = std::make_unique<torch::optim::SGDParamState>();
      state->momentum_buffer(torch::full_like(parameter, step));
      optimizer->state()[parameter.unsafeGetTensorImpl()] = std::move(state);
    }
  }

  // In turn as one file, and twice as the same two.
  void export_to(const fs::path& folder, std::int64_t turn) const {
    fsdp::save_pretrained(folder, model, {.max_file_bytes = turn % 3 == 0 ? 100'000 : 20'000});
  }

  torch::nn::Sequential model{torch::nn::Linear(64, 64), torch::nn::Linear(64, 64)};
  std::unique_ptr<torch::optim::SGD> optimizer;
};

void require_of_step(const fsdp::StateDict& state, std::int64_t step) {
  require(step >= shared->saved, "a save that returned is there");
  require(state.size() == 4, "all tensors are there");
  for (const torch::Tensor& tensor : state.values()) {
    require(tensor.eq(step).all().item<bool>(), "all of it is from one step");
  }
}

void resume_and_save(const fs::path& folder, const std::function<void()>& allow_kill) {
  const Trainer trainer;
  const auto& [model, optimizer] = trainer;
  std::int64_t step = 0;
  if (shared->saved > 0) {
    fsdp::load_pretrained(folder / "model", model);
    const fsdp::StateDict exported = fsdp::full_state_dict(model);
    require_of_step(exported, exported.front()->min().item<std::int64_t>());
    for (const fs::path& path :
         {folder / "same", fsdp::latest_checkpoint(folder / "run").value_or("")}) {
      step = fsdp::load_checkpoint(path, model, *optimizer).step.value_or(-1);
      require_of_step(fsdp::full_state_dict(model), step);
      require_of_step(fsdp::full_optimizer_state_dict(model, *optimizer).state, step);
    }
  }
  fsdp::collectives::barrier();
  while (true) {
    trainer.go_to(++step);
    if (step > 1) {
      allow_kill();
    }
    fsdp::save_checkpoint(folder / "same", model, *optimizer, {.step = step});
    fsdp::save_checkpoint_async(folder / "run" / std::to_string(step), model, *optimizer,
                                {.step = step, .keep_last = 1})
        .wait();
    trainer.export_to(folder / "model", step);
    shared->saved = step;
  }
}

template <typename Names>
std::string one_of(const Names& names, std::mt19937& random) {
  return names.at(random() % names.size());
}

constexpr std::array kFolders{"step-1",   "step-2", "step-3", "critic-1",
                              "critic-2", "best",   "model"};

void save_at_random(const fs::path& folder, std::mt19937 random,
                    const std::function<void()>& allow_kill) {
  const Trainer trainer;
  const auto& [model, optimizer] = trainer;
  allow_kill();
  while (true) {
    trainer.go_to(static_cast<std::int64_t>(random() % 1000));
    const fs::path path = folder / one_of(kFolders, random);
    const int count = 1 + static_cast<int>(random() % 2);
    const auto action = random() % 4;
    try {
      if (path.filename() == "model") {
        trainer.export_to(path, static_cast<std::int64_t>(action));
      } else if (action == 0) {
        fsdp::keep_last_checkpoints(folder, count);
      } else if (action == 1) {
        fsdp::save_checkpoint(path, model);
      } else {
        fsdp::save_checkpoint_async(path, model, *optimizer, {.keep_last = count}).wait();
      }
      ++shared->saved;
    } catch (const fsdp::CheckpointError&) {
      ++shared->refused;
    }
  }
}

// Keeps files among the checkpoints, also under the names that a save uses, and in place of its
// own.
class User {
 public:
  explicit User(fs::path folder) : folder_(std::move(folder)) {}

  void act(std::mt19937& random) {
    constexpr std::array kHarmless{"eval.csv", "logs/rank-00000.safetensors", "draft", ".hidden"};
    constexpr std::array kInTheWay{"rank-00000.safetensors", "rank-00002.safetensors",
                                   "rank-8.safetensors", "manifest.json",
                                   "model-00002-of-00002.safetensors"};
    if (random() % 2 == 0) {  // Or in the end every save would be refused.
      for (const fs::path& path : std::exchange(in_the_way_, {})) {
        fs::remove(path);
        files_.erase(path);
      }
    }
    write(folder_ / one_of(kFolders, random) / one_of(kHarmless, random));
    for (int i = 0; i < 2; ++i) {
      const fs::path path = folder_ / one_of(kFolders, random) / one_of(kInTheWay, random);
      // Without its manifest, a checkpoint would block its folder and its series for good.
      if (path.filename() != "manifest.json" || !fs::exists(path)) {
        write(in_the_way_.emplace_back(path));
      }
    }
  }

  void check() const {
    for (const auto& [path, description] : files_) {
      require(describe(path) == description, path.string() + " is as the user left it");
    }
  }

 private:
  void write(const fs::path& path) {
    fs::create_directories(path.parent_path());
    fs::remove(path);
    std::ofstream(path) << "the user's " << path;
    files_[path] = describe(path);
  }

  // A file that was moved or linked has a new time of change, and a replaced folder a new inode.
  static std::string describe(const fs::path& path) {
    struct stat file{};
    struct stat parent{};
    ::lstat(path.c_str(), &file);
    ::lstat(path.parent_path().c_str(), &parent);
    std::ostringstream text;
    text << parent.st_ino << ' ' << file.st_ino << ' ' << file.st_ctim.tv_sec << ' '
         << file.st_ctim.tv_nsec << ' ' << std::ifstream(path).rdbuf();
    return text.str();
  }

  fs::path folder_;
  std::map<fs::path, std::string> files_;
  std::vector<fs::path> in_the_way_;
};

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

int fsync(int file) {
  return counted("fsync", file);
}

ssize_t pwrite(int file, const void* data, size_t bytes, off_t offset) {
  return counted("pwrite", file, data, bytes, offset);
}

int mkdir(const char* path, mode_t mode) noexcept {
  return counted("mkdir", path, mode);
}

int unlink(const char* path) noexcept {
  return counted("unlink", path);
}

int rmdir(const char* path) noexcept {
  return counted("rmdir", path);
}

int rename(const char* from, const char* to) noexcept {
  return counted("rename", from, to);
}

int link(const char* from, const char* to) noexcept {
  errno = EPERM;
  return shared->has_links ? counted("link", from, to) : -1;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const fs::path folder = arguments.at(1);
  const int kills = std::stoi(arguments.at(2));
  std::mt19937 random(std::stoi(arguments.at(3)));
  shared = new (::mmap(nullptr, sizeof(killing::Shared), PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_ANONYMOUS, -1, 0)) killing::Shared;
  shared->has_links = arguments.at(4) == "links";
  User user(folder);
  for (int round = 0; round <= kills; ++round) {  // The last checks the one before it.
    if (arguments.at(0) == "whole") {
      killing::run_round([&](const auto& allow) { resume_and_save(folder, allow); }, round, random);
    } else {
      user.act(random);
      const std::mt19937 actions(random());
      killing::run_round([&](const auto& allow) { save_at_random(folder, actions, allow); }, round,
                         random);
      user.check();
    }
  }
  require(arguments.at(0) == "whole" || (shared->saved > kills && shared->refused > 0),
          "saves both succeeded and were refused");
  std::cout << kills << " kills lost nothing; " << shared->saved << " saves returned, and "
            << shared->refused << " were refused\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

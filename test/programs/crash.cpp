// Kills ranks while they save, and checks after each kill that a checkpoint loads whole.
//
//   crash FOLDER KILLS [swap-free]
//
// A save is killed at one of its calls to the file system, drawn at random, or at a random time.
// With "swap-free", the file system can't exchange two folders. The ranks are forks of this
// process, which saves loading LibTorch for each.

#include <dlfcn.h>
#include <fsdp/fsdp.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <torch/torch.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <iostream>
#include <random>
#include <thread>

namespace {

namespace fs = std::filesystem;

struct Shared {
  std::atomic<std::int64_t> saved = 0;  // The last step whose save returned.
  std::atomic<bool> verified = false;
  std::atomic<int> calls_left = 0;  // The victim dies when this falls to 0.
  bool swap_free = false;
};

Shared* shared = nullptr;   // NOLINT(*-non-const-global-variables)
bool counts_calls = false;  // NOLINT(*-non-const-global-variables)

template <typename... Args>
int counted(const char* name, Args... args) {
  if (counts_calls && --shared->calls_left == 0) {
    static_cast<void>(std::raise(SIGKILL));
  }
  return reinterpret_cast<int (*)(Args...)>(::dlsym(RTLD_NEXT, name))(args...);
}

void require(bool condition, const std::string& claim) {
  if (!condition) {
    throw std::logic_error("it is not so that " + claim);
  }
}

// Every weight and every moment of a step's state is that step's number.
void be_rank(const fs::path& folder, int round, bool victim) {
  torch::nn::Sequential model(torch::nn::Linear(64, 64), torch::nn::Linear(64, 64));
  fsdp::fully_shard(model);
  torch::optim::SGD optimizer(model->parameters(), torch::optim::SGDOptions(0).momentum(0.5));
  std::int64_t step = 0;
  for (const auto& path :
       {std::optional(folder / "same"), fsdp::latest_checkpoint(folder / "run")}) {
    if (round > 0) {
      step = fsdp::load_checkpoint(path.value_or(""), model, optimizer).step.value_or(-1);
      require(step >= shared->saved, "a save that returned is there");
      for (const auto& state : {fsdp::full_state_dict(model),
                                fsdp::full_optimizer_state_dict(model, optimizer).state}) {
        require(state.size() == 4, "all tensors are there");
        for (const torch::Tensor& tensor : state.values()) {
          require(tensor.eq(step).all().item<bool>(), "all of it is from one step");
        }
      }
    }
  }
  fsdp::collectives::barrier();
  step = std::max<std::int64_t>(step, shared->saved) + 1;
  while (true) {
    for (torch::Tensor& parameter : model->parameters()) {
      parameter.detach().fill_(step);
      auto state = std::make_unique<torch::optim::SGDParamState>();
      state->momentum_buffer(torch::full_like(parameter, step));
      optimizer.state()[parameter.unsafeGetTensorImpl()] = std::move(state);
    }
    shared->verified = shared->saved > 0;
    counts_calls = victim && shared->verified;
    fsdp::save_checkpoint(folder / "same", model, optimizer, {.step = step});
    fsdp::save_checkpoint_async(folder / "run" / std::to_string(step), model, optimizer,
                                {.step = step, .keep_last = 1})
        .wait();
    shared->saved = step++;
  }
}

std::string free_port() {
  const int probe = ::socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address{
      .sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}, .sin_zero = {}};
  socklen_t length = sizeof address;
  require(::bind(probe, reinterpret_cast<sockaddr*>(&address), length) == 0, "a port is free");
  ::getsockname(probe, reinterpret_cast<sockaddr*>(&address), &length);
  ::close(probe);
  return std::to_string(ntohs(address.sin_port));
}

pid_t start_rank(const fs::path& folder, int round, bool victim,
                 const std::map<std::string, std::string>& variables) {
  const pid_t child = ::fork();
  if (child == 0) {
    for (const auto& [name, value] : variables) {
      ::setenv(name.c_str(), value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): a new process.
    }
    try {
      be_rank(folder, round, victim);
    } catch (const fsdp::CommError& error) {
      std::cerr << (victim ? c10::str(error.what(), "\n") : "");  // The others expect one.
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
      std::_Exit(1);
    }
    std::_Exit(0);
  }
  return child;
}

void run_round(const fs::path& folder, int round, std::mt19937& random) {
  const int size = 1 + static_cast<int>(random() % 3);
  const int victim = random() % 3 == 0 ? size - 1 : 0;  // Rank 0 has the most to do.
  const bool by_time = round % 4 == 3;
  shared->verified = false;
  shared->calls_left = by_time ? -1 : 1 + static_cast<int>(random() % (victim == 0 ? 60 : 16));
  const std::string port = free_port();
  std::vector<pid_t> ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank] = start_rank(folder, round, rank == victim,
                             {{"RANK", std::to_string(rank)},
                              {"LOCAL_RANK", std::to_string(rank)},
                              {"WORLD_SIZE", std::to_string(size)},
                              {"MASTER_ADDR", "127.0.0.1"},
                              {"MASTER_PORT", port}});
    std::this_thread::sleep_for(std::chrono::milliseconds(rank == 0 ? 30 : 0));  // For its store.
  }
  if (by_time) {
    for (int i = 0; i < 30'000 && !shared->verified; ++i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 50'000));
    ::kill(ranks[victim], SIGKILL);
  }
  bool as_planned = true;
  std::string statuses;
  for (int rank = 0; rank < size; ++rank) {  // The others must stop by themselves.
    int status = 0;
    ::waitpid(ranks[rank], &status, 0);
    as_planned &= status == (rank == victim ? SIGKILL : 0);
    statuses += c10::str(" ", status);
  }
  require(as_planned && shared->verified, c10::str("round ", round, " ended with the kill of rank ",
                                                   victim, "; the wait statuses are", statuses));
}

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

int remove(const char* path) noexcept {
  return counted("remove", path);
}

int rename(const char* from, const char* to) noexcept {
  return counted("rename", from, to);
}

int renameat2(int from_folder, const char* from, int to_folder, const char* to,
              unsigned flags) noexcept {
  errno = EINVAL;
  return shared->swap_free ? -1 : counted("renameat2", from_folder, from, to_folder, to, flags);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const fs::path folder = arguments.at(0);
  const int kills = std::stoi(arguments.at(1));
  shared = new (::mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
                       -1, 0)) Shared;
  shared->swap_free = arguments.size() > 2;
  fs::create_directories(folder / "same/logs");
  std::ofstream(folder / "same/logs/notes") << "the user's";
  fs::create_directory_symlink("logs", folder / "same/to-logs");
  std::mt19937 random(arguments.size());
  int absences = 0;
  for (int round = 0; round <= kills; ++round) {  // The last checks the one before it.
    run_round(folder, round, random);
    const bool absent = !fs::exists(folder / "same");
    absences += absent ? 1 : 0;
    require(absent ? shared->swap_free : fs::exists(folder / "same/logs/notes"),
            "the user's file is there");
  }
  std::cout << kills << " kills lost nothing; " << absences << " fell between two renames\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

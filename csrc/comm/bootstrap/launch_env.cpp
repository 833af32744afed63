#include "comm/bootstrap/launch_env.h"

#include <charconv>
#include <limits>

#include "support/fail.h"

namespace fsdp::detail {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();
constexpr int kMaxPort = std::numeric_limits<std::uint16_t>::max();
constexpr int kDefaultPort = 29500;

// The variables that one launcher sets.
struct Dialect {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

constexpr Dialect kTorchrun{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
constexpr Dialect kOpenMpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                           "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr Dialect kHydra{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
// A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is one process. Only the tasks of
// `srun` have the step's variables.
constexpr Dialect kSlurm{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", nullptr};

class Reader {
 public:
  explicit Reader(const Environment& environment) : environment_(&environment) {}

  [[nodiscard]] std::optional<std::string> text(const char* name) const {
    return name == nullptr ? std::nullopt : (*environment_)(name);
  }

  [[nodiscard]] std::optional<int> number(const char* name, int low, int high) const {
    const auto value = text(name);
    if (!value) {
      return std::nullopt;
    }
    int number = 0;
    const char* const end = value->data() + value->size();
    const auto [stop, error] = std::from_chars(value->data(), end, number);
    if (error != std::errc() || stop != end || number < low || number > high) {
      fail("{} is \"{}\"; expected a whole number {}", name, *value,
           high == kMaxInt ? fmt::format("of at least {}", low)
                           : fmt::format("from {} to {}", low, high));
    }
    return number;
  }

 private:
  const Environment* environment_;
};

// Launchers nest: torchrun under mpirun under Slurm. The innermost one speaks for this process.
const Dialect* find_dialect(const Reader& env) {
  const bool slurm = env.text(kSlurm.size).has_value();
  for (const Dialect* dialect : {&kTorchrun, &kOpenMpi, &kHydra}) {
    // `srun --mpi=pmi2` sets Hydra's rank and size, but not its local rank.
    const bool imitated = dialect == &kHydra && slurm && !env.text(kHydra.local_rank);
    // Slurm scripts often export WORLD_SIZE, and leave the rank to `srun`.
    const bool size_only_counts =
        dialect != &kTorchrun || !(slurm || env.text(kOpenMpi.rank) || env.text(kHydra.rank));
    if (!imitated && (env.text(dialect->rank) || (size_only_counts && env.text(dialect->size)))) {
      return dialect;
    }
  }
  return slurm ? &kSlurm : nullptr;
}

// "gpu[03-07,12]-ib,login" begins with "gpu03-ib".
std::string first_host(const std::string& list) {
  std::string host;
  bool in_brackets = false;
  bool past_first = false;
  for (const char c : list) {
    if (c == '[' || c == ']') {
      in_brackets = c == '[';
      past_first = false;
    } else if (in_brackets && (c == ',' || c == '-')) {
      past_first = true;
    } else if (c == ',') {
      break;
    } else if (!past_first) {
      host += c;
    }
  }
  if (host.empty() || in_brackets) {
    fail("SLURM_STEP_NODELIST is \"{}\"; expected a list of hosts such as gpu[01-04]", list);
  }
  return host;
}

// Jobs and steps that share a node must not share a port.
int slurm_port(const Reader& env) {
  constexpr std::int64_t kFirst = 15000;
  constexpr std::int64_t kCount = 14000;  // Below the default port and the ephemeral range.
  constexpr std::int64_t kStepStride = 997;
  const std::int64_t job = env.number("SLURM_JOB_ID", 0, kMaxInt).value_or(0);
  const std::int64_t step = env.number("SLURM_STEP_ID", 0, kMaxInt).value_or(0);
  return static_cast<int>(kFirst + ((job + (step * kStepStride)) % kCount));
}

void read_place(const Reader& env, const Dialect& dialect, Launch& launch) {
  const auto size = env.number(dialect.size, 1, kMaxInt);
  const auto rank = env.number(dialect.rank, 0, size ? *size - 1 : kMaxInt);
  if (!size || !rank) {
    fail("{} is set but {} is not. Set both, or neither to run one rank.",
         size ? dialect.size : dialect.rank, size ? dialect.rank : dialect.size);
  }
  launch.size = *size;
  launch.rank = *rank;
  launch.single_host = *size == 1 || env.number(dialect.local_size, 1, *size) == size ||
                       (&dialect == &kSlurm && env.number("SLURM_STEP_NUM_NODES", 1, kMaxInt) == 1);
  launch.local_rank = env.number(dialect.local_rank, 0, *size - 1).value_or(-1);
}

void read_store(const Reader& env, const Dialect& dialect, Launch& launch) {
  const auto host = env.text("MASTER_ADDR");
  const auto port = env.number("MASTER_PORT", 1, kMaxPort);
  const auto nodes = &dialect == &kSlurm ? env.text("SLURM_STEP_NODELIST") : std::nullopt;
  if (host && host->empty()) {
    fail("MASTER_ADDR is empty; expected the name or address of rank 0's host");
  }
  if (host) {
    launch.host = *host;
    launch.single_host |= *host == "localhost" || host->starts_with("127.") || *host == "::1";
  } else if (!launch.single_host && nodes) {
    launch.host = first_host(*nodes);
  } else if (!launch.single_host) {
    fail("{} is {} but MASTER_ADDR is not set. Set it to the name or address of rank 0's host.",
         dialect.size, launch.size);
  }
  if (!port && &dialect == &kTorchrun) {
    fail("WORLD_SIZE is {} but MASTER_PORT is not set. Set it to a free port on rank 0's host.",
         launch.size);
  }
  const int fallback = &dialect == &kSlurm ? slurm_port(env) : kDefaultPort;
  launch.port = static_cast<std::uint16_t>(port.value_or(fallback));
  if (&dialect == &kTorchrun) {
    launch.agent_owns_store = env.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
    launch.store_socket = env.number("FSDP_STORE_FD", 0, kMaxInt);
  }
}

}  // namespace

Launch read_launch(const Environment& environment) {
  const Reader env(environment);
  Launch launch;
  launch.backend = read_backend(environment);
  launch.stock_collectives = env.number("FSDP_STOCK_COLLECTIVES", 0, 1) == 1;
  if (const Dialect* const dialect = find_dialect(env)) {
    read_place(env, *dialect, launch);
    if (launch.size > 1) {
      read_store(env, *dialect, launch);
    }
    if (launch.local_rank < 0 && launch.single_host) {
      launch.local_rank = launch.rank;
    }
  }
  return launch;
}

std::string read_backend(const Environment& environment) {
  std::string backend = environment("FSDP_BACKEND").value_or("");
  if (!backend.empty() && backend != "nccl" && backend != "gloo" && backend != "shm") {
    fail("FSDP_BACKEND is \"{}\"; expected nccl, gloo or shm", backend);
  }
  return backend;
}

std::optional<std::chrono::milliseconds> read_timeout(const Environment& environment) {
  const auto seconds = Reader(environment).number("FSDP_TIMEOUT", 1, kMaxInt);
  return seconds ? std::optional(std::chrono::seconds(*seconds)) : std::nullopt;
}

}  // namespace fsdp::detail

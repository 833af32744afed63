#include "comm/connect.h"

#include <ATen/Context.h>
#include <arpa/inet.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <cerrno>
#include <system_error>
#include <utility>

#include "compat/backends.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

using Store = c10::intrusive_ptr<c10d::Store>;

// Left to itself, the store listens on every interface.
int listen_on_loopback(std::uint16_t port) {
  const int socket = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int on = 1;
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  if (socket < 0 || ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::bind(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(socket, SOMAXCONN) != 0) {
    const std::error_code error(errno, std::generic_category());
    ::close(socket);
    throw std::system_error(error, "can't listen there; set MASTER_PORT to a free port");
  }
  return socket;
}

// A script between the launcher and the program may have closed the descriptor.
bool listens_on(int socket, std::uint16_t port) {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  return ::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
         address.sin_family == AF_INET && ntohs(address.sin_port) == port;
}

Store open_store(const Launch& launch, std::chrono::milliseconds timeout) {
  if (launch.size == 1) {
    return c10::make_intrusive<c10d::HashStore>();
  }
  c10d::TCPStoreOptions options;
  options.port = launch.port;
  options.isServer = launch.rank == 0 && !launch.agent_owns_store;
  options.waitWorkers = false;
  options.timeout = timeout;
  const bool loopback = launch.single_host && !launch.agent_owns_store;
  if (options.isServer && loopback) {
    const bool inherited = launch.store_socket && listens_on(*launch.store_socket, launch.port);
    options.masterListenFd = inherited ? launch.store_socket : listen_on_loopback(launch.port);
  }
  return c10::make_intrusive<c10d::TCPStore>(loopback ? "127.0.0.1" : launch.host, options);
}

c10::Device with_index(c10::Device device) {
  if (device.is_cpu()) {
    return c10::kCPU;
  }
  return device.has_index() ? device : c10::impl::VirtualGuardImpl(device.type()).getDevice();
}

c10::Device choose_device(const Launch& launch, std::optional<c10::Device> wanted) {
  const int gpus = compat::nccl_device_count();
  const bool by_default = launch.backend.empty() ? gpus > 0 : launch.backend == "nccl";
  const bool on_gpu = wanted ? wanted->is_cuda() : by_default;
  if (wanted && !wanted->is_cuda() && !wanted->is_cpu()) {
    fail_on(launch.rank, "the device is {}; expected the CPU or a CUDA device", wanted->str());
  }
  if (!on_gpu) {
    if (launch.backend == "nccl") {
      fail_on(launch.rank, "FSDP_BACKEND is nccl, which can't run on the CPU that init was given");
    }
    return c10::kCPU;
  }
  if (gpus == 0) {
    fail_on(launch.rank, "{}, but LibTorch sees no GPU or was built without NCCL",
            wanted ? "init was given a CUDA device" : "FSDP_BACKEND is nccl");
  }
  if (wanted && wanted->has_index()) {
    return *wanted;
  }
  // A scheduler may show each rank only its own GPU. NCCL itself refuses two ranks on one.
  if (gpus == 1) {
    return {c10::kCUDA, 0};
  }
  if (launch.local_rank < 0) {
    fail_on(launch.rank, "LOCAL_RANK is not set, and is needed to choose among {} GPUs", gpus);
  }
  if (launch.local_rank >= gpus) {
    fail_on(launch.rank,
            "this is local rank {}, but the host has {} GPUs. Start one rank a GPU, or set "
            "FSDP_BACKEND=gloo to train on the CPU.",
            launch.local_rank, gpus);
  }
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(launch.local_rank)};
}

}  // namespace

Connection connect(const Launch& launch, std::optional<c10::Device> device,
                   std::chrono::milliseconds timeout) {
  Connection connection;
  connection.device = choose_device(launch, device);
  if (connection.device.is_cuda()) {
    at::globalContext().lazyInitDevice(c10::kCUDA);
    c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(connection.device);
  }
  connection.streams = device_streams(connection.device);
  connection.stock_collectives = launch.stock_collectives;
  const bool nccl = connection.device.is_cuda() && launch.backend != "gloo";
  try {
    const Store store = open_store(launch, timeout);
    // The store outlives this call, for the subgroups.
    const auto make_group = [=, device = connection.device](bool use_nccl, const std::string& name,
                                                            int rank, int size) {
      const std::string prefix = fmt::format("libfsdp/{}/{}", launch.attempt, name);
      const compat::GroupSpec spec{.store = c10::make_intrusive<c10d::PrefixStore>(prefix, store),
                                   .name = prefix,
                                   .rank = rank,
                                   .size = size,
                                   .timeout = timeout};
      return use_nccl ? compat::create_nccl(spec, device)
                      : compat::create_gloo(spec, launch.single_host);
    };
    if (launch.size > 1 || (launch.stock_collectives && !nccl)) {
      connection.control = make_group(false, "gloo", launch.rank, launch.size);
    }
    connection.group =
        nccl ? make_group(true, "nccl", launch.rank, launch.size) : connection.control;
    connection.make_subgroup = [=](const std::vector<int>& ranks) {
      const auto own = std::ranges::find(ranks, launch.rank) - ranks.begin();
      return make_group(nccl, fmt::format("{}-{}-{}", ranks.front(), ranks.back(), ranks.size()),
                        static_cast<int>(own), static_cast<int>(ranks.size()));
    };
  } catch (const std::exception& error) {
    const auto* const torch_error = dynamic_cast<const c10::Error*>(&error);
    fail_on<CommError>(
        launch.rank, "could not join the {} ranks that meet at {}:{}: {}", launch.size, launch.host,
        launch.port, torch_error != nullptr ? torch_error->what_without_backtrace() : error.what());
  }
  return connection;
}

Connection adopt_groups(Backend group, Backend control, std::optional<c10::Device> device) {
  const int rank = group->getRank();
  const bool nccl = group->getBackendName().starts_with("nccl");
  if (!device) {
    device = group->getBoundDeviceId().value_or(nccl ? c10::kCUDA : c10::kCPU);
  }
  if (!control && !nccl) {
    control = group;
  }
  if (!control && group->getSize() > 1) {
    fail_on(rank, "an NCCL group needs a control_group too: a Gloo group of the same ranks");
  }
  if (control && (control->getRank() != rank || control->getSize() != group->getSize())) {
    fail_on(rank, "this is rank {} of {} in the group, but rank {} of {} in the control_group",
            rank, group->getSize(), control->getRank(), control->getSize());
  }
  const c10::Device indexed = with_index(*device);
  return {.device = indexed,
          .group = std::move(group),
          .control = std::move(control),
          .streams = device_streams(indexed)};
}

}  // namespace fsdp::detail

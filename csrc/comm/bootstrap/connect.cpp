#include "comm/bootstrap/connect.h"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/env.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <cerrno>
#include <system_error>
#include <utility>

#include "comm/bootstrap/broken_pipe.h"
#include "comm/bootstrap/group_maker.h"
#include "comm/health/address.h"
#include "compat/gpus.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

// Left to itself, the store listens on every interface.
int socket_for_store(const Launch& launch) {
  // A script between the launcher and the program may have closed the descriptor.
  if (launch.store_socket && port_of(*launch.store_socket) == launch.port) {
    return *launch.store_socket;
  }
  Descriptor socket = listen_at(kLoopback, launch.port);
  if (!socket) {
    throw std::system_error(errno, std::generic_category(),
                            "can't listen there; set MASTER_PORT to a free port");
  }
  return socket.release();
}

const char* store_server(const Launch& launch) {
  return launch.agent_owns_store ? "torchrun's store" : "rank 0, which serves the store,";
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
    options.masterListenFd = socket_for_store(launch);
  }
  try {
    return c10::make_intrusive<c10d::TCPStore>(loopback ? kLoopback : launch.host, options);
  } catch (const c10::DistError& error) {
    throw CommError(options.isServer ? reason_of(error)
                                     : fmt::format("{} did not answer: {}", store_server(launch),
                                                   reason_of(error)));
  }
}

c10::Device choose_device(const Launch& launch, std::optional<c10::Device> wanted) {
  const int gpus = compat::gpus().count();
  const c10::DeviceType gpu = compat::gpus().type;
  const bool by_default = launch.backend.empty() ? gpus > 0 : launch.backend == "nccl";
  const bool on_gpu = wanted ? wanted->type() == gpu : by_default;
  if (wanted && !on_gpu && !wanted->is_cpu()) {
    fail_on(launch.rank, "the device is {}; expected the CPU or a CUDA device", wanted->str());
  }
  if (!on_gpu) {
    if (launch.backend == "nccl") {
      fail_on(launch.rank, "FSDP_BACKEND is nccl, which can't run on the CPU that init was given");
    }
    return c10::kCPU;
  }
  if (launch.backend == "shm") {
    fail_on(launch.rank, "FSDP_BACKEND is shm, which can't run on the GPU that init was given");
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
    return {gpu, 0};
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
  return {gpu, static_cast<c10::DeviceIndex>(launch.local_rank)};
}

}  // namespace

c10::Device with_index(c10::Device device) {
  if (device.is_cpu()) {
    return c10::kCPU;
  }
  return device.has_index() ? device : c10::impl::VirtualGuardImpl(device.type()).getDevice();
}

Connection connect(const Launch& launch, std::optional<c10::Device> device,
                   std::chrono::milliseconds timeout) {
  Connection connection;
  connection.device = choose_device(launch, device);
  if (!connection.device.is_cpu()) {
    at::globalContext().lazyInitDevice(connection.device.type());
    c10::impl::VirtualGuardImpl(connection.device.type()).setDevice(connection.device);
  }
  connection.owns_groups = true;
  connection.stock_collectives = launch.stock_collectives;
  const bool nccl = !connection.device.is_cpu() && launch.backend != "gloo";
  connection.timeout = timeout;
  connection.store_host = launch.host;
  try {
    const GroupMaker maker({.rank = launch.rank,
                            .size = launch.size,
                            .device = connection.device,
                            .timeout = timeout,
                            .name = "libfsdp",
                            .store_host = launch.host,
                            .store_server = store_server(launch),
                            .choice = launch.backend},
                           [=] { return open_store(launch, timeout); });
    if (launch.size > 1 || (launch.stock_collectives && !nccl)) {
      connection.control = maker.make_for_all(/*nccl=*/false);
    }
    connection.group =
        nccl ? maker.make_for_all(/*nccl=*/true) : maker.fastest_beside(connection.control);
    if (traits_of(connection.group).is_on_one_host) {  // Votes don't queue behind data.
      connection.control = maker.fastest_beside(connection.control);
    }
    connection.make_subgroup = maker.subgroups_like(connection.group);
  } catch (const std::exception& error) {
    fail_on<CommError>(launch.rank, "could not join the {} ranks that meet at {}:{}: {}",
                       launch.size, launch.host, launch.port, reason_of(error));
  }
  return connection;
}

Connection adopt_groups(Backend group, Backend control, std::optional<c10::Device> device,
                        std::optional<std::chrono::milliseconds> timeout) {
  survive_broken_sockets();
  const int rank = group->getRank();
  const bool nccl = traits_of(group).runs_on_device;
  if (!device) {
    device = group->getBoundDeviceId().value_or(nccl ? compat::gpus().type : c10::kCPU);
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
  if (!timeout && traits_of(control).has_host_timeout) {
    timeout = control->getBackendOptions()->timeout;
  }
  return {.device = with_index(*device),
          .group = std::move(group),
          .control = std::move(control),
          .timeout = timeout.value_or(kDefaultTimeout),
          .store_host = c10::utils::get_env("MASTER_ADDR").value_or("")};
}

}  // namespace fsdp::detail

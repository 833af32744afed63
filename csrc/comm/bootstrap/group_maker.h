#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "comm/bootstrap/rendezvous.h"
#include "comm/transport/transport.h"

namespace fsdp::detail {

/// Makes the groups of a job whose ranks have found one another through a store.
class GroupMaker {
 public:
  struct Job {
    int rank = 0;
    int size = 1;
    c10::Device device = c10::kCPU;
    std::chrono::milliseconds timeout{};
    std::string name;          ///< Tells it from other jobs in the same store.
    std::string store_host;    ///< May be empty.
    std::string store_server;  ///< For messages.
    std::string choice;        ///< FSDP_BACKEND, or empty.
  };

  /// Every rank makes one at the same time. `open_store` must own all that it uses.
  GroupMaker(Job job, const std::function<Store()>& open_store);

  /// Called on the members alone.
  [[nodiscard]] Backend make(bool nccl, const std::vector<int>& ranks) const;
  [[nodiscard]] Backend make_for_all(bool nccl) const;

  /// For a Gloo group that is to carry parameters: see `share_memory`. All its ranks call it.
  [[nodiscard]] Backend fastest_beside(const Backend& gloo) const;

  /// A group of these ranks that is of the same kind as the world's.
  [[nodiscard]] std::function<Backend(const std::vector<int>&)> subgroups_like(
      const Backend& world) const;

 private:
  [[nodiscard]] Deadline deadline() const;

  Job job_;
  Store store_;
  std::string address_;
  // How many groups of each list of ranks there are. Each needs keys of its own in the store.
  std::shared_ptr<std::map<std::string, int>> made_ =
      std::make_shared<std::map<std::string, int>>();
};

}  // namespace fsdp::detail

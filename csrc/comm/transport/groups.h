#pragma once

#include <fsdp/stats.h>

#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "comm/health/watch.h"
#include "comm/transport/communicators.h"
#include "comm/transport/connection.h"
#include "comm/transport/transport.h"

namespace fsdp::detail {

/// A mesh, with every size worked out.
struct MeshShape {
  int copies = 1;
  int shards = 1;
  int shards_after_forward = 1;  ///< Divides `shards`.
};

/// The transports that one unit uses on this rank.
struct UnitGroups {
  Transport* world = nullptr;
  Transport* shards = nullptr;         ///< Consecutive ranks that hold one copy.
  Transport* copies = nullptr;         ///< The ranks that hold the same shard.
  Transport* after_forward = nullptr;  ///< Null unless it is smaller than `shards`.
};

/// The world's transport, and those of its subgroups, each made once.
class Groups {
 public:
  /// The watch is to break the waits on each of them.
  Groups(const Connection& connection, Watch& watch);

  [[nodiscard]] Transport& world() const { return *world_; }

  [[nodiscard]] bool can_make(const MeshShape& mesh) const;

  /// Every rank must ask for the same meshes in the same order.
  UnitGroups for_mesh(const MeshShape& mesh);

  void count_into(Stats& stats) const;

  /// Lets the NCCL groups that the library has made finish their work, or else aborts them.
  void close(bool gracefully);

  /// If so, what the device has computed since may rest on half a collective.
  [[nodiscard]] bool are_aborted() const { return nccl_->are_aborted(); }

 private:
  // This rank's group, when the world is split into groups of `size` ranks that lie `stride` apart.
  // A size of 0 gives a group of this rank alone that never calls a backend.
  Transport& split(int size, int stride);
  [[nodiscard]] std::shared_ptr<Transport> transport_for(Backend backend) const;

  void watch_over(const Backend& backend) const;

  Watch* watch_;
  c10::Device device_;
  bool stock_collectives_;
  bool owns_groups_;
  std::shared_ptr<Communicators> nccl_ = std::make_shared<Communicators>();
  std::function<Backend(const std::vector<int>&)> make_subgroup_;
  std::shared_ptr<Transport> world_;
  std::map<std::pair<int, int>, std::shared_ptr<Transport>> subgroups_;
};

}  // namespace fsdp::detail

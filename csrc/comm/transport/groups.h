#pragma once

#include <fsdp/stats.h>

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "comm/health/watch.h"
#include "comm/transport/communicators.h"
#include "comm/transport/connection.h"
#include "comm/transport/mesh_shape.h"
#include "comm/transport/transport.h"

namespace fsdp::detail {

/// The transports that one unit uses on this rank, one for each grid of its mesh.
struct UnitGroups {
  MeshShape mesh{};
  Transport* world = nullptr;
  Transport* slices = nullptr;
  Transport* shards = nullptr;
  Transport* copies = nullptr;
  Transport* holders = nullptr;
  Transport* peers = nullptr;
  Transport* after_forward = nullptr;  ///< Null unless it is smaller than `shards`.
};

/// The world's transport, and those of its subgroups, each made once.
class Groups {
 public:
  /// The watch is to break the waits on each of them.
  Groups(const Connection& connection, Watch& watch);

  [[nodiscard]] Transport& world() const { return *world_; }

  [[nodiscard]] bool can_make(const MeshShape& mesh) const;

  [[nodiscard]] bool can_make_groups() const { return !!make_subgroup_; }

  // Every rank must ask for the same meshes and grids in the same order.
  UnitGroups for_mesh(const MeshShape& mesh);
  Transport& along(const Grid& grid) { return among(grid.group_of(world_->rank())); }
  /// A further group, for the program's own use.
  Backend new_group(const Grid& grid);

  void count_into(Stats& stats) const;

  /// Lets the NCCL groups that the library has made finish their work, or else aborts them.
  void close(bool gracefully);

  /// If so, what the device has computed since may rest on half a collective.
  [[nodiscard]] bool are_aborted() const { return nccl_->are_aborted(); }

 private:
  // An empty list gives a group of this rank alone that never calls a backend.
  Transport& among(const std::vector<int>& ranks);
  [[nodiscard]] Backend make_backend(const std::vector<int>& ranks) const;
  [[nodiscard]] std::shared_ptr<Transport> transport_for(Backend backend) const;

  void watch_over(const Backend& backend) const;

  Watch* watch_;
  c10::Device device_;
  bool stock_collectives_;
  bool owns_groups_;
  std::shared_ptr<Communicators> nccl_ = std::make_shared<Communicators>();
  std::function<Backend(const std::vector<int>&)> make_subgroup_;
  std::shared_ptr<Transport> world_;
  std::map<std::vector<int>, std::shared_ptr<Transport>> subgroups_;
};

}  // namespace fsdp::detail

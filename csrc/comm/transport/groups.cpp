#include "comm/transport/groups.h"

#include <algorithm>
#include <array>

namespace fsdp::detail {

Groups::Groups(const Connection& connection, Watch& watch)
    : watch_(&watch),
      device_(connection.device),
      stock_collectives_(connection.stock_collectives),
      owns_groups_(connection.owns_groups),
      make_subgroup_(connection.make_subgroup),
      world_(transport_for(connection.group)) {
  if (connection.control != connection.group) {
    watch_over(connection.control);
  }
  nccl_->add_programs(connection.programs_group);
  // Last, so that no vote can succeed on a rank that has half a result. The host may be reading one
  // outside the engine, where nothing can throw, so the user hears the cause first.
  watch.on_trip([nccl = nccl_, &watch] {
    if (!nccl->empty()) {
      watch.tell_the_user();
      nccl->abort();
    }
  });
}

void Groups::watch_over(const Backend& backend) const {
  if (const BackendTraits& traits = traits_of(backend); traits.runs_on_device) {
    nccl_->add(backend);
  } else if (backend) {
    watch_->on_trip([backend, break_waits = traits.break_waits] { break_waits(*backend); });
  }
}

std::shared_ptr<Transport> Groups::transport_for(Backend backend) const {
  watch_over(backend);
  return stock_collectives_ && backend ? stock_transport(std::move(backend))
                                       : make_transport(std::move(backend), device_);
}

bool Groups::can_make(const MeshShape& mesh) const {
  const auto is_at_hand = [&](int size) { return size == 1 || size == world_->size(); };
  return make_subgroup_ ||
         std::ranges::all_of(std::array{mesh.shards, mesh.shards_after_forward}, is_at_hand);
}

UnitGroups Groups::for_mesh(const MeshShape& mesh) {
  UnitGroups groups{.world = world_.get()};
  groups.shards = &split(mesh.shards, 1);
  groups.copies = mesh.copies == 1 ? &split(0, 0) : &split(mesh.copies, mesh.shards);
  if (mesh.shards_after_forward < mesh.shards) {
    groups.after_forward = &split(mesh.shards_after_forward, 1);
  }
  return groups;
}

Transport& Groups::split(int size, int stride) {
  if (size == world_->size()) {
    return *world_;
  }
  std::shared_ptr<Transport>& transport = subgroups_[{size, stride}];
  if (!transport && size <= 1) {
    transport = transport_for({});
  } else if (!transport) {
    const int rank = world_->rank();
    const int own = rank / stride % size;
    std::vector<int> ranks(size);
    std::ranges::generate(ranks, [&, i = 0]() mutable { return rank + ((i++ - own) * stride); });
    Backend backend = make_subgroup_(ranks);
    TORCH_CHECK(backend && backend->getSize() == size && backend->getRank() == own,
                "make_subgroup must return a group of exactly the ranks that it was given");
    transport = transport_for(std::move(backend));
  }
  return *transport;
}

void Groups::count_into(Stats& stats) const {
  world_->count_into(stats);
  for (const auto& [shape, transport] : subgroups_) {
    if (transport) {
      transport->count_into(stats);
    }
  }
}

void Groups::close(bool gracefully) {
  if (owns_groups_) {
    gracefully ? nccl_->shut_down() : nccl_->abort();
  }
}

}  // namespace fsdp::detail

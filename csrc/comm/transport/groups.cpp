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
         std::ranges::all_of(std::array{mesh.slices.size(), mesh.shards.size(), mesh.copies.size(),
                                        mesh.shards_after_forward},
                             is_at_hand);
}

UnitGroups Groups::for_mesh(const MeshShape& mesh) {
  UnitGroups groups{.mesh = mesh,
                    .world = world_.get(),
                    .slices = &along(mesh.slices),
                    .shards = &along(mesh.shards),
                    .copies = mesh.copies.size() == 1 ? &among({}) : &along(mesh.copies),
                    .holders = &along(mesh.holders),
                    .peers = &along(mesh.peers)};
  if (const int count = mesh.shards_after_forward; count < mesh.shards.size()) {
    const std::vector<int> ranks = mesh.shards.group_of(world_->rank());
    const auto first = ranks.begin() + (groups.shards->rank() - (groups.shards->rank() % count));
    groups.after_forward = &among({first, first + count});
  }
  return groups;
}

Backend Groups::make_backend(const std::vector<int>& ranks) const {
  Backend backend = make_subgroup_(ranks);
  TORCH_CHECK(backend && backend->getSize() == std::ssize(ranks) &&
                  ranks.at(backend->getRank()) == world_->rank(),
              "make_subgroup must return a group of exactly the ranks that it was given");
  return backend;
}

Transport& Groups::among(const std::vector<int>& ranks) {
  if (std::ssize(ranks) == world_->size()) {
    return *world_;
  }
  std::shared_ptr<Transport>& transport = subgroups_[ranks];
  if (!transport) {
    transport = transport_for(ranks.size() > 1 ? make_backend(ranks) : Backend());
  }
  return *transport;
}

Backend Groups::new_group(const Grid& grid) {
  Backend backend = make_backend(grid.group_of(world_->rank()));
  watch_over(backend);
  return backend;
}

void Groups::count_into(Stats& stats) const {
  world_->count_into(stats);
  for (const auto& [ranks, transport] : subgroups_) {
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

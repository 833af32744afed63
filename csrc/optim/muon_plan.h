#pragma once

// Decides which rank orthogonalizes which matrix, and when. It has no tensors, and every rank comes
// to the same plan.

#include <cstddef>
#include <cstdint>
#include <vector>

#include "comm/transport/mesh_shape.h"
#include "param/box.h"

namespace fsdp::detail {

/// One matrix, or the matrices of a stack that the same ranks hold.
struct MuonJob {
  std::size_t parameter = 0;
  const MeshShape* mesh = nullptr;
  std::vector<std::pair<int, Box>> holders;
  double cost = 0;

  int owner = 0;  ///< A rank of the world that has some of the rows.
};

/// Gives each job its owner. Returns them in *rounds*, in each of which the ranks have about
/// equally much to do. One round's matrices travel while the ranks work on another's.
std::vector<std::vector<MuonJob>> plan_muon(std::vector<MuonJob> jobs, int ranks);

}  // namespace fsdp::detail

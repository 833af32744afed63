#pragma once

#include <fsdp/device_mesh.h>

#include <string>

#include "support/grid.h"

namespace fsdp::detail {

Grid grid_of(const DeviceMesh& mesh);

/// Such as "'data' and 'context'".
std::string names_of(const DeviceMesh& mesh);

/// The same with their sizes, and all else that two ranks' meshes must have in common.
std::string describe_mesh(const DeviceMesh& mesh);

/// Throws unless the tensor has the dimension, which may count from the end. With `is_split`, the
/// mesh's ranks must also divide its size.
std::int64_t checked_dim(const at::Tensor& tensor, std::int64_t dim, const DeviceMesh& mesh,
                         const char* caller, bool is_split);

}  // namespace fsdp::detail

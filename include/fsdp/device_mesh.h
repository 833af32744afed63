#pragma once

// Names the axes along which a job's ranks are arranged, for expert, tensor and context
// parallelism.

#include <ATen/core/Tensor.h>
#include <fsdp/world.h>
#include <torch/nn/module.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace fsdp {

/// One axis of a `DeviceMesh`.
struct MeshAxis {
  /// Any name that no other axis of the mesh has.
  std::string name;

  /// The number of ranks along it. One axis may have -1, and then takes what the others leave.
  int size = -1;
};

/// Arranges the ranks of a world along named axes. Ranks that are neighbours along the last axis
/// are consecutive, so put the axis with the most traffic last. A *sub-mesh* has only some of the
/// axes, and its ranks are those that differ from this one only along them. It is cheap to copy.
class DeviceMesh {
 public:
  /// Every rank must call it with the same axes. It throws `UsageError` if they differ, or if their
  /// sizes don't multiply to the size of the world.
  explicit DeviceMesh(std::vector<MeshAxis> axes, const World& world = init());

  /// Returns the sub-mesh along one axis. It doesn't communicate.
  [[nodiscard]] DeviceMesh operator[](const std::string& name) const { return select({name}); }

  /// Returns the sub-mesh along these axes, which keep the order that they have here.
  [[nodiscard]] DeviceMesh select(const std::vector<std::string>& names) const;

  /// Returns the number of its ranks.
  [[nodiscard]] int size() const;

  /// Returns this rank's place among them, from 0 to `size() - 1`.
  [[nodiscard]] int rank() const;

  /// Returns their ranks in the world, in ascending order.
  [[nodiscard]] std::vector<int> ranks() const;

  /// Returns its axes, with every size worked out.
  [[nodiscard]] const std::vector<MeshAxis>& axes() const { return axes_; }

  /// Returns the world that it arranges.
  [[nodiscard]] const World& world() const { return world_; }

  /// Makes a c10d group of its ranks for your own use. Every rank of the world must call it. A rank
  /// that waits in that group takes no part in all-gathers, so use it only where all ranks run the
  /// same code.
  [[nodiscard]] c10::intrusive_ptr<c10d::Backend> new_group() const;

  /// Internal: a sub-mesh that is known already.
  DeviceMesh(World world, std::vector<MeshAxis> axes, std::vector<int> strides)
      : world_(std::move(world)), axes_(std::move(axes)), strides_(std::move(strides)) {}

  /// Internal: for each axis, how far apart its ranks are.
  [[nodiscard]] const std::vector<int>& strides() const { return strides_; }

 private:
  World world_;
  std::vector<MeshAxis> axes_;
  std::vector<int> strides_;
};

/// Splits `whole` evenly along `dim` among the ranks of `mesh`. It registers a copy of this rank's
/// part as a parameter of the module, declares it a slice, and returns it. Don't write to it before
/// `fully_shard`. It doesn't communicate, and throws `UsageError` if the size doesn't divide.
at::Tensor register_slice(torch::nn::Module& module, const std::string& name,
                          const at::Tensor& whole, const DeviceMesh& mesh, std::int64_t dim = 0);

/// Declares that a parameter is this rank's *slice* of a larger one, which the ranks of `mesh` have
/// split evenly along `dim`. Call it before `fully_shard`, which then shards the slice over the
/// other axes. The member tensor stays the slice, and the entry of `parameters()` has the shape and
/// the values of the whole.
void declare_slice(const at::Tensor& parameter, const DeviceMesh& mesh, std::int64_t dim = 0);

}  // namespace fsdp

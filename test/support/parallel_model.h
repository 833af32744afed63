#pragma once

// A model with experts and a tensor-parallel MLP, and the meshes to try it on.

#include "support/models.h"

namespace fsdp::test {

struct Arrangement {
  DeviceMesh mesh;
  ShardOptions options{};
  std::string name;

  /// Ranks that differ only along "tensor" have the same batch.
  [[nodiscard]] int batch_of(int rank) const { return rank / mesh["tensor"].size(); }
};

/// Every way to give the ranks to the axes "data", "expert" and "tensor" with a parallel one among
/// them. Where "data" is even, each comes again with two copies of the model on top.
std::vector<Arrangement> all_arrangements();

/// Few of them: one with experts, one with columns, and the last, which has the most of both.
std::vector<Arrangement> some_arrangements();

struct ParallelModel : nn::Module {
  static constexpr std::int64_t kWidth = 5;
  static constexpr std::int64_t kHidden = 24;
  static constexpr std::int64_t kExperts = 24;

  /// Without a mesh it is plain LibTorch, with the same names and the same draws.
  explicit ParallelModel(const DeviceMesh* mesh);

  Tensor mlp(const Tensor& x);
  /// Each token goes to the two best of the first `open` experts.
  Tensor mix(const Tensor& x, std::int64_t open = kExperts);
  Tensor loss(int batch_number, int step, std::int64_t open = kExperts);

  std::optional<DeviceMesh> experts_mesh;
  nn::LayerNorm norm{nullptr};
  nn::AnyModule up;
  nn::AnyModule down;
  nn::Linear router{nullptr};
  Tensor experts;
};

}  // namespace fsdp::test

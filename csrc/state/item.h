#pragma once

// An *item* is one named tensor as the ranks hold it: cut into rows as some parameter is, or whole.
// Of a whole one, rank 0's copy is the one that is gathered and saved.

#include <fsdp/state_dict.h>

#include <string>

#include "param/managed.h"
#include "state/files/tensor_type.h"

namespace fsdp::detail {

struct Item {
  std::string name;
  TensorType type;  ///< Of the whole.
  /// This rank's rows, or the whole. If undefined, they count as zeros.
  at::Tensor local;

  /// The parameter that it is cut like. Null for a whole item.
  const Unit* unit = nullptr;
  std::size_t index = 0;
  /// The items of a unit that have the same field travel together.
  std::string field{};

  /// The program's own tensor, if it is a model's.
  at::Tensor tensor{};

  /// For a tensor of a model.
  static Item of(std::string name, const at::Tensor& tensor);

  [[nodiscard]] bool is_cut() const { return unit != nullptr; }
  /// Whether it is a parameter that a `frozen_codec` has encoded.
  [[nodiscard]] bool is_encoded() const { return is_cut() && (*unit)[index].decoded; }
  /// Of a model's tensor as it was built.
  [[nodiscard]] TensorType built_type() const;
  /// What this rank has of it, and the rows that this lies in.
  [[nodiscard]] Box own() const;
  [[nodiscard]] RowRange own_rows() const;
  /// For one of the holders of its unit's mesh.
  [[nodiscard]] Box part_of(int holder) const;
  [[nodiscard]] Sizes local_sizes() const;
  /// Says in the dict that its entry under the key is this rank's part.
  void place_in(StateDict& state, const std::string& key) const;
  [[nodiscard]] at::Tensor local_or_zeros() const;
};

/// A sparse tensor can't travel, so an empty item with no `local` takes its place.
std::vector<Item> without_sparse(std::vector<Item> items);

/// Adds a copy of this rank's part, with its placement.
void insert_local_copy(StateDict& state, const Item& item, bool cpu_offload);

/// A contiguous copy with no history.
at::Tensor plain_copy(const at::Tensor& tensor, c10::Device device);

/// Brings zero-dim tensors to the CPU, with one transfer for each device and dtype.
Tensors read_scalars(const Tensors& scalars);

}  // namespace fsdp::detail

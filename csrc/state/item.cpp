#include "state/item.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <map>
#include <utility>

#include "param/rows.h"
#include "support/fail.h"

namespace fsdp::detail {

Item Item::of(std::string name, const at::Tensor& tensor) {
  Item item{
      .name = std::move(name), .type = TensorType::of(tensor), .local = tensor, .tensor = tensor};
  if (const Managed* const managed = find_sharded(tensor)) {
    if (!is_cut_like(tensor, managed->parameter())) {
      fail("'{}' is a view of {}. Take it from fsdp::full_tensor.", item.name, managed->describe());
    }
    item.unit = managed->unit.get();
    item.index = managed->index;
    item.local = detail::rows_of(tensor);
    if (item.local.dim() < tensor.dim()) {
      item.local = item.local.view(item.local_sizes());
    }
  }
  return item;
}

RowRange Item::own_rows() const {
  return is_cut() ? rows_of(unit->groups().shards->rank()) : type.rows();
}

RowRange Item::rows_of(int shard_rank) const {
  const Rows rows = unit->layout().rows(index, shard_rank);
  return {.first = rows.first, .count = rows.count};
}

Sizes Item::local_sizes() const {
  return is_cut() ? Outline{type.sizes}.with_rows(own_rows().count) : type.sizes;
}

TensorType Item::built_type() const {
  return is_encoded() ? TensorType{(*unit)[index].decoded->dtype, (*unit)[index].decoded->sizes}
                      : type;
}

at::Tensor Item::local_or_zeros() const {
  return local.defined() ? local : at::zeros(local_sizes(), type.dtype);
}

at::Tensor plain_copy(const at::Tensor& tensor, c10::Device device) {
  const bool dense = tensor.layout() == at::kStrided;
  return tensor.detach().to(tensor.options().requires_grad(std::nullopt).device(device),
                            /*non_blocking=*/false, /*copy=*/true,
                            dense ? std::optional(at::MemoryFormat::Contiguous) : std::nullopt);
}

std::vector<Item> without_sparse(std::vector<Item> items) {
  for (Item& item : items) {
    if (item.local.layout() != at::kStrided) {
      item = {.name = item.name, .type = {.sizes = {0}}, .local = {}};
    }
  }
  return items;
}

void insert_local_copy(StateDict& state, const Item& item, bool cpu_offload) {
  const at::Tensor local = item.local_or_zeros();
  state.insert(item.name, plain_copy(local, cpu_offload ? at::kCPU : local.device()));
  if (item.is_cut()) {
    state.placements[item.name] = {.whole_sizes = item.type.sizes,
                                   .first_row = item.own_rows().first};
  }
}

Tensors read_scalars(const Tensors& scalars) {
  std::map<std::pair<std::string, at::ScalarType>, std::vector<std::size_t>> alike;
  for (std::size_t i = 0; i < scalars.size(); ++i) {
    alike[{scalars[i].device().str(), scalars[i].scalar_type()}].push_back(i);
  }
  Tensors result(scalars.size());
  for (const auto& [kind, members] : alike) {
    Tensors batch;
    for (const std::size_t member : members) {
      batch.push_back(scalars[member]);
    }
    const Tensors values = at::stack(batch).cpu().unbind();
    for (std::size_t i = 0; i < members.size(); ++i) {
      result[members[i]] = values[i];
    }
  }
  return result;
}

}  // namespace fsdp::detail

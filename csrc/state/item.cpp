#include "state/item.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <map>
#include <utility>

#include "param/rows.h"
#include "support/fail.h"

namespace fsdp::detail {

Item Item::of(std::string name, const at::Tensor& tensor) {
  if (const Slice* const slice = find_slice(tensor); slice != nullptr && slice->along.size() > 1) {
    fail("'{}' is only this rank's slice along {} until fully_shard has taken it", name,
         slice->axes);
  }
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

Box Item::own() const {
  return is_cut() ? (*unit)[index].own : part_of(0);
}

RowRange Item::own_rows() const {
  const Box box = own();
  return {.first = box.origin[0], .count = box.sizes[0]};
}

Box Item::part_of(int holder) const {
  return is_cut() ? unit->part_of(index, holder) : Box{{0}, {type.rows().count}};
}

Sizes Item::local_sizes() const {
  return is_cut() ? own().shape_in(type.sizes) : type.sizes;
}

TensorType Item::built_type() const {
  if (!is_encoded()) {
    return type;
  }
  const Outline& built = (*unit)[index].as_built();
  return {built.dtype, built.with_rows(type.rows().count)};
}

void Item::place_in(StateDict& state, const std::string& key) const {
  const Sizes origin = own().origin;
  state.placements[key] = {.whole_sizes = type.sizes, .first_row = origin.front()};
  if (origin.size() > 1) {
    state.within_rows[key] = {origin.begin() + 1, origin.end()};
  }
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
    item.place_in(state, item.name);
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

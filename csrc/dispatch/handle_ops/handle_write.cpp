#include "dispatch/handle_ops/handle_write.h"

#include <ATen/ops/full.h>
#include <ATen/ops/where.h>
#include <fmt/format.h>

#include <algorithm>

namespace fsdp::detail {
namespace {

at::Tensor elements_at(const Buffer& buffer, std::int64_t offset, std::int64_t bytes,
                       const Parameter& parameter) {
  const auto width = static_cast<std::int64_t>(c10::elementSize(parameter.dtype));
  return buffer.view(offset, at::kByte, {bytes / width, width});
}

std::string describe_write(const Managed& managed) {
  return fmt::format("writing to parameter '{}' of unit {}", managed.name(), managed.unit->id());
}

}  // namespace

at::Tensor elements_of(const Unit& unit, std::size_t index, const Buffer& full) {
  return elements_at(full, unit.layout().full_offset(index), unit[index].extent().bytes(),
                     unit[index]);
}

at::Tensor merge_writes(Meeting& meeting, const Unit& unit, const at::Tensor& before,
                        const at::Tensor& after) {
  Transport& peers = *unit.groups().peers;
  const int nobody = peers.size();
  const at::Tensor writer = at::full({after.size(0), 1}, nobody, after.options().dtype(at::kInt));
  writer.masked_fill_(after.ne(before).any(1, /*keepdim=*/true), peers.rank());
  meeting.all_reduce(peers, writer, c10d::ReduceOp::MIN);
  const at::Tensor written = after.mul(writer.eq(peers.rank()));
  meeting.all_reduce(peers, written, c10d::ReduceOp::SUM);
  return at::where(writer.lt(nobody), written, before);
}

void store_own_rows(const Unit& unit, std::size_t index, const at::Tensor& elements) {
  const Rows rows = unit.rows(index);
  const at::Tensor shard = elements_at(*unit.flat_shard, rows.shard_offset,
                                       rows.count * unit[index].extent().row_bytes, unit[index]);
  std::vector<std::int64_t> shape = unit[index].sizes;
  shape.resize(std::max<std::size_t>(shape.size(), 1), 1);
  shape.push_back(elements.size(1));
  const at::Tensor own = unit.stored().box(index).in(elements.view(shape));
  shard.view(own.sizes()).copy_(own);
}

HandleWrite::HandleWrite(const Managed& handle, const Buffer& full)
    : handle_(&handle), full_(&full) {
  handle.engine->pager().stop_watching(*handle.unit);
  const compat::PlainScope scope;
  before_ = elements_of(*handle.unit, handle.index, full).clone();
}

void HandleWrite::commit(bool from_rank_0) {
  const Unit& unit = *handle_->unit;
  Meeting meeting(*handle_->engine, describe_write(*handle_));
  meeting.release_copies();
  const bool counts = !from_rank_0 || handle_->engine->rank() == 0;
  const at::Tensor after = counts ? elements_of(unit, handle_->index, *full_) : before_;
  store_own_rows(unit, handle_->index, merge_writes(meeting, unit, before_, after));
}

}  // namespace fsdp::detail

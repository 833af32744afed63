#include "runtime/handle_write.h"

#include <ATen/ops/full.h>
#include <ATen/ops/where.h>
#include <fmt/format.h>

#include "runtime/meeting.h"

namespace fsdp::detail {

HandleWrite::HandleWrite(const Managed& handle, const Buffer& full)
    : handle_(&handle), full_(&full) {
  const compat::PlainScope scope;
  before_ = whole().clone();
}

at::Tensor HandleWrite::elements(const Buffer& buffer, std::int64_t offset,
                                 std::int64_t bytes) const {
  const auto width = static_cast<std::int64_t>(c10::elementSize(handle_->parameter().dtype));
  return buffer.view(offset, at::kByte, {bytes / width, width});
}

at::Tensor HandleWrite::whole() const {
  return elements(*full_, handle_->unit->layout().full_offset(handle_->index),
                  handle_->parameter().extent().bytes());
}

void HandleWrite::commit() {
  Engine& engine = *handle_->engine;
  const Unit& unit = *handle_->unit;
  Meeting meeting(engine,
                  fmt::format("writing to parameter '{}' of unit {}", handle_->name(), unit.id()));
  meeting.release_copies();

  const at::Tensor after = whole();
  const at::Tensor writer =
      at::full({after.size(0), 1}, engine.size(), after.options().dtype(at::kInt));
  writer.masked_fill_(after.ne(before_).any(1, /*keepdim=*/true), engine.rank());
  meeting.all_reduce(writer, c10d::ReduceOp::MIN);
  const at::Tensor written = after.mul(writer.eq(engine.rank()));
  meeting.all_reduce(written, c10d::ReduceOp::SUM);

  const Rows rows = unit.rows(handle_->index);
  const std::int64_t row_bytes = handle_->parameter().extent().row_bytes;
  const at::Tensor shard = elements(*unit.flat_shard, rows.shard_offset, rows.count * row_bytes);
  const auto own = [&](const at::Tensor& all) {
    return all.narrow(0, rows.first * row_bytes / after.size(1), shard.size(0));
  };
  shard.copy_(at::where(own(writer).lt(engine.size()), own(written), shard));
}

}  // namespace fsdp::detail

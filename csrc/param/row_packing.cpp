#include "param/row_packing.h"

#include <algorithm>

namespace fsdp::detail {

RowPacking::RowPacking(const Layout& layout, const std::vector<std::int64_t>& row_bytes)
    : row_bytes_(row_bytes), runs_(row_bytes.size()) {
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    std::int64_t offset = 0;
    for (std::size_t index = 0; index < row_bytes.size(); ++index) {
      Rows rows = layout.rows(index, rank);
      if (rows.count * row_bytes[index] == 0) {
        continue;
      }
      rows.shard_offset = offset;
      offset += round_up(rows.count * row_bytes[index], kAlignment);
      std::vector<Run>& runs = runs_[index];
      if (runs.empty() || runs.back().first_rank + runs.back().ranks != rank ||
          runs.back().rows.count != rows.count ||
          runs.back().rows.shard_offset != rows.shard_offset) {
        runs.push_back({.first_rank = rank, .rows = rows});
      }
      ++runs.back().ranks;
    }
    piece_bytes_ = std::max(piece_bytes_, offset);
  }
}

at::Tensor RowPacking::view_of(const at::Tensor& pieces, std::size_t index, Rows rows) const {
  return pieces.narrow(1, rows.shard_offset, rows.count * row_bytes_[index])
      .unflatten(1, {rows.count, row_bytes_[index]});
}

at::Tensor RowPacking::rows_in(const at::Tensor& pieces, std::size_t index, int rank) const {
  const auto run = std::ranges::find_if(runs_[index], [&](const Run& each) {
    return each.first_rank <= rank && rank < each.first_rank + each.ranks;
  });
  return view_of(pieces, index, run == runs_[index].end() ? Rows() : run->rows);
}

void RowPacking::for_each_run(
    const at::Tensor& pieces, std::size_t index,
    c10::function_ref<void(std::int64_t, const at::Tensor&)> visit) const {
  for (const Run& run : runs_[index]) {
    visit(run.rows.first, view_of(pieces.narrow(0, run.first_rank, run.ranks), index, run.rows));
  }
}

}  // namespace fsdp::detail

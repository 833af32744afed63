#include "engine/agreement/row_exchange.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "param/managed.h"

namespace fsdp::detail {

Message RowRequest::encode() const {
  return {unit,
          static_cast<std::int64_t>(index),
          static_cast<std::int64_t>(identity),
          span.first,
          span.end,
          row_bytes};
}

RowRequest RowRequest::decode(const Message& words) {
  return {static_cast<UnitId>(words[0]),
          static_cast<std::size_t>(words[1]),
          static_cast<std::uint64_t>(words[2]),
          {words[3], words[4]},
          words[5]};
}

// A sum of bytes, of which all but one are zero. An all-gather would need room for the largest
// piece on every rank.
at::Tensor RowExchange::gather(const RowRequest& request, const Unit& unit,
                               const at::Tensor& rows) {
  const std::int64_t size = (request.span.end - request.span.first) * request.row_bytes;
  at::Tensor bytes = at::zeros({size}, at::TensorOptions(unit.device()).dtype(at::kByte));
  const auto [own, all] = common_rows(unit, request.index, rows, request.span, bytes);
  all.copy_(own);
  context_->all_reduce(*unit.groups().holders, bytes, c10d::ReduceOp::SUM);
  return bytes;
}

void RowExchange::serve(const RowRequest& request, bool is_own) {
  const std::shared_ptr<Unit> unit = units_->find(request.unit);
  const at::Tensor rows = unit ? find_rows(*unit, request.index, request.identity) : at::Tensor();
  if (std::ranges::count(context_->channel().distinct({rows.defined() ? 1 : 0}), Message{0}) == 0) {
    units_->finish_reductions();
    const at::Tensor bytes = gather(request, *unit, rows);
    answer_ = is_own ? bytes : answer_;
  }
}

}  // namespace fsdp::detail

#include "param/packed_form.h"

#include <ATen/ops/empty.h>

#include "codecs/coding.h"

namespace fsdp::detail {
namespace {

std::vector<std::int64_t> row_bytes_of(const std::vector<PackedForm::Entry>& entries) {
  std::vector<std::int64_t> bytes;
  bytes.reserve(entries.size());
  for (const auto& [width, dtype, codec] : entries) {
    bytes.push_back(codec && width > 0 ? codec->row_bytes(width)
                                       : width * static_cast<std::int64_t>(elementSize(dtype)));
  }
  return bytes;
}

at::Tensor rows_for(const at::Tensor& run, std::int64_t first_row, const at::Tensor& whole) {
  return (whole.dim() == 0 ? whole.unsqueeze(0) : whole)
      .narrow(0, first_row, run.size(0) * run.size(1));
}

}  // namespace

PackedForm::PackedForm(const Layout& layout, std::vector<Entry> entries, int rank)
    : entries_(std::move(entries)),
      packing_(layout, row_bytes_of(entries_)),
      ranks_(layout.ranks()),
      rank_(rank) {}

void PackedForm::write(std::size_t index, const at::Tensor& rows, const at::Tensor& bytes) const {
  const Entry& entry = entries_[index];
  if (!entry.codec || rows.dtype() == at::kByte) {
    bytes.flatten(1)
        .view(entry.codec ? at::kByte : entry.dtype)
        .copy_(rows.view({bytes.size(0), -1}), /*non_blocking=*/true);
    return;
  }
  const at::Tensor adjacent =
      bytes.is_contiguous() ? bytes : at::empty(bytes.sizes(), bytes.options());
  encode_rows(*entry.codec, rows.to(bytes.device(), rows.scalar_type(), /*non_blocking=*/true),
              adjacent.flatten(0, 1));
  bytes.copy_(adjacent);
}

void PackedForm::read(std::size_t index, const at::Tensor& bytes, const at::Tensor& rows) const {
  if (const Entry& entry = entries_[index]; entry.codec) {
    decode_rows(*entry.codec, bytes.flatten(0, 1), rows);
  } else {
    rows.view({bytes.size(0), -1}).copy_(bytes.flatten(1).view(entry.dtype));
  }
}

void PackedForm::pack_own(const at::Tensor& packed, std::size_t index,
                          const at::Tensor& rows) const {
  if (carries(index) && rows.size(0) > 0) {
    write(index, rows,
          packing_.rows_in(packed.view({ranks_, -1}).narrow(0, rank_, 1), index, rank_));
  }
}

void PackedForm::pack_whole(const at::Tensor& packed, std::size_t index,
                            const at::Tensor& whole) const {
  packing_.for_each_run(packed.view({ranks_, piece_bytes()}), index,
                        [&](std::int64_t first_row, const at::Tensor& run) {
                          write(index, rows_for(run, first_row, whole), run);
                        });
}

void PackedForm::unpack_whole(const at::Tensor& packed, std::size_t index,
                              const at::Tensor& whole) const {
  packing_.for_each_run(packed.view({ranks_, piece_bytes()}), index,
                        [&](std::int64_t first_row, const at::Tensor& run) {
                          read(index, run, rows_for(run, first_row, whole));
                        });
}

void PackedForm::unpack_sum(const at::Tensor& pieces, std::size_t index,
                            const at::Tensor& rows) const {
  if (!carries(index) || rows.size(0) == 0) {
    return;
  }
  const at::Tensor bytes = packing_.rows_in(pieces.view({-1, piece_bytes()}), index, rank_);
  const std::int64_t terms = bytes.size(0);
  if (terms == 1) {
    read(index, bytes, rows);
    return;
  }
  // All terms of a chunk together are to be no larger than a chunk should.
  const at::Tensor all_terms = rows.view({rows.size(0), 1, -1}).expand({-1, terms, -1});
  in_row_chunks(all_terms, [&](std::int64_t first, std::int64_t count) {
    const at::Tensor wide =
        at::empty({terms * count, entries_[index].width},
                  rows.options().dtype(c10::promoteTypes(rows.scalar_type(), at::kFloat)));
    read(index, bytes.narrow(1, first, count), wide);
    rows.narrow(0, first, count).view({-1}).copy_(wide.view({terms, -1}).sum(0));
  });
}

}  // namespace fsdp::detail

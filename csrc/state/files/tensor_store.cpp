#include "state/files/tensor_store.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "state/files/checksum.h"
#include "state/files/pickled_file.h"

namespace fsdp::detail {
namespace {

// Far below the usual limit on descriptors, which a checkpoint of many ranks would exceed.
constexpr std::size_t kMaxOpenFiles = 64;
constexpr std::int64_t kReadChunkBytes = 32 * kBlockBytes;

template <typename Function>
void about_tensor(const std::string& name, const Function& function) {
  try {
    function();
  } catch (const CheckpointError& error) {
    fail<CheckpointError>("can't read tensor '{}': {}", name, reason_of(error));
  }
}

// Where the piece's part of the rows goes, in a tensor that begins at `first_row`.
at::Tensor box_in(const at::Tensor& rows, std::int64_t first_row, const Piece& piece,
                  RowRange part) {
  at::Tensor box = as_rows(rows).narrow(0, part.first - first_row, part.count);
  for (std::int64_t dim = 1; dim < box.dim(); ++dim) {
    box = box.narrow(dim, piece.origin[dim], piece.sizes[dim]);
  }
  return box;
}

void read_box(const File& file, std::int64_t offset, const TensorType& stored,
              const at::Tensor& box) {
  // A byte other than 0 or 1 is no bool, so those go through a conversion.
  const at::ScalarType dtype = stored.dtype == at::kBool ? at::kByte : stored.dtype;
  const std::int64_t row_bytes = stored.row_bytes();
  if (box.is_cpu() && box.scalar_type() == dtype && box.is_contiguous() && !box.is_conj() &&
      !box.is_neg()) {
    file.read(offset, box.mutable_data_ptr(), box.size(0) * row_bytes);
    return;
  }
  for (const RowRange chunk : chunks_of({0, box.size(0)}, row_bytes)) {
    const at::Tensor staged = at::empty(stored.sizes_of_rows(chunk.count), dtype);
    file.read(offset + (chunk.first * row_bytes), staged.mutable_data_ptr(),
              chunk.count * row_bytes);
    box.narrow(0, chunk.first, chunk.count).copy_(staged);
  }
}

// The rows of a transposed tensor lie all over its bytes, so it reads all that they span.
void read_strided_box(const File& file, const StoredTensor& stored, std::int64_t skipped_rows,
                      const at::Tensor& box) {
  const auto element = static_cast<std::int64_t>(c10::elementSize(stored.type.dtype));
  const auto bytes = static_cast<std::int64_t>(
      at::detail::computeStorageNbytes(box.sizes(), stored.strides, element));
  const at::ScalarType dtype = stored.type.dtype == at::kBool ? at::kByte : stored.type.dtype;
  const at::Tensor span = at::empty({bytes / element}, dtype);
  file.read(stored.offset + (skipped_rows * stored.strides[0] * element), span.mutable_data_ptr(),
            bytes);
  box.copy_(span.as_strided(box.sizes(), stored.strides));
}

}  // namespace

void read_rows(const File& file, const StoredTensor& stored, std::int64_t first_row,
               const at::Tensor& rows) {
  if (stored.strides.empty()) {
    read_box(file, stored.offset + (first_row * stored.type.row_bytes()), stored.type, rows);
  } else {
    read_strided_box(file, stored, first_row, rows);
  }
}

std::vector<RowRange> chunks_of(RowRange rows, std::int64_t row_bytes) {
  std::vector<RowRange> chunks;
  if (row_bytes > 0) {
    const std::int64_t step = std::max<std::int64_t>(kReadChunkBytes / row_bytes, 1);
    for (std::int64_t first = rows.first; first < rows.end(); first += step) {
      chunks.push_back(rows.intersect({first, step}));
    }
  }
  return chunks;
}

const File& TensorStore::open(std::size_t file) {
  if (const auto found = open_.find(file); found != open_.end()) {
    return found->second;
  }
  File opened = File::open(catalog_->path_of(file));
  const std::string path = opened.path();
  const auto before =
      known_.contains(file) ? known_.at(file).identity : catalog_->files[file].identity;
  if (before && *before != opened.identity()) {
    fail<CheckpointError>("'{}' changed while it was being read", path);
  }
  if (!known_.contains(file)) {
    const std::optional<Seal>& seal = catalog_->files[file].seal;
    Known fresh{.header = read_any_header(opened), .identity = opened.identity()};
    if (seal && (seal->header_checksum != fresh.header.seal.header_checksum ||
                 seal->bytes != fresh.header.seal.bytes)) {
      fail<CheckpointError>(
          "'{}' is corrupt or from another checkpoint: its header is not the one in the manifest",
          path);
    }
    known_.emplace(file, std::move(fresh));
  }
  if (open_.size() == kMaxOpenFiles) {
    open_.erase(open_.begin());
  }
  return open_.emplace(file, std::move(opened)).first->second;
}

template <typename Visit>
void TensorStore::for_each_part(const std::string& name, RowRange rows, const Visit& visit) {
  const Catalog::Tensor& tensor = catalog_->tensors.at(name);
  about_tensor(name, [&] {
    for (const Piece& piece : tensor.parts_with(rows)) {
      const RowRange part = piece.rows().intersect(rows);
      const TensorType type{.dtype = tensor.type.dtype, .sizes = piece.sizes};
      const File& file = open(piece.file);
      const auto& held = known_.at(piece.file).header.tensors;
      const auto stored = held.find(name);
      if (stored == held.end() || stored->second.type != type ||
          stored->second.origin != piece.origin) {
        fail<CheckpointError>("'{}' should hold {} of it from row {}, and doesn't",
                              file.path().string(), type.text(), piece.rows().first);
      }
      visit(file, stored->second, piece, part);
    }
  });
}

void TensorStore::check(const std::string& name, RowRange rows) {
  const auto check_blocks = [&](const File& file, const StoredTensor& stored, const Piece& piece,
                                RowRange part) {
    if (!catalog_->files[piece.file].seal) {
      return;
    }
    const std::int64_t row_bytes = stored.type.row_bytes();
    const std::int64_t begin = (part.first - piece.rows().first) * row_bytes;
    for (std::int64_t block = begin / kBlockBytes;
         block < blocks_in(begin + (part.count * row_bytes)); ++block) {
      const std::int64_t offset = block * kBlockBytes;
      const std::int64_t bytes = std::min(kBlockBytes, stored.type.bytes() - offset);
      block_.resize(kBlockBytes);
      file.read(stored.offset + offset, block_.data(), bytes);
      const std::size_t at = std::min(block * kChecksumDigits, stored.checksums.size());
      if (stored.checksums.compare(at, kChecksumDigits,
                                   checksum_of(std::string_view(block_).substr(0, bytes))) != 0) {
        fail<CheckpointError>("'{}' is corrupt: the {} bytes at {} don't match their checksum",
                              file.path().string(), bytes, stored.offset + offset);
      }
    }
  };
  for_each_part(name, rows, check_blocks);
}

void TensorStore::check_files(std::size_t first, std::size_t stride) {
  for (std::size_t file = first; file < catalog_->files.size(); file += stride) {
    try {
      if (!known_.contains(file)) {
        open(file);
      }
    } catch (const CheckpointError&) {  // Again, to name a tensor that it should hold.
      for (const auto& [name, tensor] : catalog_->tensors) {
        if (std::ranges::count(tensor.parts_with(tensor.type.rows()), file, &Piece::file) > 0) {
          about_tensor(name, [&] { open(file); });
        }
      }
      throw;
    }
  }
}

void TensorStore::read(const std::string& name, std::int64_t first_row, const at::Tensor& rows) {
  for_each_part(
      name, {first_row, as_rows(rows).size(0)},
      [&](const File& file, const StoredTensor& stored, const Piece& piece, RowRange part) {
        read_rows(file, stored, part.first - piece.rows().first,
                  box_in(rows, first_row, piece, part));
      });
}

at::Tensor TensorStore::fetch(const std::string& name) {
  const TensorType& type = catalog_->tensors.at(name).type;
  check(name, type.rows());  // Before its size is believed.
  at::Tensor whole = at::empty(type.sizes, type.dtype);
  read(name, 0, whole);
  return whole;
}

}  // namespace fsdp::detail

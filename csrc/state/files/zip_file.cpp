#include "state/files/zip_file.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/Contiguity.h>

#include <algorithm>

#include "support/hash.h"

namespace fsdp::detail {

std::size_t FileAdapter::size() const {
  return file_->size();
}

// The zip library is written in C, and so takes a short count in place of an exception.
std::size_t FileAdapter::read(std::uint64_t offset, void* data, std::size_t bytes,
                              const char* /*what*/) const {
  try {
    file_->read(static_cast<std::int64_t>(offset), data, static_cast<std::int64_t>(bytes));
    return bytes;
  } catch (const CheckpointError&) {
    return 0;
  }
}

ZipFile::ZipFile(const File& file) : file_(&file), reader_(std::make_shared<FileAdapter>(file)) {
  if (has("byteorder") && read("byteorder", kMaxHeaderBytes) == "big") {
    throw Malformed("it is big-endian. Load it in PyTorch and save it again");
  }
}

ByteRange ZipFile::extent_of(const std::string& record) {
  if (!has(record)) {
    throw Malformed("it lacks the record '{}'", record);
  }
  constexpr std::int64_t kMethodOffset = 8;
  const auto header = static_cast<std::int64_t>(reader_.getRecordHeaderOffset(record));
  if (file_->read_text(header + kMethodOffset, 2) != std::string(2, '\0')) {
    throw Malformed("it is compressed. Load it in PyTorch and save it again");
  }
  return {.offset = static_cast<std::int64_t>(reader_.getRecordOffset(record)),
          .bytes = static_cast<std::int64_t>(reader_.getRecordSize(record))};
}

std::string ZipFile::read(const std::string& record, std::int64_t max_bytes) {
  if (!has(record)) {
    throw Malformed("it lacks the record '{}'", record);
  }
  if (std::cmp_greater(reader_.getRecordSize(record), max_bytes)) {
    throw Malformed("its record '{}' has more than {} bytes", record, max_bytes);
  }
  std::string text(reader_.getRecordSize(record), '\0');
  reader_.getRecord(record, text.data(), text.size());
  return text;
}

std::uint64_t ZipFile::fingerprint() {
  std::int64_t end_of_records = 0;
  for (const std::string& record : records()) {
    end_of_records =
        std::max(end_of_records, static_cast<std::int64_t>(reader_.getRecordOffset(record)));
  }
  // The last record is a small one, and the directory follows it.
  const std::int64_t bytes = std::min(file_->size() - end_of_records, kMaxHeaderBytes);
  return stable_hash(file_->read_text(file_->size() - bytes, std::max<std::int64_t>(bytes, 0)));
}

StoredTensor placed_in(ByteRange storage, StoredTensor stored, const std::string& name,
                       std::int64_t file_bytes) {
  const std::size_t span = at::detail::computeStorageNbytes(stored.type.sizes, stored.strides,
                                                            c10::elementSize(stored.type.dtype));
  if (storage.bytes > file_bytes - storage.offset) {
    throw Malformed("it is truncated before the end of tensor '{}'", name);
  }
  if (span > 0 && std::cmp_greater(span, storage.bytes - stored.offset)) {
    throw Malformed("tensor '{}' reaches beyond its storage", name);
  }
  stored.offset += storage.offset;
  if (span == 0 || c10::_compute_contiguous<std::int64_t>(stored.type.sizes, stored.strides, 1)) {
    stored.strides.clear();
  }
  return stored;
}

}  // namespace fsdp::detail

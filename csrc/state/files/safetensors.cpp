#include "state/files/safetensors.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>

#include "state/files/checksum.h"

namespace fsdp::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr std::int64_t kLengthBytes = 8;
constexpr const char* kMetadataKey = "__metadata__";
constexpr const char* kShardingKey = "DCP_SHARDING_INFO";
constexpr const char* kOriginKey = "saved_offsets";
constexpr const char* kChecksumsKey = "libfsdp_checksums";

// What is converted, or brought from a device, at once. A multiple of the block.
constexpr std::int64_t kWriteChunkBytes = 32 * kBlockBytes;

std::string read_header_text(const File& file) {
  std::uint64_t length = 0;
  file.read(0, &length, kLengthBytes);
  if (std::cmp_greater(length, kMaxHeaderBytes)) {
    const bool pointer = file.read_text(0, kLengthBytes) == "version ";
    fail<CheckpointError>("'{}' is not a safetensors file: {}", file.path().string(),
                          pointer ? "it looks like a Git LFS pointer. Run git lfs pull."
                                  : fmt::format("its header claims {} bytes; the limit is {}",
                                                length, kMaxHeaderBytes));
  }
  const auto bytes = static_cast<std::int64_t>(length);
  if (bytes > file.size() - kLengthBytes) {
    fail<CheckpointError>("'{}' is truncated: it has {} bytes, and its header alone claims {}",
                          file.path().string(), file.size(), bytes);
  }
  return file.read_text(kLengthBytes, bytes);
}

// Metadata can hold only strings, so these tables are JSON inside JSON.
Json table_in(const Json& header, const char* key) {
  const auto metadata = header.find(kMetadataKey);
  if (metadata == header.end() || !metadata->contains(key)) {
    return nullptr;
  }
  return concerning("metadata", key,
                    [&] { return parse_json(metadata->at(key).get<std::string>()); });
}

StoredTensor stored_in(const Json& entry, const Json* sharding, const Json* checksums) {
  StoredTensor tensor{.type = type_in(entry)};
  const Sizes range = counts_in(entry.at("data_offsets"));
  if (range.size() != 2 || range[1] - range[0] != tensor.type.bytes()) {
    throw Malformed("its data_offsets don't span the {} bytes of {}", tensor.type.bytes(),
                    tensor.type.text());
  }
  tensor.offset = range[0];
  tensor.origin.resize(tensor.type.sizes.size());
  // PyTorch gives a zero-dim tensor the origin [] or [0].
  if (sharding != nullptr && !tensor.origin.empty()) {
    tensor.origin = counts_in(sharding->at(kOriginKey));
    if (tensor.origin.size() != tensor.type.sizes.size()) {
      throw Malformed("its {} don't match its dimensions", kOriginKey);
    }
    check_magnitude({.dtype = tensor.type.dtype, .sizes = tensor.origin});
  }
  if (checksums != nullptr) {
    tensor.checksums = checksums->get<std::string>();
  }
  return tensor;
}

// Also makes the offsets count from the start of the file.
void check_filled(Header& header, std::int64_t data_start, const File& file) {
  std::vector<std::tuple<std::int64_t, std::int64_t, const std::string*, StoredTensor*>> spans;
  spans.reserve(header.tensors.size());
  for (auto& [name, tensor] : header.tensors) {
    spans.emplace_back(tensor.offset, tensor.type.bytes(), &name, &tensor);
  }
  std::ranges::sort(spans);
  std::int64_t end = data_start;
  for (const auto& [offset, bytes, name, tensor] : spans) {
    if (offset != end - data_start) {
      throw Malformed("tensor '{}' starts at {}; expected {}", *name, offset, end - data_start);
    }
    tensor->offset = end;
    end += bytes;
    if (end > header.seal.bytes) {
      fail<CheckpointError>("'{}' is truncated: it has {} bytes, and tensor '{}' ends at {}",
                            file.path().string(), header.seal.bytes, *name, end);
    }
  }
  if (end != header.seal.bytes) {
    throw Malformed("{} bytes follow its last tensor", header.seal.bytes - end);
  }
}

}  // namespace

Header read_header(const File& file) {
  const std::string text = read_header_text(file);
  Header header{.tensors = {},
                .seal = {.bytes = file.size(), .header_checksum = checksum_of(text)}};
  interpreting(file.path(), [&] {
    const Json json = parse_json(text);
    const Json sharding = table_in(json, kShardingKey);
    const Json checksums = table_in(json, kChecksumsKey);
    for (const auto& entry : object_in(json)) {
      const std::string& name = entry.first;
      const auto row_of = [&](const Json& table) {
        return table.contains(name) ? &table.at(name) : nullptr;
      };
      if (name != kMetadataKey) {
        header.tensors[name] = concerning("tensor", name, [&] {
          return stored_in(entry.second, row_of(sharding), row_of(checksums));
        });
      }
    }
    check_filled(header, kLengthBytes + std::ssize(text), file);
  });
  return header;
}

std::string header_checksum_of(const File& file) {
  return checksum_of(read_header_text(file));
}

SafetensorsWriter::SafetensorsWriter(File file, std::vector<Entry> entries, Kind kind)
    : entries_(std::move(entries)),
      progress_(entries_.size()),
      kind_(kind),
      file_(std::move(file)) {
  // With the widest dtypes first, every tensor is aligned.
  std::vector<std::size_t> order(entries_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::size_t i) { return c10::elementSize(entries_[i].type.dtype); });
  std::int64_t end = 0;
  for (const std::size_t i : order) {
    require_storable(entries_[i].name, entries_[i].type.dtype);
    const std::int64_t bytes = entries_[i].type.bytes();
    progress_[i].offset = std::exchange(end, end + bytes);
    progress_[i].checksums.resize(kind == Kind::Pieces ? blocks_in(bytes) * kChecksumDigits : 0,
                                  '0');
  }
  const std::string text = header();
  header_bytes_ = std::ssize(text);  // The checksums won't change its length.
  interpreting(file_.path(),
               [&] { check_json_limits(std::string_view(text).substr(kLengthBytes)); });
  if (header_bytes_ - kLengthBytes > kMaxHeaderBytes) {
    fail<CheckpointError>("the header of '{}' would have {} bytes; the limit is {}",
                          file_.path().string(), header_bytes_, kMaxHeaderBytes);
  }
  file_.shorten_to(header_bytes_ + end);
  file_.reserve(header_bytes_ + end);
}

std::string SafetensorsWriter::header() const {
  Json json{{kMetadataKey, {{"format", "pt"}}}};
  Json sharding = Json::object();
  Json checksums = Json::object();
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const auto& [name, type, origin] = entries_[i];
    Json entry = json_of(type);
    entry["data_offsets"] = {progress_[i].offset, progress_[i].offset + type.bytes()};
    if (!json.emplace(name, std::move(entry)).second) {
      fail("two tensors would be saved as '{}'. Rename one.", name);
    }
    sharding[name][kOriginKey] = origin.empty() ? Sizes(type.sizes.size()) : origin;
    checksums[name] = progress_[i].checksums;
  }
  if (kind_ == Kind::Pieces) {
    json[kMetadataKey].update({{"DCP_VERSION", "1.0"},
                               {kShardingKey, sharding.dump()},
                               {kChecksumsKey, checksums.dump()}});
  }
  std::string text = json.dump();
  text.resize((text.size() + kLengthBytes - 1) / kLengthBytes * kLengthBytes, ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(std::uint64_t{text.size()});
  return text.insert(0, length.data(), length.size());
}

void SafetensorsWriter::append(std::size_t entry, const at::Tensor& rows) {
  const at::ScalarType dtype = entries_[entry].type.dtype;
  const std::int64_t step = kWriteChunkBytes / static_cast<std::int64_t>(c10::elementSize(dtype));
  const at::Tensor flat = rows.reshape({-1});
  try {
    for (std::int64_t first = 0; first < flat.numel(); first += step) {
      const at::Tensor chunk = flat.slice(0, first, first + step)
                                   .to(at::kCPU, dtype)
                                   .resolve_conj()
                                   .resolve_neg()
                                   .contiguous();
      write(progress_[entry], {static_cast<const char*>(chunk.const_data_ptr()), chunk.nbytes()});
    }
  } catch (const CheckpointError& error) {
    fail<CheckpointError>("can't save tensor '{}': {}", entries_[entry].name, reason_of(error));
  }
}

void SafetensorsWriter::write(Progress& progress, std::string_view bytes) {
  // A block at a time, so that the write finds it in the cache.
  for (std::size_t done = 0; done < bytes.size(); done += kBlockBytes) {
    const std::string_view block = bytes.substr(done, kBlockBytes);
    if (kind_ == Kind::Pieces) {
      progress.checksums.replace(progress.written / kBlockBytes * kChecksumDigits, kChecksumDigits,
                                 checksum_of(block));
    }
    file_.write(header_bytes_ + progress.offset + progress.written, block);
    progress.written += std::ssize(block);
  }
  unsynced_bytes_ += std::ssize(bytes);
  if (unsynced_bytes_ >= kWriteChunkBytes) {
    file_.start_sync();
    unsynced_bytes_ = 0;
  }
}

Seal SafetensorsWriter::finish() {
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    TORCH_INTERNAL_ASSERT(progress_[i].written == entries_[i].type.bytes(), entries_[i].name);
  }
  const std::string text = header();
  file_.write(0, text);
  file_.sync();
  return {.bytes = file_.size(),
          .header_checksum = checksum_of(std::string_view(text).substr(kLengthBytes))};
}

}  // namespace fsdp::detail

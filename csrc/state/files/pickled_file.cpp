#include "state/files/pickled_file.h"

#include <algorithm>
#include <functional>

#include "state/files/pickle.h"
#include "state/files/zip_file.h"

namespace fsdp::detail {
namespace {

using Pickled = Pickle::Object;
using PickledKind = Pickle::Kind;

// The pickle of a magic number, after the two bytes that give its protocol.
constexpr std::string_view kLegacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr std::int64_t kOpeningBytes = 32;

struct PickledTensor {
  StoredTensor stored;  // Its offset counts from the storage.
  std::string storage;
  std::int64_t storage_element_bytes = 0;
};

// As "torch.FloatStorage" or "torch.float8_e4m3fn".
at::ScalarType dtype_of_name(const std::string& name) {
  for (const char* const known : {"F64", "F32", "F16", "BF16", "F8_E5M2", "F8_E4M3", "C64", "I64",
                                  "I32", "I16", "I8", "U64", "U32", "U16", "U8", "BOOL"}) {
    const at::ScalarType dtype = dtype_named(known).value_or(at::kByte);
    if (name == fmt::format("torch.{}Storage", c10::toString(dtype)) ||
        name == fmt::format("torch.{}", c10::getDtypeNames(dtype).first)) {
      return dtype;
    }
  }
  if (name == "torch.storage.UntypedStorage") {
    return at::kByte;
  }
  throw Malformed("the type '{:.100}' is not supported", name);
}

std::int64_t count_at(const Pickle& pickle, const Pickled& parent, std::size_t index) {
  const std::int64_t count = pickle.item(parent, index, PickledKind::Integer).integer;
  if (count < 0) {
    throw Malformed("a size, stride or offset is out of range");
  }
  return count;
}

Sizes counts_at(const Pickle& pickle, const Pickled& parent, std::size_t index) {
  const Pickled& list = pickle.item(parent, index, PickledKind::Sequence);
  Sizes counts;
  for (std::size_t i = 0; i < list.items.size(); ++i) {
    counts.push_back(count_at(pickle, list, i));
  }
  return counts;
}

// The arguments are the storage, the offset, the sizes, the strides, `requires_grad` and the hooks.
// Version 3 adds the dtype. Any more mark a lazy negation or conjugation.
PickledTensor tensor_in(const Pickle& pickle, const Pickled& value) {
  const Pickled& call =
      value.text.starts_with("torch._utils._rebuild_parameter") ? pickle.item(value, 0) : value;
  const bool names_dtype = call.text == "torch._utils._rebuild_tensor_v3";
  if (call.kind != PickledKind::Call || call.items.size() > (names_dtype ? 7U : 6U) ||
      !(names_dtype || call.text == "torch._utils._rebuild_tensor_v2" ||
        call.text == "torch._utils._rebuild_tensor")) {
    throw Malformed("it is not a plain dense tensor. Save the state dict itself, of plain tensors");
  }
  // The id is "storage", the type, the key, the device and the size. Very old files add a view.
  const Pickled& id = pickle.item(call, 0, PickledKind::Storage);
  if (id.items.size() > 5 && pickle.item(id, 5).kind != PickledKind::None) {
    throw Malformed("its storage is a view of another. Load the file in PyTorch and save it again");
  }
  const at::ScalarType storage_dtype = dtype_of_name(pickle.item(id, 1).text);
  const TensorType type{
      .dtype = names_dtype ? dtype_of_name(pickle.item(call, 6).text) : storage_dtype,
      .sizes = counts_at(pickle, call, 2)};
  check_magnitude(type);
  const Sizes strides = counts_at(pickle, call, 3);
  if (strides.size() != type.sizes.size()) {
    throw Malformed("its strides don't match its dimensions");
  }
  return {.stored = {.type = type,
                     .offset = count_at(pickle, call, 1) *
                               static_cast<std::int64_t>(c10::elementSize(type.dtype)),
                     .origin = Sizes(type.sizes.size()),
                     .strides = strides},
          .storage = pickle.item(id, 2, PickledKind::Text).text,
          .storage_element_bytes = static_cast<std::int64_t>(c10::elementSize(storage_dtype))};
}

std::map<std::string, PickledTensor> tensors_in_pickle(const Pickle& pickle) {
  const Pickled& dict = pickle.root();
  if (dict.kind != PickledKind::Dict) {
    throw Malformed("it holds no state dict");
  }
  std::map<std::string, PickledTensor> tensors;
  std::int64_t text_bytes = 0;  // The memo lets a short pickle use a long text many times.
  for (std::size_t i = 0; i < dict.items.size(); i += 2) {
    const std::string& name = pickle.item(dict, i, PickledKind::Text).text;
    const PickledTensor& tensor = tensors[name] =
        concerning("entry", name, [&] { return tensor_in(pickle, pickle.item(dict, i + 1)); });
    text_bytes += std::ssize(name) + std::ssize(tensor.storage);
    if (text_bytes > kMaxHeaderBytes) {
      throw Malformed("its names have more than {} bytes", kMaxHeaderBytes);
    }
  }
  return tensors;
}

Header header_of(const File& file, const std::map<std::string, PickledTensor>& tensors,
                 const std::function<ByteRange(const std::string&)>& extent_of) {
  Header header{.tensors = {}, .seal = {.bytes = file.size(), .header_checksum = ""}};
  for (const auto& [name, tensor] : tensors) {
    header.tensors.emplace(
        name, placed_in(extent_of(tensor.storage), tensor.stored, name, header.seal.bytes));
  }
  return header;
}

Header read_zip_header(const File& file) {
  ZipFile zip(file);
  return header_of(file, tensors_in_pickle(Pickle(file, zip.extent_of("data.pkl").offset)),
                   [&](const std::string& key) { return zip.extent_of("data/" + key); });
}

// Three small pickles come first. After the state dict comes a list of the storages' keys, and then
// each storage, with its number of elements in front.
Header read_legacy_header(const File& file) {
  std::int64_t position = 0;
  for (int i = 0; i < 3; ++i) {
    position = Pickle(file, position).end();
  }
  const Pickle state(file, position);
  const std::map<std::string, PickledTensor> tensors = tensors_in_pickle(state);
  std::map<std::string, std::int64_t> element_bytes;
  for (const auto& [name, tensor] : tensors) {
    element_bytes[tensor.storage] = tensor.storage_element_bytes;
  }
  const Pickle keys(file, state.end());
  position = keys.end();
  std::map<std::string, ByteRange> extents;
  for (std::size_t i = 0; i < keys.root().items.size(); ++i) {
    const std::string& key = keys.item(keys.root(), i, PickledKind::Text).text;
    if (!element_bytes.contains(key)) {
      throw Malformed("it has a storage that belongs to none of its tensors");
    }
    std::uint64_t elements = 0;
    file.read(position, &elements, sizeof(elements));
    position += sizeof(elements);
    if (std::cmp_greater(elements, (file.size() - position) / element_bytes.at(key))) {
      throw Malformed("it is truncated: it has {} bytes", file.size());
    }
    extents[key] = {position, static_cast<std::int64_t>(elements) * element_bytes.at(key)};
    position += extents[key].bytes;
  }
  return header_of(file, tensors, [&](const std::string& key) { return extents[key]; });
}

}  // namespace

Header read_any_header(const File& file) {
  const std::string opening = file.read_text(0, std::min(file.size(), kOpeningBytes));
  const bool is_zip = opening.starts_with(kZipOpening);
  if (file.path().extension() == ".safetensors" ||
      (!is_zip && opening.find(kLegacyMagic) == std::string::npos)) {
    return read_header(file);
  }
  return interpreting(file.path(), [&] {
    try {
      return is_zip ? read_zip_header(file) : read_legacy_header(file);
    } catch (const c10::Error&) {  // Its message may quote bytes that are no text.
      throw Malformed("it is truncated or damaged, or is an archive that torch.save didn't write");
    }
  });
}

}  // namespace fsdp::detail

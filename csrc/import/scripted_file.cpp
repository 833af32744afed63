// LibTorch's loader allocates memory for each storage, and asks its adapter to fill that. Ours only
// notes the request, so the pages stay untouched and cost nothing.

#include "import/scripted_file.h"

#include <torch/csrc/jit/serialization/import.h>

#include <map>
#include <set>

#include "compat/dispatch.h"

namespace fsdp::detail::importing {
namespace {

constexpr std::int64_t kLeastBytesToSkip = 65'536;

class SkippingAdapter final : public FileAdapter {
 public:
  SkippingAdapter(const File& file, std::map<std::int64_t, std::int64_t> storages)
      : FileAdapter(file), storages_(std::move(storages)) {}

  std::size_t read(std::uint64_t offset, void* data, std::size_t bytes,
                   const char* what) const override {
    const auto storage = storages_.find(static_cast<std::int64_t>(offset));
    if (storage == storages_.end() || std::cmp_not_equal(storage->second, bytes)) {
      return FileAdapter::read(offset, data, bytes, what);
    }
    skipped[data] = {.offset = storage->first, .bytes = storage->second};
    return bytes;
  }

  mutable std::map<const void*, ByteRange> skipped;  // By the memory that they were meant for.

 private:
  std::map<std::int64_t, std::int64_t> storages_;  // From offsets to sizes.
};

// None if the model has code that runs while it is loaded, since that may read any tensor.
std::map<std::int64_t, std::int64_t> storages_to_skip(ZipFile& zip) {
  std::map<std::int64_t, std::int64_t> storages;
  for (const std::string& record : zip.records()) {
    if (record.starts_with("code/") && record.ends_with(".py")) {
      const std::string code = zip.read(record, kMaxHeaderBytes);
      if (code.find("__setstate__") != std::string::npos ||
          code.find("torch.classes.") != std::string::npos) {
        return {};
      }
    } else if (record.starts_with("data/")) {
      if (const ByteRange extent = zip.extent_of(record); extent.bytes >= kLeastBytesToSkip) {
        storages[extent.offset] = extent.bytes;
      }
    }
  }
  const std::string pickle = zip.read("data.pkl", kMaxHeaderBytes);
  const bool has_other_tensors = pickle.find("_rebuild_sparse") != std::string::npos ||
                                 pickle.find("_rebuild_qtensor") != std::string::npos;
  return has_other_tensors ? decltype(storages)() : storages;
}

torch::jit::Module load_through(const std::shared_ptr<SkippingAdapter>& adapter) {
  try {
    const compat::PlainScope plain;
    return torch::jit::load(adapter, c10::Device(c10::kCPU));
  } catch (const std::exception& error) {  // It names an unknown operator, for one.
    throw Malformed("TorchScript refuses it: {:.1000?}", reason_of(error));
  }
}

}  // namespace

torch::jit::Module read_scripted(ModelFile& file) {
  const auto adapter = std::make_shared<SkippingAdapter>(file.file(), storages_to_skip(file.zip()));
  torch::jit::Module module = load_through(adapter);

  c10::IValue::HashIdentityIValues seen;
  std::map<const void*, std::vector<at::Tensor>> users;
  c10::IValue(module._ivalue()).visit([&](const c10::IValue& value) {
    const bool is_new = seen.insert(value).second;
    if (is_new && value.isTensor() && value.toTensor().has_storage()) {
      users[value.toTensor().storage().data()].push_back(value.toTensor());
    }
    return !is_new;
  });
  std::set<const c10::TensorImpl*> parameters;
  for (const at::Tensor& parameter : module.parameters()) {
    parameters.insert(parameter.unsafeGetTensorImpl());
  }
  for (const auto& [memory, extent] : adapter->skipped) {
    if (!users.contains(memory)) {
      continue;
    }
    const at::Tensor& first = users.at(memory).front();
    if (users.at(memory).size() == 1 && parameters.contains(first.unsafeGetTensorImpl()) &&
        first.is_contiguous() && first.storage_offset() == 0 &&
        std::cmp_equal(first.nbytes(), extent.bytes) &&
        first.nbytes() == first.storage().nbytes()) {
      file.read_later({.type = TensorType::of(first), .offset = extent.offset}, first);
    } else {
      file.file().read(extent.offset, first.storage().mutable_data(), extent.bytes);
    }
  }
  return module;
}

}  // namespace fsdp::detail::importing

#include "state/archive/archive_file.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <exception>
#include <random>

#include "state/files/json.h"

namespace fsdp::detail {

void read_archive(const fs::path& file, const std::string& kind,
                  const std::function<void(torch::serialize::InputArchive&)>& read) {
  const File source = File::open(file);
  const auto size = static_cast<std::uint64_t>(source.size());
  const auto read_bytes = [&](std::uint64_t offset, void* data, std::size_t wanted) {
    const std::size_t bytes = std::min(wanted, size - std::min(offset, size));
    source.read(static_cast<std::int64_t>(offset), data, static_cast<std::int64_t>(bytes));
    return bytes;
  };
  try {
    torch::serialize::InputArchive archive;
    archive.load_from(read_bytes, [&] { return size; }, at::kCPU);
    read(archive);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    const std::string reason = reason_of(error);
    fail<CheckpointError>("'{}' is not a whole archive that torch::save made of {} in C++: {}",
                          file.string(), kind, reason.substr(0, reason.find('\n', 1)));
  }
}

void require_within_storage(const std::string& name, const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.numel() == 0) {
    return;
  }
  const auto negative = [](std::int64_t number) { return number < 0; };
  if (tensor.storage_offset() < 0 || std::ranges::any_of(tensor.strides(), negative) ||
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size(),
                                       tensor.storage_offset()) > tensor.storage().nbytes()) {
    throw Malformed("tensor '{}' reaches beyond its data", name);
  }
}

void write_archive(const fs::path& file,
                   const std::function<void(torch::serialize::OutputArchive&)>& fill) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(fs::absolute(file, error), error);  // Behind links.
  if (error || (fs::exists(target, error) && !fs::is_regular_file(target, error))) {
    fail<CheckpointError>("can't write an archive to '{}': expected the name of a regular file",
                          file.string());
  }
  torch::serialize::OutputArchive archive;
  fill(archive);

  const File folder = File::open_folder(target.parent_path());
  const File draft = File::create(target.parent_path() /
                                  fmt::format(".fsdp-archive-{:08x}", std::random_device()()));
  auto unless_renamed = c10::make_scope_exit([&] { ::unlink(draft.path().c_str()); });
  // LibTorch also writes from a destructor, where an exception would end the process.
  std::exception_ptr failure;
  std::int64_t offset = 0;
  archive.save_to([&](const void* data, std::size_t bytes) {
    try {
      if (!failure) {
        draft.write(offset, {static_cast<const char*>(data), bytes});
      }
    } catch (const CheckpointError&) {
      failure = std::current_exception();
    }
    offset += static_cast<std::int64_t>(bytes);
    return bytes;
  });
  if (failure) {
    std::rethrow_exception(failure);
  }
  draft.sync();
  if (const fs::file_status old = fs::status(target, error); fs::exists(old)) {
    fs::permissions(draft.path(), old.permissions(), error);
  }
  if (std::rename(draft.path().c_str(), target.c_str()) != 0) {
    fail_to("replace", file, errno);
  }
  unless_renamed.release();
  folder.sync();
}

}  // namespace fsdp::detail

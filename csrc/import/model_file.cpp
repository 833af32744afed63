#include "import/model_file.h"

#include "compat/dispatch.h"
#include "dispatch/trap.h"
#include "state/files/tensor_store.h"
#include "support/hash.h"
#include "tape/tape.h"

namespace fsdp::detail::importing {

ModelFile::ModelFile(File file)
    : file_(std::move(file)),
      identity_(file_.identity()),
      zip_(file_),
      fingerprint_(zip_.fingerprint()) {}

void ModelFile::read(const StoredTensor& stored, std::int64_t first_row,
                     const at::Tensor& rows) const {
  const auto require_unchanged = [&] {
    if (file_.identity() != identity_) {
      fail<CheckpointError>(
          "'{}' has been written to since load_model opened it, and its weights weren't read yet",
          file_.path().string());
    }
  };
  if (rows.numel() > 0) {
    require_unchanged();
    read_rows(file_, stored, first_row, as_rows(rows));
    require_unchanged();
  }
}

void ModelFile::read_later(const StoredTensor& stored, const at::Tensor& tensor) {
  const c10::Storage absent(c10::Storage::use_byte_size_t(), stored.type.bytes(),
                            c10::DataPtr(nullptr, at::kCPU), c10::GetAllocator(at::kCPU),
                            /*resizable=*/true);
  tensor.set_data(compat::tensor_over(absent, 0, stored.type.dtype, stored.type.sizes));
  if (tensor.numel() == 0) {
    return;
  }
  install_trap();
  Tape::leave_in_file(tensor, {.fingerprint = hash_together(fingerprint_, stored.offset),
                               .read = [self = shared_from_this(), stored](std::int64_t first_row,
                                                                           const at::Tensor& rows) {
                                 self->read(stored, first_row, rows);
                               }});
}

void reading(const fs::path& path, const std::function<void(ModelFile&)>& function) {
  File file = File::open(path);
  try {
    concerning("can't load the model", path.native(), [&] {
      if (!file.read_text(0, std::min<std::int64_t>(file.size(), 4)).starts_with(kZipOpening)) {
        throw Malformed("it is no archive of torch.export.save or torch.jit.save");
      }
      try {
        function(*std::make_shared<ModelFile>(std::move(file)));
      } catch (const c10::Error&) {  // Its message may quote bytes that are no text.
        throw Malformed(
            "it is truncated or damaged, or is an archive that this version of PyTorch doesn't "
            "write");
      }
    });
  } catch (const Malformed& error) {
    fail<CheckpointError>("{}", error.what());
  }
}

}  // namespace fsdp::detail::importing

#pragma once

// Storage whose memory belongs to someone else, and comes and goes.

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>

#include <cstdint>
#include <string>

namespace fsdp::compat {

class BorrowedStorage : public c10::StorageImpl {
 public:
  BorrowedStorage(void* data, std::int64_t bytes, c10::Device device);

  /// Sets what a read of the raw pointer throws while there is no memory.
  void set_absence_message(std::string message);

  /// With null, the storage keeps its size, so that views can still be made, and a read of its raw
  /// pointer throws.
  void point_at(void* data);

 private:
  c10::Device device_;
};

/// Hands the memory of the tensor's storage, which nothing else may use, to another.
void move_into(const at::Tensor& tensor, c10::intrusive_ptr<BorrowedStorage> storage);

/// Frees an ordinary storage's memory. Whatever then reads it throws the message.
void revoke(c10::StorageImpl& storage, std::string message);

}  // namespace fsdp::compat

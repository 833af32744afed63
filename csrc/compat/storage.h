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
  ~BorrowedStorage() override;
  BorrowedStorage(const BorrowedStorage&) = delete;
  BorrowedStorage& operator=(const BorrowedStorage&) = delete;

  /// Sets what a read of the raw pointer throws while there is no memory.
  void set_absence_message(std::string message);

  /// With null, the storage keeps its size, so that views can still be made, and a read of its raw
  /// pointer throws.
  void point_at(void* data);

  /// Whether someone else has given it other memory, as Python's `share_memory_` does.
  [[nodiscard]] bool is_displaced();

 private:
  c10::Device device_;
  const void* borrowed_;
  bool comes_and_goes_ = false;
};

/// The profiler's `record_shapes` reads each operand's raw pointer before the trap can gather it.
/// So while it runs, an absent one is null and doesn't throw. Call this when it starts or stops.
void follow_profiler();

/// Hands the memory of the tensor's storage, which nothing else may use, to another.
void move_into(const at::Tensor& tensor, c10::intrusive_ptr<BorrowedStorage> storage);

/// Frees an ordinary storage's memory. Whatever then reads it throws the message.
void revoke(c10::StorageImpl& storage, std::string message);

/// Gives a revoked storage the memory of another, of the same size.
void restore(c10::StorageImpl& storage, const c10::Storage& from);

/// Whether it has a size and no memory.
bool is_absent(const at::TensorBase& tensor);

/// `set_data`, which also takes a tensor off the meta device.
void rebind(const at::Tensor& tensor, const at::Tensor& data);

}  // namespace fsdp::compat

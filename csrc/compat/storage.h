#pragma once

// Storage whose memory belongs to someone else, and comes and goes.

#include <ATen/core/Tensor.h>
#include <c10/core/StorageImpl.h>

#include <atomic>
#include <cstdint>
#include <functional>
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

  /// Counts those who may use the raw pointer. A storage begins with one, and with none it counts
  /// as absent.
  void add_users(int count);

  /// Lets readers see a CPU tensor's bytes in place of its own, until it is given an undefined one.
  void show(at::Tensor bytes);
  [[nodiscard]] bool is_showing() const { return shown_.defined(); }

  /// Whether someone else has given it other memory, as Python's `share_memory_` does.
  [[nodiscard]] bool is_displaced();

  /// Sets the checks of the raw pointer from all of the above.
  void arm();

 private:
  c10::Device device_;
  void* borrowed_;
  std::atomic<int> users_ = 1;
  at::Tensor shown_;
};

/// The profiler's `record_shapes` reads each operand's raw pointer before the trap sees it. This
/// lets it do so, and nobody else. `change` may start or stop the profiler.
void follow_profiler(const std::function<void()>& change);

/// Frees an ordinary storage's memory. Whatever then reads it throws the message.
void revoke(c10::StorageImpl& storage, std::string message);

/// Gives a revoked storage the memory of another, of the same size.
void restore(c10::StorageImpl& storage, const c10::Storage& from);

/// Whether it has a size and no memory.
bool is_absent(const at::TensorBase& tensor);

/// `set_data`, which also takes a tensor off the meta device.
void rebind(const at::Tensor& tensor, const at::Tensor& data);

/// What `set_data` does to an ordinary tensor, also for one that has a `set_data` of its own.
inline void take_metadata(const at::Tensor& tensor, const at::Tensor& data) {
  tensor.unsafeGetTensorImpl()->c10::TensorImpl::shallow_copy_from(data.getIntrusivePtr());
}

}  // namespace fsdp::compat

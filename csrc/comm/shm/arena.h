#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "support/shared_file.h"

namespace fsdp::shm {

/// The memory that this process lets its peers read and write. It is one sparse file, larger than
/// the machine's memory, so a peer maps it once and an offset names any buffer. Any thread may
/// call.
class Arena {
  struct Free {
    Arena* arena;
    std::int64_t bytes;
    void operator()(char* data) const { arena->free(data, bytes); }
  };

 public:
  using Block = std::unique_ptr<char, Free>;

  /// Made at the first call, and never destroyed. Throws `std::system_error` if it can't be.
  static Arena& own();

  /// Maps a peer's, once however many groups it is in. Throws likewise.
  static std::shared_ptr<char> view_of(const std::string& locator);

  [[nodiscard]] const std::string& locator() const { return file_.locator(); }
  [[nodiscard]] char* base() const { return base_.get(); }

  /// In a forked child, the memory is still the parent's. So the child can't touch it.
  [[nodiscard]] bool is_inherited() const { return inherited_; }

  /// Starts on a cache line.
  Block allocate(std::int64_t bytes);
  static std::int64_t size_of(const Block& block) { return block.get_deleter().bytes; }

  [[nodiscard]] bool holds(const void* data) const;

 private:
  explicit Arena(std::int64_t capacity);
  void free(const char* data, std::int64_t bytes);

  std::int64_t capacity_;
  detail::SharedFile file_;
  std::shared_ptr<char> base_;
  bool inherited_ = false;
  std::mutex mutex_;
  std::map<std::int64_t, std::int64_t> unused_;  // From start to end.
};

}  // namespace fsdp::shm

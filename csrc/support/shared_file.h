#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "support/descriptor.h"

namespace fsdp::detail {

/// Memory that other processes of this user can map, through /proc. It has no name in any file
/// system, so it goes with the last of them. A failure throws `std::system_error`.
class SharedFile {
 public:
  /// Its pages are zero, and cost nothing until they are touched.
  static SharedFile create(std::int64_t bytes);

  /// Fails if the process is out of sight, as in another container.
  static SharedFile open(const std::string& locator);

  /// One word, for `open`.
  [[nodiscard]] const std::string& locator() const { return locator_; }
  [[nodiscard]] int descriptor() const { return file_.get(); }
  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] std::shared_ptr<char> map() const;

  /// Whether the process that made the file has closed it or ended.
  static bool is_abandoned(const std::string& locator);

 private:
  SharedFile(Descriptor file, std::string locator)
      : file_(std::move(file)), locator_(std::move(locator)) {}

  Descriptor file_;
  std::string locator_;
};

}  // namespace fsdp::detail

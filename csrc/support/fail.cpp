#include "support/fail.h"

#include <c10/util/Exception.h>

#include <string_view>

namespace fsdp::detail {

std::string reason_of(const std::exception& error) {
  if (const auto* const torch_error = dynamic_cast<const c10::Error*>(&error)) {
    return torch_error->what_without_backtrace();
  }
  const std::string_view text = error.what();
  const std::size_t colon = text.find(": ");
  const bool opened = text.starts_with("libfsdp") && colon != std::string_view::npos;
  return std::string(opened ? text.substr(colon + 2) : text);
}

}  // namespace fsdp::detail

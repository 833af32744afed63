#pragma once

#include <fmt/format.h>
#include <fsdp/error.h>

#include <exception>
#include <string>
#include <utility>

#include "support/interpreter.h"

namespace fsdp::detail {

template <typename Kind = UsageError, typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Kind("libfsdp: " + interpreter().reword(fmt::format(message, std::forward<Args>(args)...)));
}

template <typename Kind = UsageError, typename... Args>
[[noreturn]] void fail_on(int rank, fmt::format_string<Args...> message, Args&&... args) {
  throw Kind(fmt::format("libfsdp, rank {}: ", rank) +
             interpreter().reword(fmt::format(message, std::forward<Args>(args)...)));
}

/// An error's own words, to quote in another: without our opening or LibTorch's backtrace.
std::string reason_of(const std::exception& error);

}  // namespace fsdp::detail

#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "support/descriptor.h"

namespace fsdp::detail {

/// One rank's trace, in the JSON that Perfetto and chrome://tracing open. It is whole after every
/// `flush`, so a job that is killed leaves one too.
class TraceFile {
 public:
  using Time = std::chrono::steady_clock::time_point;
  enum class Track : std::uint8_t { Program = 1, Engine };

  /// Makes the folder, and replaces the rank's file in it unless that is in use. Throws if it
  /// can't.
  TraceFile(const std::filesystem::path& folder, int rank);
  ~TraceFile() { flush(); }
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;

  // A full disk ends the trace, with a notice, and not the job.
  void add(Track track, std::string_view name, Time start, Time end);
  void flush();

 private:
  void stop(std::string_view why);

  std::filesystem::path path_;
  int rank_;
  pid_t process_ = ::getpid();
  Descriptor file_;
  std::int64_t written_ = 0;  // Without the closing bracket.
  std::string unwritten_;
};

}  // namespace fsdp::detail

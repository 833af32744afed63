#pragma once

#include <ATen/record_function.h>
#include <fsdp/stats.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "trace/trace_file.h"

namespace fsdp::detail {

/// Shows what the engine spends its time on: to PyTorch's profiler, in a trace of its own, and in
/// sums. Used under the engine's lock.
class Tracer {
  using Clock = std::chrono::steady_clock;

 public:
  enum class Activity : std::uint8_t { Gather, Reduce, AwaitGather, AwaitReduction, Vote };

  /// A scope that is spent on one activity.
  class Span {
   public:
    /// The unit's label must outlive it.
    Span(Tracer& tracer, Activity activity, std::string_view unit = {});
    ~Span();
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;

   private:
    [[nodiscard]] std::string name() const;

    Tracer* tracer_;
    Activity activity_;
    std::string_view unit_;
    Clock::time_point start_ = Clock::now();
    std::optional<at::RecordFunction> profiled_;
  };

  /// Without a folder it writes no trace.
  Tracer(const std::filesystem::path& folder, int rank);

  /// From now until the next such call, or `flush`, the program computes with this unit.
  void note_use(std::string_view pass, std::string_view unit);
  void note_prefetch(bool hit) { ++(hit ? hits_ : misses_); }

  /// Leaves the trace complete on disk.
  void flush();
  [[nodiscard]] bool writes_a_trace() const { return file_ != nullptr; }

  void count_into(Stats& stats) const;
  [[nodiscard]] std::string summary() const;

 private:
  [[nodiscard]] double seconds_in(Activity activity) const;
  void end_use();

  Clock::time_point start_ = Clock::now();
  std::array<Clock::duration, 5> spent_{};
  std::int64_t hits_ = 0;
  std::int64_t misses_ = 0;
  std::unique_ptr<TraceFile> file_;
  std::string use_;
  Clock::time_point use_start_;
};

}  // namespace fsdp::detail

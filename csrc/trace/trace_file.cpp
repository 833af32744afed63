#include "trace/trace_file.h"

#include <fcntl.h>
#include <sys/file.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "support/fail.h"

namespace fsdp::detail {
namespace {

constexpr std::size_t kMostUnwritten = 1'048'576;

// Perfetto in a browser opens little more.
constexpr std::int64_t kLongestTrace = 268'435'456;

constexpr std::string_view kTraceEnd = "\n]}\n";

std::string line_of(const nlohmann::json& event) {  // A module's name may hold any bytes.
  return event.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

double microseconds_in(std::chrono::steady_clock::duration duration) {
  return std::chrono::duration<double, std::micro>(duration).count();
}

}  // namespace

TraceFile::TraceFile(const std::filesystem::path& folder, int rank) : rank_(rank) {
  std::error_code ignored;  // The file says why.
  std::filesystem::create_directories(folder, ignored);
  // Each world has a rank of this number, and several may trace to one folder.
  for (int world = 1; !file_; ++world) {
    path_ = folder / (world == 1 ? fmt::format("rank-{}.json", rank)
                                 : fmt::format("rank-{}-{}.json", rank, world));
    Descriptor file(::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
    if (file && ::flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      continue;
    }
    if (!file || ::ftruncate(file.get(), 0) != 0) {
      fail_on(rank, "can't write the trace {}: {}", path_.string(),
              std::generic_category().message(errno));
    }
    file_ = std::move(file);
  }
  const auto title = [&](const char* kind, Track track, const std::string& name) {
    return line_of({{"ph", "M"},
                    {"name", kind},
                    {"pid", rank + 1},
                    {"tid", track},
                    {"args", {{"name", name}}}});
  };
  // The list is written piece by piece, and each flush closes it anew.
  unwritten_ = fmt::format("{{\"traceEvents\":[\n{},\n{},\n{}",
                           title("process_name", Track::Program, fmt::format("rank {}", rank)),
                           title("thread_name", Track::Program, "program"),
                           title("thread_name", Track::Engine, "libfsdp"));
  flush();
}

void TraceFile::add(Track track, std::string_view name, Time start, Time end) {
  if (file_) {
    unwritten_ += ",\n" + line_of({{"ph", "X"},
                                   {"name", name},
                                   {"pid", rank_ + 1},
                                   {"tid", track},
                                   {"ts", microseconds_in(start.time_since_epoch())},
                                   {"dur", microseconds_in(end - start)}});
  }
  if (unwritten_.size() > kMostUnwritten) {
    flush();
  }
}

void TraceFile::flush() {
  if (!file_ || unwritten_.empty() || ::getpid() != process_) {
    unwritten_.clear();
    return;
  }
  const std::string text = std::exchange(unwritten_, {}).append(kTraceEnd);
  if (::pwrite(file_.get(), text.data(), text.size(), written_) != std::ssize(text)) {
    const bool is_whole = ::ftruncate(file_.get(), written_) == 0 &&
                          ::pwrite(file_.get(), kTraceEnd.data(), kTraceEnd.size(), written_) > 0;
    stop(is_whole ? "the disk takes no more" : "it can't be written");
    return;
  }
  written_ += std::ssize(text) - std::ssize(kTraceEnd);
  if (written_ > kLongestTrace) {
    stop("it is as long as a viewer can open");
  }
}

void TraceFile::stop(std::string_view why) {
  file_ = Descriptor();
  std::cerr << fmt::format("libfsdp, rank {}: the trace {} ends here: {}\n", rank_, path_.string(),
                           why);
}

}  // namespace fsdp::detail

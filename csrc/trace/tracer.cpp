#include "trace/tracer.h"

#include <fmt/format.h>

#include <utility>

namespace fsdp::detail {

Tracer::Span::Span(Tracer& tracer, Activity activity, std::string_view unit)
    : tracer_(&tracer), activity_(activity), unit_(unit) {
  if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) {
    profiled_.emplace(std::move(*callbacks))
        .before("fsdp::" + name(), c10::ArrayRef<const c10::IValue>());
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): the JSON library throws there only for a bad type.
Tracer::Span::~Span() {
  const Clock::time_point end = Clock::now();
  tracer_->spent_.at(static_cast<std::size_t>(activity_)) += end - start_;
  if (tracer_->file_) {
    tracer_->file_->add(TraceFile::Track::Engine, name(), start_, end);
  }
}

std::string Tracer::Span::name() const {
  constexpr std::array kNames{"gather ", "reduce ", "wait_for_gather ", "wait_for_reduction ",
                              "vote"};
  return std::string(kNames.at(static_cast<std::size_t>(activity_))).append(unit_);
}

Tracer::Tracer(const std::filesystem::path& folder, int rank)
    : file_(folder.empty() ? nullptr : std::make_unique<TraceFile>(folder, rank)) {}

void Tracer::note_use(std::string_view pass, std::string_view unit) {
  if (!file_) {
    return;
  }
  if (std::string use = fmt::format("{} {}", pass, unit); use != use_) {
    end_use();
    use_ = std::move(use);
    use_start_ = Clock::now();
  }
}

void Tracer::end_use() {
  if (!use_.empty()) {
    file_->add(TraceFile::Track::Program, std::exchange(use_, {}), use_start_, Clock::now());
  }
}

void Tracer::flush() {
  if (file_) {
    end_use();
    file_->flush();
  }
}

double Tracer::seconds_in(Activity activity) const {
  return std::chrono::duration<double>(spent_.at(static_cast<std::size_t>(activity))).count();
}

void Tracer::count_into(Stats& stats) const {
  stats.prefetch_hits = hits_;
  stats.prefetch_misses = misses_;
  stats.gather_wait_seconds = seconds_in(Activity::AwaitGather);
  stats.reduction_wait_seconds = seconds_in(Activity::AwaitReduction);
  stats.vote_seconds = seconds_in(Activity::Vote);
}

std::string Tracer::summary() const {
  const double gathers = seconds_in(Activity::AwaitGather);
  const double reductions = seconds_in(Activity::AwaitReduction);
  const double votes = seconds_in(Activity::Vote);
  const double waited = gathers + reductions + votes;
  const double all = std::chrono::duration<double>(Clock::now() - start_).count();
  const std::int64_t uses = hits_ + misses_;
  return fmt::format(
      "waited {:.3f} s of {:.3f} s ({:.1f}%): {:.3f} for gathers, {:.3f} for reductions and {:.3f} "
      "in votes. Prefetch hit {} of {} times ({:.1f}%).",
      waited, all, 100 * waited / all, gathers, reductions, votes, hits_, uses,
      uses == 0 ? 0 : 100 * static_cast<double>(hits_) / static_cast<double>(uses));
}

}  // namespace fsdp::detail

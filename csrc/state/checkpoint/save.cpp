#include <fsdp/checkpoint.h>

#include "state/checkpoint/background.h"
#include "state/checkpoint/save_job.h"
#include "state/files/history.h"

namespace fsdp {
namespace {

void require_positive_count(int count) {
  if (count < 1) {
    detail::fail("can't keep the last {} checkpoints; expected 1 or more", count);
  }
}

PendingSave save(const std::filesystem::path& folder, const TrainingState& state,
                 const SaveOptions& options, bool in_background) {
  const char* const caller = in_background ? "save_checkpoint_async" : "save_checkpoint";
  require_positive_count(options.keep_last.value_or(1));
  const detail::Subjects subjects(state, caller);
  if (!subjects.engine) {
    detail::fail("{}: no model is sharded. Call fully_shard first, also on one rank.", caller);
  }
  detail::wait_for_background();
  detail::Session session(
      subjects.engine,
      fmt::format("calling {}\nthe folder '{}'\nthe step {}{}", caller, folder.string(),
                  options.step ? std::to_string(*options.step) : "unset", subjects.description));
  detail::report_failed_saves(session.peers());
  auto job = std::make_shared<detail::SaveJob>(session, folder, subjects, state, options);
  if (!in_background) {
    job->run(session.peers());
    return {};
  }
  session.peers().together([&] { job->take_snapshot(); });
  return detail::run_in_background(
      [job = std::move(job), peers = session.background_peers()]() mutable {
        const compat::PlainScope plain;
        job->run(peers);
      });
}

}  // namespace

void save_checkpoint(const std::filesystem::path& folder, const TrainingState& state,
                     const SaveOptions& options) {
  static_cast<void>(save(folder, state, options, /*in_background=*/false));
}

void save_checkpoint(const std::filesystem::path& folder, ModuleRef module,
                     const SaveOptions& options) {
  save_checkpoint(folder, detail::state_of(module), options);
}

void save_checkpoint(const std::filesystem::path& folder, ModuleRef module,
                     torch::optim::Optimizer& optimizer, const SaveOptions& options) {
  save_checkpoint(folder, detail::state_of(module, optimizer), options);
}

PendingSave save_checkpoint_async(const std::filesystem::path& folder, const TrainingState& state,
                                  const SaveOptions& options) {
  return save(folder, state, options, /*in_background=*/true);
}

PendingSave save_checkpoint_async(const std::filesystem::path& folder, ModuleRef module,
                                  const SaveOptions& options) {
  return save_checkpoint_async(folder, detail::state_of(module), options);
}

PendingSave save_checkpoint_async(const std::filesystem::path& folder, ModuleRef module,
                                  torch::optim::Optimizer& optimizer, const SaveOptions& options) {
  return save_checkpoint_async(folder, detail::state_of(module, optimizer), options);
}

std::optional<std::filesystem::path> latest_checkpoint(const std::filesystem::path& parent) {
  detail::wait_for_background();
  return detail::latest_in(parent);
}

void keep_last_checkpoints(const std::filesystem::path& parent, int count) {
  require_positive_count(count);
  detail::wait_for_background();
  detail::prune_latest_series(parent, count);
}

}  // namespace fsdp

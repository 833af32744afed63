#include <iostream>

#include "state/checkpoint/background.h"
#include "state/checkpoint/in_memory.h"
#include "state/checkpoint/load.h"
#include "state/files/history.h"

namespace fsdp {

std::optional<LoadedCheckpoint> detail::load_latest_reviewed(const fs::path& parent,
                                                             const TrainingState& state,
                                                             const LoadOptions& options,
                                                             const LoadReview& review) {
  const Subjects subjects(state, "load_latest_checkpoint", Intent::Load);
  wait_for_background();
  auto session = std::make_unique<Session>(subjects.engine,
                                           "calling load_latest_checkpoint" + subjects.description);
  const int rank = session->rank();
  report_failed_saves(session->peers());
  std::string on_disk;
  session->peers().together(
      [&] { on_disk = rank == 0 ? latest_in(parent).value_or("").filename() : ""; });
  on_disk = session->peers().from(0, on_disk);
  const std::string job = job_of(session->peers(), parent);
  const auto resume_from = [&](std::optional<SaveNumber> number) {
    if (!state.optimizers.empty()) {  // Else it may only evaluate, beside the job itself.
      note_resumed(job, subjects.engine, number);
    }
  };
  try {
    const std::unique_ptr<Recovered> recovered =
        recover_from_memory(session->peers(), job, subjects);
    session.reset();
    if (recovered) {
      LoadedCheckpoint loaded = load_reviewed(recovered->folder, state, options, review);
      Session(subjects.engine, "finishing load_latest_checkpoint").peers().together([&] {
        recovered->require_unchanged();
      });
      resume_from(recovered->number);
      loaded.from_memory = true;
      return loaded;
    }
  } catch (const CheckpointError& error) {
    session.reset();
    if (on_disk.empty()) {
      throw;
    }
    if (rank == 0) {
      std::cerr << fmt::format("libfsdp: loading '{}', since the checkpoint in memory failed: {}\n",
                               (parent / on_disk).string(), reason_of(error));
    }
  }
  resume_from(std::nullopt);
  if (on_disk.empty()) {
    return std::nullopt;
  }
  return load_reviewed(parent / on_disk, state, options, review);
}

std::optional<LoadedCheckpoint> load_latest_checkpoint(const std::filesystem::path& parent,
                                                       const TrainingState& state,
                                                       const LoadOptions& options) {
  return detail::load_latest_reviewed(parent, state, options,
                                      [](LoadedCheckpoint&, std::int64_t) {});
}

std::optional<LoadedCheckpoint> load_latest_checkpoint(const std::filesystem::path& parent,
                                                       ModuleRef module,
                                                       torch::optim::Optimizer& optimizer,
                                                       const LoadOptions& options) {
  return load_latest_checkpoint(parent, detail::state_of(module, optimizer), options);
}

}  // namespace fsdp

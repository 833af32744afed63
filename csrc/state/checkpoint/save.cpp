#include <fsdp/checkpoint.h>

#include "state/checkpoint/background.h"
#include "state/checkpoint/in_memory.h"
#include "state/checkpoint/save_job.h"
#include "state/files/history.h"
#include "state/files/staging.h"

namespace fsdp {
namespace detail {
namespace {

// All of them are in a checkpoint's way, since PyTorch's reader would take them for its pieces.
std::vector<std::string> safetensors_in(const fs::path& folder) {
  std::error_code absent;
  std::vector<std::string> names =
      fs::is_directory(folder, absent) ? names_in(folder) : std::vector<std::string>();
  std::erase_if(names, [](const std::string& name) { return !name.ends_with(kSafetensors); });
  return names;
}

void require_positive_count(int count) {
  if (count < 1) {
    fail("can't keep the last {} checkpoints; expected 1 or more", count);
  }
}

// The way of a checkpoint into its folder. Any thread may run it.
class DiskSave {
 public:
  DiskSave(Peers& peers, SaveJob job, const fs::path& folder, const SaveOptions& options)
      : job_(std::move(job)), keep_last_(options.keep_last) {
    peers.together([&] {
      if (peers.rank() == 0) {
        clear_leftovers_of_series(folder, options.step);
        staging_ = std::make_unique<Staging>(folder, kCheckpointFolder, safetensors_in(folder));
        folder_ = fs::absolute(folder);  // The working directory may change during the save.
      }
    });
    staging_folder_ = peers.from(0, staging_ ? staging_->path() : "");
  }

  void take_snapshot() { job_.take_snapshot(); }

  // Writes this rank's file. When all have, rank 0 adds the manifest and commits.
  void run(Peers& peers) {
    peers.together([&] {
      if (!is_present(staging_folder_)) {
        fail<CheckpointError>(
            "can't find '{}', which rank 0 has just made. All ranks must share the file system.",
            staging_folder_.string());
      }
      job_.write(File::create(staging_folder_ / piece_file_name(peers.rank())));
    });
    Manifest& manifest = job_.finish(peers);
    peers.together([&] {
      if (staging_) {
        commit(manifest);
      }
    });
  }

 private:
  void commit(Manifest& manifest) {
    if (const auto file = first_incomplete(staging_folder_, manifest.catalog.files)) {
      fail<CheckpointError>("'{}' was written, but rank 0 doesn't find it whole", file->string());
    }
    manifest.sequence = next_sequence(folder_);
    std::vector<std::string> files(manifest.catalog.files.size());
    std::ranges::transform(manifest.catalog.files, files.begin(), &Catalog::Listing::name);
    staging_->commit(files, [&](const fs::path& path, const std::string& prefix) {
      write_whole(path, text_of_manifest(manifest, prefix));
    });
    try {
      if (keep_last_) {
        prune_series(folder_, manifest.step, *keep_last_);
      }
    } catch (const CheckpointError& error) {
      fail<CheckpointError>("'{}' is saved, but an older checkpoint could not be removed: {}",
                            folder_.string(), reason_of(error));
    }
  }

  SaveJob job_;
  std::optional<int> keep_last_;
  fs::path staging_folder_;

  // Only on rank 0.
  fs::path folder_;
  std::unique_ptr<Staging> staging_;
};

// How every save begins.
struct SaveCall {
  SaveCall(const char* caller, const fs::path& folder, const TrainingState& state,
           const SaveOptions& options)
      : subjects(state, caller) {
    require_positive_count(options.keep_last.value_or(1));
    if (!subjects.engine) {
      fail("{}: no model is sharded. Call fully_shard first, also on one rank.", caller);
    }
    wait_for_background();
    session = std::make_unique<Session>(
        subjects.engine,
        fmt::format("calling {}\nthe folder '{}'\nthe step {}{}", caller, folder.string(),
                    options.step ? std::to_string(*options.step) : "unset", subjects.description));
    report_failed_saves(session->peers());
    job = std::make_unique<SaveJob>(*session, subjects, state, options);
  }

  template <typename Save>
  [[nodiscard]] PendingSave go_on_in_background(std::shared_ptr<Save> save) const {
    return run_in_background(
        [save = std::move(save), peers = session->background_peers()]() mutable {
          const compat::PlainScope plain;
          save->run(peers);
        });
  }

  Subjects subjects;
  std::unique_ptr<Session> session;
  std::unique_ptr<SaveJob> job;
};

}  // namespace
}  // namespace detail

void save_checkpoint(const std::filesystem::path& folder, const TrainingState& state,
                     const SaveOptions& options) {
  const detail::SaveCall call("save_checkpoint", folder, state, options);
  detail::Peers& peers = call.session->peers();
  detail::DiskSave(peers, std::move(*call.job), folder, options).run(peers);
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
  const detail::SaveCall call("save_checkpoint_async", folder, state, options);
  detail::Peers& peers = call.session->peers();
  auto save = std::make_shared<detail::DiskSave>(peers, std::move(*call.job), folder, options);
  peers.together([&] { save->take_snapshot(); });
  return call.go_on_in_background(std::move(save));
}

PendingSave save_checkpoint_async(const std::filesystem::path& folder, ModuleRef module,
                                  const SaveOptions& options) {
  return save_checkpoint_async(folder, detail::state_of(module), options);
}

PendingSave save_checkpoint_async(const std::filesystem::path& folder, ModuleRef module,
                                  torch::optim::Optimizer& optimizer, const SaveOptions& options) {
  return save_checkpoint_async(folder, detail::state_of(module, optimizer), options);
}

PendingSave save_checkpoint_in_memory(const std::filesystem::path& parent,
                                      const TrainingState& state, const SaveOptions& options) {
  if (options.keep_last) {
    detail::fail("save_checkpoint_in_memory has no keep_last: each save replaces the one before");
  }
  const detail::SaveCall call("save_checkpoint_in_memory", parent, state, options);
  return call.go_on_in_background(std::make_shared<detail::MemorySave>(
      call.session->peers(), call.subjects.engine, std::move(*call.job), parent));
}

PendingSave save_checkpoint_in_memory(const std::filesystem::path& parent, ModuleRef module,
                                      torch::optim::Optimizer& optimizer,
                                      const SaveOptions& options) {
  return save_checkpoint_in_memory(parent, detail::state_of(module, optimizer), options);
}

std::optional<std::filesystem::path> latest_checkpoint(const std::filesystem::path& parent) {
  detail::wait_for_background();
  return detail::latest_in(parent);
}

void keep_last_checkpoints(const std::filesystem::path& parent, int count) {
  detail::require_positive_count(count);
  detail::wait_for_background();
  detail::prune_latest_series(parent, count);
}

}  // namespace fsdp

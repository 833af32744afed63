#pragma once

// A checkpoint in memory is made of the same files as one on disk. Each rank's stays on its host,
// and a copy goes to the rank's *keeper* on the next host.

#include <memory>
#include <optional>

#include "state/checkpoint/save_job.h"
#include "state/files/memory_folder.h"

namespace fsdp::detail {

/// What a process keeps from one save of a job to the next.
struct MemorySeries;

/// One rank's part in a save.
class MemorySave {
 public:
  /// Writes this rank's file, after which the models may change or go.
  MemorySave(Peers& peers, const std::shared_ptr<Engine>& engine, SaveJob job,
             const fs::path& parent);

  /// Exchanges the files, and commits. Any thread may run it.
  void run(Peers& peers);

 private:
  SaveJob job_;
  MemorySeries* series_ = nullptr;
  fs::path slot_;
};

/// A checkpoint from memory, in a folder of this rank's own that has just the files that it needs.
struct Recovered {
  Recovered(MemoryFolder memory, SaveNumber number, std::vector<MemoryFolder::Slot> sources)
      : memory(std::move(memory)),
        number(number),
        sources(std::move(sources)),
        folder(this->memory.make_workspace()) {}
  ~Recovered() { memory.remove(folder); }
  Recovered(const Recovered&) = delete;
  Recovered& operator=(const Recovered&) = delete;

  /// After the load. The job that saved it may still be running.
  void require_unchanged() const;

  MemoryFolder memory;
  SaveNumber number;
  std::vector<MemoryFolder::Slot> sources;  ///< On this host.
  fs::path folder;
};

/// Null unless the hosts together have all of a save that is later than those on disk. Every
/// rank calls it.
std::unique_ptr<Recovered> recover_from_memory(Peers& peers, const std::string& job,
                                               const Subjects& subjects);

/// This process goes on with the job, from that save in memory or else from the disk. So it clears
/// away the others.
void note_resumed(const std::string& job, const std::shared_ptr<Engine>& engine,
                  std::optional<SaveNumber> number);

/// For both: the path that names the job, as rank 0 has it.
std::string job_of(Peers& peers, const fs::path& parent);
/// All of the file's bytes, in place.
at::Tensor map_file(const fs::path& path);

}  // namespace fsdp::detail

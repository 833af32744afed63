#pragma once

#include <memory>
#include <vector>

#include "state/checkpoint/subjects.h"
#include "state/files/manifest.h"
#include "state/files/staging.h"
#include "state/optim/optimizer_items.h"

namespace fsdp::detail {

/// One rank's part in a save. The constructor needs the meeting, and `run` only the peers.
class SaveJob {
 public:
  /// Agrees on the contents, and makes the staging folder.
  SaveJob(Session& session, const fs::path& folder, const Subjects& subjects,
          const TrainingState& state, const SaveOptions& options);

  /// Copies this rank's tensors to the host, so that the models may change or go.
  void take_snapshot();

  /// Writes this rank's file. When all have, rank 0 adds the manifest and commits.
  void run(Peers& peers);

 private:
  void add(const std::string& name, const Item& item);
  void add_to_catalog(const std::string& name, Catalog::Tensor tensor);
  void add_optimizer(const std::string& name, const OptimizerItems& items);
  void add_own(const std::string& name, const at::Tensor& tensor);
  void commit(const std::vector<std::string>& reports);

  int rank_;
  std::optional<int> keep_last_;
  std::vector<SafetensorsWriter::Entry> entries_;
  Tensors tensors_;
  Json report_;  // To rank 0: what only this rank knows of its file.
  fs::path staging_folder_;

  // Only on rank 0.
  fs::path folder_;
  Manifest manifest_;
  std::unique_ptr<Staging> staging_;
};

}  // namespace fsdp::detail

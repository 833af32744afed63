#pragma once

#include <vector>

#include "state/checkpoint/subjects.h"
#include "state/files/manifest.h"
#include "state/optim/optimizer_items.h"

namespace fsdp::detail {

/// What one rank contributes to a checkpoint, wherever that goes. Only the constructor needs the
/// meeting.
class SaveJob {
 public:
  /// The ranks agree on the contents.
  SaveJob(Session& session, const Subjects& subjects, const TrainingState& state,
          const SaveOptions& options);

  /// Copies this rank's tensors to the host, so that the models may change or go.
  void take_snapshot();

  /// Writes this rank's pieces, and lets go of its tensors.
  void write(File file);

  /// All ranks call it when they have written. Only rank 0's result is complete.
  Manifest& finish(Peers& peers);

 private:
  void add(const std::string& name, const Item& item);
  void add_optimizer(const std::string& name, const OptimizerItems& items);
  void add_own(const std::string& key, const at::Tensor& tensor);
  void add_file(int rank, Json report);

  int rank_;
  std::vector<SafetensorsWriter::Entry> entries_;
  Tensors tensors_;
  Json report_;  // To rank 0: what only this rank knows of its file.
  Manifest manifest_;
};

}  // namespace fsdp::detail

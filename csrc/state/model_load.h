#pragma once

#include <fsdp/pretrained.h>

#include <string>
#include <utility>
#include <vector>

#include "state/dict_argument.h"
#include "state/model_state.h"
#include "state/session.h"
#include "state/source.h"

namespace fsdp::detail {

/// A load into one model, in two halves. It refers to the model and the source.
class ModelLoad {
 public:
  /// Matches the keys, and checks all that this rank will read. It doesn't communicate.
  ModelLoad(const ModelState& model, Source& source, const Rename& rename = {});

  [[nodiscard]] const LoadReport& report() const { return report_; }

  void apply() const;

 private:
  Source* source_;
  std::vector<std::pair<std::string, const Item*>> reads_;
  LoadReport report_;
};

/// The whole of a load that has only a model.
LoadReport load_model(Session& session, const ModelState& model, Source& source,
                      const LoadPretrainedOptions& options, const std::string& caller);

/// The same from a dict, with a meeting of its own.
LoadReport load_dict(const ModelState& model, const StateDict& state, const LoadOptions& options,
                     const DictOrigin& origin);

/// For an error between the first change and the last.
void explain_partial_load(const std::function<void()>& changes);

}  // namespace fsdp::detail

#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "state/session.h"
#include "state/source.h"

namespace fsdp::detail {

/// For messages.
struct DictOrigin {
  std::string caller;
  std::string place = "the state dict";
};

/// A state dict on its way into a load.
class DictArgument {
 public:
  /// Before the meeting, since its tensors may be another model's and need a gather.
  DictArgument(const StateDict& state, const LoadOptions& options, int rank);

  /// For the meeting's purpose: the options, the keys, and a sample of each whole tensor that the
  /// ranks must have alike.
  [[nodiscard]] std::string describe(
      const std::function<bool(const std::string&)>& must_agree) const;

  /// It refers to this object.
  [[nodiscard]] std::unique_ptr<Source> source(Session& session, const DictOrigin& origin) const;

 private:
  StateDict state_;
  std::map<std::string, std::uint64_t> histories_;  // Of its sharded tensors.
  LoadOptions options_;
};

}  // namespace fsdp::detail

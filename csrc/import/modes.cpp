#include "import/modes.h"

namespace fsdp::detail::importing {

void FixedModes::note(const std::string& path, const c10::OperatorHandle& op,
                      const Constants& constants) {
  const auto first_of = [&](std::initializer_list<std::string_view> names) {
    std::optional<c10::IValue> found;
    for (const std::string_view name : names) {
      found = found ? found : constants(name);
    }
    return found;
  };
  const auto has = [&](std::string_view name) { return op.schema().argumentIndexWithName(name); };
  const std::string& name = op.schema().name();
  const auto flag = first_of({"train", "training", "use_input_stats"});
  const bool has_flag = has("train") || has("training") || has("use_input_stats");
  const auto rate = has_flag ? first_of({"p", "dropout"}) : constants("dropout_p");
  const auto statistics = constants("running_mean");
  if ((rate && rate->isDouble() && rate->toDouble() == 0) || (statistics && statistics->isNone())) {
    return;
  }
  const bool is_off = flag && flag->isBool() && !flag->toBool();
  for (Evidence* const evidence : {&modules_[path], &any_}) {
    if (is_off || name.ends_with("_no_training")) {
      evidence->evaluates = name;
    } else if (flag || (!has_flag && rate)) {
      evidence->trains = name;
    } else if (!has_flag && !has("dropout_p") && op.hasTag(at::Tag::nondeterministic_seeded)) {
      evidence->draws = name;
    }
  }
}

bool FixedModes::is_training() const {
  return !any_.trains.empty() || any_.evaluates.empty();
}

// A model may keep some modules in the other mode, as it does with a frozen BatchNorm. So the mode
// of the whole graph suits every module.
std::optional<std::string> FixedModes::obstacle(const std::string& path, bool training) const {
  const auto found = modules_.find(path);
  if (training == is_training() || found == modules_.end()) {
    return std::nullopt;
  }
  const Evidence& evidence = found->second;
  const std::string& opposed = training ? evidence.evaluates : evidence.trains;
  const std::string& name = opposed.empty() ? evidence.draws : opposed;
  return name.empty() ? std::nullopt : std::optional(name);
}

}  // namespace fsdp::detail::importing

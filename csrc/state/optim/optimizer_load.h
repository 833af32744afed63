#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "state/dict_argument.h"
#include "state/optim/optimizer_view.h"
#include "state/session.h"
#include "state/source.h"

namespace fsdp::detail {

/// A load into one optimizer, in two halves. It refers to its arguments.
class OptimizerLoad {
 public:
  /// All ranks match the keys and check all that they will read. Files that another library wrote
  /// have no outline, and then the options stay as they are.
  OptimizerLoad(Session& session, torch::optim::Optimizer& optimizer,
                const OptimizerView::Models& models, std::optional<OptimizerOutline> saved,
                Source& source);

  /// It has the names of parameters, of their fields, and of options as `param_groups.<n>.<name>`.
  [[nodiscard]] const LoadReport& report() const { return report_; }

  void apply() const;

 private:
  struct Planned {
    std::size_t group = 0;
    std::vector<Item> items;  // Of the parameter's new state. With none, it is to have no state.
  };

  void match_groups(const OptimizerOutline& current);
  void match_options(std::size_t group, const Values& saved);
  void match_state();
  [[nodiscard]] Item item_for(const std::string& key, const Item& parameter, bool is_number) const;
  [[nodiscard]] bool is_required(const std::string& field, const Field& slot,
                                 std::size_t group) const;
  void drop_incomplete(const Fields& fields);
  void read_numbers();
  void replace_state(const std::string& name, const std::vector<Item>& items) const;

  std::unique_ptr<OptimizerView> view_;
  std::optional<OptimizerOutline> saved_;
  Source* source_;
  std::vector<Values> present_options_;
  std::map<std::string, Planned> plan_;
  Values numbers_;
  LoadReport report_;
};

/// The whole of a load from a dict, with a meeting of its own.
LoadReport load_optimizer_dict(const ModelState& model, torch::optim::Optimizer& optimizer,
                               const OptimizerStateDict& state, const LoadOptions& options,
                               const DictOrigin& origin);

}  // namespace fsdp::detail

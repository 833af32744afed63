#include <fsdp/plain_copy.h>

#include <algorithm>
#include <map>

#include "state/gather.h"
#include "state/model_state.h"
#include "state/source.h"

namespace fsdp {
namespace {

// For each of the model's items, the copy's tensors. Several, if the copy lacks a tie.
std::vector<detail::Tensors> targets_in(const torch::nn::Module& copy,
                                        const detail::ModelState& model) {
  if (std::ranges::any_of(copy.parameters(), detail::find_parameter)) {
    detail::fail("refresh_copy: the first argument is sharded; expected the plain copy");
  }
  const detail::ModelState plain = detail::any_model_state(copy, "refresh_copy");
  const auto [ours, theirs] = std::ranges::mismatch(
      plain.keys, model.keys,
      [](const auto& one, const auto& other) { return one.first == other.first; });
  if (ours != plain.keys.end() || theirs != model.keys.end()) {
    detail::fail("refresh_copy: the two models differ in their names, first at '{}'",
                 (ours != plain.keys.end() ? ours : theirs)->first);
  }
  std::vector<detail::Tensors> targets(model.items.size());
  std::map<std::size_t, std::size_t> source_of;
  for (std::size_t key = 0; key < model.keys.size(); ++key) {
    const auto& [name, source] = model.keys[key];
    const detail::Item& to = plain.items[plain.keys[key].second];
    const detail::Item& from = model.items[source];
    if (!detail::can_load(to.type, from.type) || to.local.layout() != from.local.layout()) {
      detail::fail("refresh_copy: '{}' is {} in the copy, but {} in the model", name,
                   to.type.text(), from.type.text());
    }
    const auto [known, first] = source_of.emplace(plain.keys[key].second, source);
    if (known->second != source) {
      detail::fail("refresh_copy: '{}' is tied to '{}' in the copy, but not in the model", name,
                   to.name);
    }
    if (first) {
      detail::require_writable(to);
      targets[source].push_back(to.local);
    }
  }
  return targets;
}

}  // namespace

void refresh_copy(std::optional<ModuleRef> copy, ModuleRef model, const RefreshOptions& options) {
  const detail::ModelState state = detail::sharded_model_state(*model, "refresh_copy");
  detail::Session session(
      state.engine, fmt::format("calling refresh_copy\na copy on {}{}",
                                options.rank ? fmt::format("rank {}", *options.rank) : "every rank",
                                state.description));
  std::vector<detail::Tensors> targets(state.items.size());
  session.peers().together([&] {
    const int receiver = options.rank.value_or(session.rank());
    if (receiver < 0 || receiver >= session.peers().size()) {
      detail::fail("refresh_copy: the rank is {}; expected one from 0 to {}", receiver,
                   session.peers().size() - 1);
    }
    if (receiver == session.rank() && !copy) {
      detail::fail("refresh_copy was given no copy. If only one rank has one, name it in .rank.");
    }
    if (receiver == session.rank()) {
      targets = targets_in(**copy, state);
    }
  });
  detail::gather_items(session, detail::without_sparse(state.items), options.rank == 0,
                       [&](std::size_t item, std::int64_t first_row, const at::Tensor& rows) {
                         for (const at::Tensor& target : targets[item]) {
                           if (target.layout() == at::kStrided) {
                             detail::as_rows(target).narrow(0, first_row, rows.size(0)).copy_(rows);
                           }
                         }
                       });
  for (std::size_t item = 0; item < targets.size(); ++item) {
    for (const at::Tensor& target : targets[item]) {
      if (target.layout() != at::kStrided) {
        target.copy_(state.items[item].local);
      }
    }
  }
}

}  // namespace fsdp

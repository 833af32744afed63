#include "state/dict_argument.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "dispatch/shard_ops/row_access.h"
#include "state/files/checksum.h"

namespace fsdp::detail {
namespace {

constexpr std::int64_t kSampledElements = 64;

class DictSource : public Source {
 public:
  DictSource(const StateDict& state, std::string place) : state_(&state), place_(std::move(place)) {
    for (const auto& entry : state) {
      if (!entry->defined() || entry->is_meta()) {
        fail("'{}' in the state dict has no values", entry.key());
      }
      TensorType& type = types_[entry.key()] = TensorType::of(entry.value());
      if (const auto placed = state.placements.find(entry.key());
          placed != state.placements.end()) {
        type.sizes = placed->second.whole_sizes;
        const auto within = state.within_rows.find(entry.key());
        const std::size_t depth = within == state.within_rows.end() ? 1 : within->second.size() + 1;
        if (entry->sizes().size() < depth ||
            entry->sizes() != Box{{}, entry->sizes().slice(0, depth).vec()}.shape_in(type.sizes)) {
          fail("'{}' in the state dict is {}, but its placement says that it is rows of {}",
               entry.key(), TensorType::of(entry.value()).text(), type.text());
        }
      }
    }
  }

  [[nodiscard]] std::string place_of(const std::string& /*key*/) const override { return place_; }

  void check(const std::string& key, RowRange rows) override {
    const RowRange held = held_rows(key);
    if (held.intersect(rows).count != rows.count) {
      fail(
          "the state dict has rows {} to {} of '{}', and this rank needs {} to {}. A sharded state "
          "dict fits only the same rank, mesh and wrapping. Use a full one or a checkpoint.",
          held.first, held.end(), key, rows.first, rows.end());
    }
  }

  bool have_same_rows(const std::string& one, const std::string& other, RowRange rows) override {
    return rows.count == 0 || (*state_)[one].is_same((*state_)[other]) ||
           same_bits(rows_of(one, rows), rows_of(other, rows));
  }

  void read(const std::string& key, std::int64_t first_row, const at::Tensor& rows) override {
    if (rows.layout() != at::kStrided) {
      const at::Tensor& tensor = (*state_)[key];
      rows.copy_(tensor.layout() == rows.layout() ? tensor : tensor.to_sparse(rows.layout()));
    } else if (rows.numel() > 0) {
      as_rows(rows).copy_(rows_of(key, {first_row, as_rows(rows).size(0)}));
    }
  }

  at::Tensor fetch(const std::string& key) override { return (*state_)[key]; }

 protected:
  [[nodiscard]] std::optional<Box> held_part(const std::string& key) const override {
    const auto placed = state_->placements.find(key);
    if (placed == state_->placements.end() || !state_->within_rows.contains(key)) {
      return std::nullopt;
    }
    Sizes origin = state_->within_rows.at(key);
    origin.insert(origin.begin(), placed->second.first_row);
    return Box{origin, (*state_)[key].sizes().slice(0, origin.size()).vec()};
  }

 private:
  [[nodiscard]] RowRange held_rows(const std::string& key) const {
    const auto placed = state_->placements.find(key);
    return placed == state_->placements.end()
               ? types_.at(key).rows()
               : RowRange{placed->second.first_row, (*state_)[key].size(0)};
  }

  [[nodiscard]] at::Tensor rows_of(const std::string& key, RowRange rows) const {
    return as_rows((*state_)[key].to_dense())
        .narrow(0, rows.first - held_rows(key).first, rows.count);
  }

  const StateDict* state_;
  std::string place_;
};

// Rank 0's dict, which the others get a tensor at a time.
class BroadcastSource final : public DictSource {
 public:
  BroadcastSource(const StateDict& state, std::string place, Session& session)
      : DictSource(state, std::move(place)), session_(&session) {
    if (!state.placements.empty()) {
      fail("rank0_only needs a full state dict, and rank 0 passed a sharded one");
    }
  }

  void share_types() {
    Json own = Json::object();
    for (const auto& [key, type] : types_) {
      own[key] = {static_cast<int>(type.dtype), type.sizes};
    }
    const Json first = Json::parse(session_->peers().from(0, own.dump()));
    for (const auto& [key, type] : object_in(first)) {
      types_[key] = {.dtype = static_cast<at::ScalarType>(type[0].get<int>()), .sizes = type[1]};
    }
    // Beforehand, so that all hear of a rank that has no room.
    std::int64_t largest = 0;
    for (const auto& [key, type] : types_) {
      largest = std::max(largest, type.bytes());
    }
    session_->peers().together([&] { buffer_ = session_->meeting().memory().allocate(largest); });
  }

  void check(const std::string& /*key*/, RowRange /*rows*/) override {}

  bool have_same_rows(const std::string& one, const std::string& other,
                      RowRange /*rows*/) override {
    return session_->rank() != 0 || DictSource::have_same_rows(one, other, types_.at(one).rows());
  }

  void read(const std::string& key, std::int64_t first_row, const at::Tensor& rows) override {
    const at::Tensor whole = receive(key);
    if (rows.layout() != at::kStrided) {
      rows.copy_(whole.to_sparse(rows.layout()));
    } else if (rows.numel() > 0) {
      as_rows(rows).copy_(as_rows(whole).narrow(0, first_row, as_rows(rows).size(0)));
    }
  }

  at::Tensor fetch(const std::string& key) override { return receive(key).clone(); }

 private:
  // The result lasts until the next call.
  at::Tensor receive(const std::string& key) {
    const TensorType& type = types_.at(key);
    const at::Tensor whole = buffer_->view(0, type.dtype, type.sizes);
    if (session_->rank() == 0) {
      whole.copy_(DictSource::fetch(key).to_dense());
    }
    session_->meeting().broadcast(whole);
    return whole;
  }

  Session* session_;
  std::shared_ptr<Buffer> buffer_;
};

}  // namespace

DictArgument::DictArgument(const StateDict& state, const LoadOptions& options, int rank)
    : options_(options) {
  if (options.rank0_only && rank != 0) {
    return;
  }
  state_ = state;
  for (auto& entry : state_) {
    if (!entry->defined() || !compat::is_keyed(entry.value())) {
      continue;
    }
    const Item item = Item::of(entry.key(), entry.value());
    if (item.is_cut()) {
      item.place_in(state_, entry.key());
      histories_[entry.key()] = find_sharded(item.tensor)->contents.history.with_factors();
      RowAccess().open(item.tensor, *find_sharded(item.tensor), Touch::Read, "a load");
    }
    entry.value() = plain_copy(item.local, item.local.device());
  }
}

// Ranks that each built a plain model, from seeds of their own, would load a patchwork of them.
std::string DictArgument::describe(
    const std::function<bool(const std::string&)>& must_agree) const {
  std::string text =
      fmt::format("\nstrict = {} and rank0_only = {}", options_.strict, options_.rank0_only);
  if (options_.rank0_only) {
    return text;
  }
  std::map<std::string, std::string> lines;
  std::map<std::string, std::vector<std::pair<std::string, at::Tensor>>> samples;  // By device.
  for (const auto& entry : state_) {
    const auto history = histories_.find(entry.key());
    lines[entry.key()] =
        history == histories_.end()
            ? ""
            : fmt::format(" whose rows come from numbers and operators with the digest {:x}",
                          history->second);
    if (entry->defined() && entry->layout() == at::kStrided && !entry->is_meta() &&
        !state_.placements.contains(entry.key()) && must_agree(entry.key())) {
      const std::int64_t step = (entry->numel() / kSampledElements) + 1;
      samples[entry->device().str()].emplace_back(
          entry.key(), flat_bytes(entry->detach().reshape({-1}).slice(0, 0, std::nullopt, step)));
    }
  }
  for (const auto& [device, named] : samples) {
    Tensors parts(named.size());
    std::ranges::transform(named, parts.begin(), [](const auto& pair) { return pair.second; });
    const at::Tensor joined = at::cat(parts).cpu();
    std::string_view rest(static_cast<const char*>(joined.const_data_ptr()), joined.nbytes());
    for (const auto& [key, sample] : named) {
      lines[key] = " whose values have the digest " + checksum_of(rest.substr(0, sample.nbytes()));
      rest.remove_prefix(sample.nbytes());
    }
  }
  for (const auto& [key, line] : lines) {
    text += fmt::format("\na tensor '{}'{}", key, line);
  }
  return text;
}

std::unique_ptr<Source> DictArgument::source(Session& session, const DictOrigin& origin) const {
  if (!options_.rank0_only) {
    std::unique_ptr<Source> source;
    session.peers().together([&] { source = std::make_unique<DictSource>(state_, origin.place); });
    return source;
  }
  std::unique_ptr<BroadcastSource> source;
  session.peers().together(
      [&] { source = std::make_unique<BroadcastSource>(state_, origin.place, session); });
  source->share_types();
  return source;
}

}  // namespace fsdp::detail

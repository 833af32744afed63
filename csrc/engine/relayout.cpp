#include "engine/relayout.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "engine/meeting.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

// A tensor from `local_tensor` would no longer reach the model.
void replace_rows(const Managed& managed, at::Tensor rows) {
  if (const at::Tensor& old = managed.contents.rows;
      managed.contents.local_uses > 0 && old.nbytes() > 0) {
    compat::revoke(*old.storage().unsafeGetStorageImpl(),
                   fmt::format("libfsdp: these were this rank's rows of {} before its unit was "
                               "laid out again. Take the local tensor anew.",
                               managed.describe()));
  }
  managed.contents.rows = std::move(rows);
}

// A parameter's *holdings* are the sharded tensors that belong to it, such as its gradient and its
// optimizer state. The ranks begin by exchanging a list of theirs.
class Relayout {
 public:
  Relayout(const UnitOwner& owner, const std::string& purpose)
      : engine_(&owner.engine()),
        unit_(owner.shared_unit()),
        holdings_(all_holdings(*unit_)),
        meeting_(*engine_, fmt::format("{}\nunit {}", purpose, unit_->id()), listing()) {
    meeting_.plan(*unit_);  // It refuses during backward.
    for (std::size_t index = 0; index < unit_->size(); ++index) {
      outlines_.push_back((*unit_)[index]);
      const auto is_dead = [&](const Message& listing) { return listing[index] < 0; };
      if (std::ranges::all_of(meeting_.payloads().all(), is_dead)) {
        is_needed_ |= outlines_.back().whole_bytes() > 0;
        outlines_.back() = {{0}, outlines_.back().dtype};
      }
    }
  }

  void change(std::size_t index, const at::Tensor& values) {
    values_ = values.to(engine_->device(), values.scalar_type(), /*non_blocking=*/false,
                        /*copy=*/true, at::MemoryFormat::Contiguous);
    meeting_.broadcast(values_);
    outlines_[index] = {.sizes = values.sizes().vec(),
                        .dtype = values.scalar_type(),
                        .shard_dim = outlines_[index].shard_dim};
    changed_ = index;
    is_needed_ = true;
  }

  void run() {
    if (is_needed_) {
      move_rows();
      meeting_.memory().trim();  // Nothing will ask for the old sizes again.
    }
  }

 private:
  using Holdings = std::vector<Tensors>;

  void move_rows() {
    meeting_.require_reduced(*unit_, "changing a unit's parameters");
    meeting_.release_copies();
    const Lease before = meeting_.gather(unit_->exact());
    // A sharded tensor that not every rank has can't be cut again. It goes to this copy of the
    // unit, which keeps the old layout.
    const auto old = std::make_shared<Unit>(*unit_);
    old->exact_unit = nullptr;
    old->flat_shard = nullptr;
    old->change_settings() = {};
    old->holdings = std::make_shared<Unit::Holdings>();
    old->holdings->by_parameter.resize(old->size());

    meeting_.lay_out(*unit_, outlines_);
    for (std::size_t index = 0; index < unit_->size(); ++index) {
      if (index == changed_ || outlines_[index].sizes == (*old)[index].sizes) {
        store(index, index == changed_ ? values_ : old->stored().whole_in(*before, index));
      }
      move_holdings(index, old);
    }
  }

  static Holdings all_holdings(const Unit& unit) {
    Holdings all;
    for (std::size_t index = 0; index < unit.size(); ++index) {
      std::erase_if(all.emplace_back(holdings_of(unit, index)),
                    [](const at::Tensor& each) { return find_sharded(each)->role == Role::Shard; });
    }
    return all;
  }

  // The number of each parameter's holdings, or -1 if it is gone. Then the identities of all.
  [[nodiscard]] Message listing() const {
    Message counts;
    Message identities;
    for (std::size_t index = 0; index < unit_->size(); ++index) {
      const bool is_alive = !(*unit_)[index].handle_storage.expired();
      counts.push_back(is_alive ? std::ssize(holdings_[index]) : -1);
      for (const at::Tensor& holding : is_alive ? holdings_[index] : Tensors()) {
        identities.push_back(static_cast<std::int64_t>(find_sharded(holding)->identity()));
      }
    }
    counts.insert(counts.end(), identities.begin(), identities.end());
    return counts;
  }

  [[nodiscard]] Message identities_in(const Message& listing, std::size_t index) const {
    auto first = listing.begin() + std::ssize(holdings_);
    for (std::size_t earlier = 0; earlier < index; ++earlier) {
      first += std::max<std::int64_t>(listing[earlier], 0);
    }
    return {first, first + std::max<std::int64_t>(listing[index], 0)};
  }

  void store(std::size_t index, const at::Tensor& whole) const {
    const Rows rows = unit_->rows(index);
    unit_->stored().shard_in(*unit_->flat_shard, index).copy_((*unit_)[index].own.in(whole));
    for (const at::Tensor& holding : holdings_of(*unit_, index)) {
      if (const Managed& shard = *find_sharded(holding); shard.role == Role::Shard) {
        replace_rows(shard, rows_over(shard, unit_->flat_shard, rows.shard_offset));
      }
    }
  }

  // Cuts again the gradients and optimizer state that every rank has. Each takes a collective, so
  // all ranks go in rank 0's order.
  void move_holdings(std::size_t index, const std::shared_ptr<Unit>& old) {
    for (const at::Tensor& holding : holdings_[index]) {
      transfer(holding, old);
    }
    if (outlines_[index].sizes != (*old)[index].sizes || outlines_[index].whole_bytes() == 0) {
      return;
    }
    std::vector<Message> by_rank;
    for (const Message& listing : meeting_.payloads().all()) {
      by_rank.push_back(identities_in(listing, index));
    }
    Message own = identities_in(meeting_.payloads()[engine_->rank()], index);
    for (const std::int64_t identity : by_rank.front()) {
      const auto has_as_many = [&](const Message& other) {
        return std::ranges::count(other, identity) == std::ranges::count(by_rank.front(), identity);
      };
      if (std::ranges::all_of(by_rank, has_as_many)) {
        const auto place = std::ranges::find(own, identity);
        *place = 0;  // Marks it as taken, since 0 is never an identity.
        cut_again(holdings_[index][place - own.begin()], index, *old);
      }
    }
  }

  void cut_again(const at::Tensor& holding, std::size_t index, const Unit& old) {
    const Managed& managed = *find_sharded(holding);
    const at::Tensor before = managed.contents.rows;
    const Parameter& parameter = (*unit_)[index];
    const auto bytes = static_cast<std::int64_t>(holding.storage().nbytes());
    const RowSpan span{0, parameter.all.sizes[0]};
    const at::Tensor whole = meeting_.gather_rows(
        {.index = index, .span = span, .row_bytes = bytes / span.end}, old, before);
    const at::Tensor own =
        at::empty({bytes / parameter.all.cells() * parameter.own.cells() / before.element_size()},
                  before.options());
    const auto [target, source] = common_rows(*unit_, index, own, span, whole);
    target.copy_(source);
    const bool has_shape = own.numel() == c10::multiply_integers(parameter.own_sizes);
    replace_rows(managed, has_shape ? own.view(parameter.own_sizes) : own);
    transfer(holding, unit_);
  }

  Engine* engine_;
  std::shared_ptr<Unit> unit_;
  Holdings holdings_;  // By parameter, without the shards.
  Meeting meeting_;
  std::vector<Outline> outlines_;
  std::optional<std::size_t> changed_;
  at::Tensor values_;
  bool is_needed_ = false;
};

void check_reshapable(const Managed& shard, const at::Tensor& values) {
  const at::ScalarType dtype = values.scalar_type();
  const Unit& unit = *shard.unit;
  const auto refuse = [&](const char* why) {
    fail_on(shard.engine->rank(), "{} can't get another shape or dtype {}", shard.describe(), why);
  };
  if (shard.engine->pager().is_lent(unit)) {
    refuse("inside a FullParameters scope. End the scope first.");
  }
  if (unit.is_sliced()) {
    refuse("once it is sharded, since it is a slice. Convert the model before fully_shard.");
  }
  if (const std::int64_t dim = shard.parameter().shard_dim;
      dim > 0 && (dim >= values.dim() || values.size(dim) % unit.layout().ranks() != 0)) {
    refuse("that the shards can't split evenly along the dimension that was chosen for it.");
  }
  if (shard.parameter().decoded) {
    refuse("once a frozen_codec has encoded it. Convert the model before fully_shard.");
  }
  if (!unit.exact_unit && cast_dtype(dtype, unit.param_dtype()) != dtype) {
    refuse(
        "that its unit would have to cast to its param_dtype, since the unit casts nothing so far. "
        "Convert the model before fully_shard.");
  }
}

}  // namespace

void reshape_parameter(const at::Tensor& shard, const at::Tensor& values) {
  check_reshapable(*find_sharded(shard), values);
  Managed managed = *find_sharded(shard);
  Unit& unit = *managed.unit;
  {
    Relayout relayout(*unit.owner.lock(),
                      fmt::format("changing parameter '{}'{}", managed.name(),
                                  describe_tensor("values for", managed.name(),
                                                  values.scalar_type(), values.sizes())));
    relayout.change(managed.index, values);
    relayout.run();
    unit[managed.index].note_values();
    managed.contents = {};
    compat::take_metadata(
        shard, sharded_over(managed, unit.flat_shard, unit.rows(managed.index).shard_offset));
    for (const auto& each : {managed.unit, unit.exact_unit}) {
      if (const at::Tensor handle = each ? (*each)[managed.index].handle.lock() : at::Tensor();
          handle.defined()) {
        storage_of(handle).set_absence_message(fmt::format(
            "libfsdp: this is a view of {} from before that got another shape or dtype. Take the "
            "view afterwards, or clone() it if you want a copy.",
            managed.describe()));
        handle.set_data(new_handle(*find_by_storage(handle)));
      }
    }
    unit.explain_absence();
  }
  managed.engine->pager().resume_calls();
}

void remove_dead_parameters(const UnitOwner& owner) {
  if (!owner.unit().is_sliced()) {
    Relayout(owner, "looking for parameters that have left the model").run();
    owner.engine().pager().resume_calls();
  }
}

}  // namespace fsdp::detail

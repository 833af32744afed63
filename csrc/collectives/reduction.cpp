#include "collectives/reduction.h"

#include <stdexcept>
#include <utility>

namespace fsdp::detail {
namespace {

template <typename Function>
auto in_hook(Function function) {
  try {
    return function();
  } catch (const c10::Error& error) {
    throw std::runtime_error(std::string("its comm hook threw: ") + error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw std::runtime_error(std::string("its comm hook threw: ") + error.what());
  } catch (...) {
    throw std::runtime_error("its comm hook threw");
  }
}

// A hook's result and the sum over a mesh's copies are in the reduced form.
bool can_write_stored_form(const Unit& unit) {
  if (!unit.reduced().is_cast()) {
    return true;
  }
  for (std::size_t i = 0; i < unit.size(); ++i) {
    if (!unit.groups().shards->can_cast(unit.reduced().dtype(i), unit.stored().dtype(i))) {
      return false;
    }
  }
  return !unit.settings().hook && unit.groups().copies->size() == 1;
}

}  // namespace

Reduction::Reduction(UnitGradients& gradients, Memory& memory, bool is_partial, bool in_backward)
    : gradients_(&gradients),
      memory_(&memory),
      packed_(gradients.packed()),
      is_partial_(is_partial) {
  if (in_backward && !is_partial) {
    earlier_ = gradients.take_partials();
  }
  packed_ ? start_packed(in_backward) : start_whole(in_backward);
}

void Reduction::start_whole(bool in_backward) {
  const Form& form = unit().reduced();
  const Transport& shards = *unit().groups().shards;
  const bool can_be_direct = !unit().is_offloaded() && can_write_stored_form(unit());
  // With nobody to scatter to, the gradients can go straight to where they will stay. Otherwise
  // they leave for the input first, which makes room for the result.
  if (!can_be_direct || !shards.is_local() || unit().settings().hook) {
    input_ = gradients_->close_input(in_backward, nullptr);
  }
  staged_ = is_partial_ ? nullptr : gradients_->stage_flat();
  direct_ = staged_ && can_be_direct;
  if (!input_) {
    input_ = gradients_->close_input(in_backward, staged_);
  }
  const bool has_later_stage =
      !is_partial_ && (unit().is_offloaded() || !unit().groups().copies->is_local());
  if (direct_) {
    results_ = parts_of(unit().stored(), *staged_);
  } else if (has_later_stage && shards.size() > 1) {
    pieces_ = memory_->lease(form.layout().shard_bytes());
    results_ = parts_of(form, *pieces_);
  } else {
    results_ = differentiable(form.own_pieces_in(*input_));
  }
  if (input_ != staged_) {
    scatter(differentiable(form.segments_in(*input_)), form.layout().shard_bytes());
  }
}

void Reduction::start_packed(bool in_backward) {
  const PackedForm& sent = packed_->sent;
  Transport& shards = *unit().groups().shards;
  Lease wholes = gradients_->close_input(in_backward, nullptr);
  input_ = memory_->lease(sent.bytes());
  const at::Tensor bytes = input_->view(0, at::kByte, {sent.bytes()}).zero_();
  for (std::size_t index = 0; index < unit().size(); ++index) {
    sent.pack_whole(bytes, index, packed_->input.whole_in(*wholes, index));
  }
  wholes.reset();
  staged_ = is_partial_ || !packed_->has_all ? nullptr : gradients_->stage_flat();
  if (const std::optional<at::ScalarType> dtype = packed_->dtype) {
    results_ = {bytes.view(*dtype).view({shards.size(), -1})[shards.rank()]};
    scatter({bytes.view(*dtype)}, sent.piece_bytes());
    return;
  }
  // Codes can't be summed on their way, so each rank gets every other's, and sums them itself.
  scratch_ = memory_->lease(sent.bytes());
  results_ = {scratch_->view(0, at::kByte, {sent.bytes()})};
  const std::vector<std::int64_t> sizes(shards.size(), sent.piece_bytes());
  pending_ = shards.all_to_all(results_[0], sizes, bytes, sizes);
}

void Reduction::scatter(const Tensors& segments, std::int64_t piece_bytes) {
  if (unit().settings().hook) {
    start_hooks(segments);
    return;
  }
  Transport& shards = *unit().groups().shards;
  scratch_ = memory_->lease(shards.scratch_bytes(piece_bytes));
  pending_ = shards.reduce_scatter(results_, segments, scratch_->bytes());
}

void Reduction::unpack() {
  const Form& form = unit().reduced();
  pieces_ = memory_->lease(form.layout().shard_bytes());
  for (std::size_t index = 0; index < unit().size(); ++index) {
    packed_->sent.unpack_sum(results_[0].view(at::kByte), index, form.shard_in(*pieces_, index));
  }
  results_ = parts_of(form, *pieces_);
}

Tensors Reduction::parts_of(const Form& form, const Buffer& flat_shard) const {
  if (!packed_) {
    return differentiable(form.pieces_in(flat_shard));
  }
  Tensors parts;
  for (std::size_t index = 0; index < unit().size(); ++index) {
    if (packed_->sent.carries(index) && unit()[index].own_rows > 0) {
      parts.push_back(form.shard_in(flat_shard, index));
    }
  }
  return parts;
}

void Reduction::start_hooks(const Tensors& segments) {
  for (const at::Tensor& segment : segments) {
    buckets_.push_back(std::make_unique<Bucket>(unit(), *memory_, segment, buckets_.size()));
    futures_.push_back(in_hook([&] { return unit().settings().hook(*buckets_.back()); }));
  }
}

bool Reduction::continue_hooks() {
  bool started = false;
  for (const auto& bucket : buckets_) {
    started |= bucket->start_sums_over_copies();
  }
  return started;
}

void Reduction::finish_hooks() {
  for (std::size_t i = 0; i < futures_.size(); ++i) {
    const at::Tensor result = in_hook([&] { return std::move(futures_[i]).wait(); });
    buckets_[i].reset();
    if (!result.defined() || result.sizes() != results_[i].sizes()) {
      throw std::runtime_error(
          c10::str("its comm hook returned ",
                   result.defined() ? c10::str("shape ", result.sizes()) : "no tensor",
                   "; expected this rank's piece, of shape ", results_[i].sizes()));
    }
    results_[i].copy_(result);
  }
}

bool Reduction::start_all_reduce() {
  for (const Lease& sum : std::exchange(earlier_, {})) {
    add_pieces(results_, parts_of(unit().reduced(), *sum));
  }
  Transport& copies = *unit().groups().copies;
  if (!futures_.empty() || copies.is_local()) {  // A hook sums over the copies itself.
    return false;
  }
  pending_ = copies.all_reduce(results_, c10d::ReduceOp::SUM);
  return true;
}

void Reduction::start_download() {
  if (staged_ == nullptr) {
    host_result_ = memory_->lease(unit().layout().shard_bytes(), Use::Pool, unit().place());
  }
  const Tensors pieces = parts_of(unit().stored(), host_result_ ? *host_result_ : *staged_);
  downloaded_ = memory_->streams().copy(Direction::ToHost, [&] { copy_pieces(pieces, results_); });
}

void Reduction::deliver(bool in_backward) {
  if (staged_ == nullptr) {
    gradients_->accumulate(
        [&](std::size_t index) {
          if (packed_ && !packed_->sent.carries(index) && unit()[index].whole_bytes() > 0) {
            return at::Tensor();
          }
          if (host_result_) {
            return unit().stored().shard_in(*host_result_, index);
          }
          return pieces_ ? unit().reduced().shard_in(*pieces_, index)
                         : unit().reduced().own_rows_in(*input_, index);
        },
        in_backward);
  } else if (!direct_ && !downloaded_) {
    copy_pieces(parts_of(unit().stored(), *staged_), results_);
  }
}

bool Reduction::advance(bool in_backward) {
  pending_.wait();
  if (!scattered_ && continue_hooks()) {
    return false;
  }
  if (!std::exchange(scattered_, true)) {
    finish_hooks();
    if (packed_) {
      unpack();
    }
    scratch_.reset();
    if (direct_ || pieces_) {
      input_.reset();
    }
    if (is_partial_) {
      add_pieces(parts_of(unit().reduced(), gradients_->partial()), results_);
      return true;
    }
    if (start_all_reduce()) {
      return false;
    }
  }
  if (downloaded_) {
    downloaded_->wait_on_host();
  } else if (unit().is_offloaded()) {
    start_download();
    return false;
  }
  deliver(in_backward);
  return true;
}

}  // namespace fsdp::detail

#include "runtime/reduction.h"

#include <stdexcept>
#include <utility>

#include "runtime/bucket.h"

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

}  // namespace

Reduction::Reduction(UnitGradients& gradients, Memory& memory, bool put_off, bool in_backward)
    : gradients_(&gradients), put_off_(put_off), inbox_(gradients.close_inbox(in_backward)) {
  if (in_backward && !put_off) {
    earlier_ = gradients.take_put_off();
  }
  const Buffer* const flat = put_off ? nullptr : gradients.stage_flat();
  in_place_ = flat == nullptr;
  results_ = differentiable(in_place_ ? unit().own_pieces_in(*inbox_) : unit().pieces_in(*flat));
  const Tensors segments = differentiable(unit().segments_in(*inbox_));
  if (unit().settings.hook) {
    start_hooks(memory, segments);
  } else {
    Transport& shards = *unit().groups().shards;
    scratch_ = memory.lease(shards.scratch_bytes(unit().layout().shard_bytes()));
    pending_ = shards.reduce_scatter(results_, segments, scratch_->bytes());
  }
}

void Reduction::start_hooks(Memory& memory, const Tensors& segments) {
  for (const at::Tensor& segment : segments) {
    buckets_.push_back(make_bucket(unit(), memory, segment, buckets_.size()));
    futures_.push_back(in_hook([&] { return unit().settings.hook(*buckets_.back()); }));
  }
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

bool Reduction::advance(bool in_backward) {
  pending_.wait();
  if (!std::exchange(second_half_, true)) {
    scratch_.reset();
    finish_hooks();
    if (put_off_) {
      gradients_->put_off(results_);
      return true;
    }
    for (const Lease& sum : std::exchange(earlier_, {})) {
      const Tensors pieces = differentiable(unit().pieces_in(*sum));
      for (std::size_t i = 0; i < pieces.size(); ++i) {
        results_[i].add_(pieces[i]);
      }
    }
    // A hook sums over the copies itself.
    if (Transport& copies = *unit().groups().copies; futures_.empty() && !copies.is_local()) {
      pending_ = copies.all_reduce(results_, c10d::ReduceOp::SUM);
      return false;
    }
  }
  if (in_place_) {
    gradients_->accumulate(*inbox_, in_backward);
  }
  return true;
}

}  // namespace fsdp::detail

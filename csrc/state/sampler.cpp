#include <fmt/format.h>
#include <fsdp/sampler.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <array>
#include <deque>
#include <mutex>
#include <numeric>
#include <random>

#include "engine/meeting.h"
#include "support/fail.h"
#include "support/hash.h"

namespace fsdp {
namespace {

constexpr std::array kPositionFields{
    std::pair("size", &SamplerPosition::size), std::pair("seed", &SamplerPosition::seed),
    std::pair("epoch", &SamplerPosition::epoch), std::pair("samples", &SamplerPosition::samples)};

// Checkpoints rely on this order. The standard fixes the engine's output, but not `std::shuffle`'s.
std::vector<std::size_t> order_of(const SamplerPosition& position) {
  std::vector<std::size_t> order(position.size);
  std::iota(order.begin(), order.end(), 0);
  std::mt19937_64 random(detail::stable_hash(std::array{position.seed, position.epoch}));
  for (std::size_t left = order.size(); left > 1; --left) {
    std::swap(order[left - 1], order[random() % left]);
  }
  return order;
}

}  // namespace

struct Sampler::State {
  // The batch for this rank, or none at the end of the epoch.
  std::optional<std::vector<std::size_t>> draw(std::size_t batch_size) {
    const std::size_t left = position.size - drawn;
    const std::size_t count = std::min(batch_size, (left + (pad ? ranks - 1 : 0)) / ranks);
    if (count == 0 || (count < batch_size && loader && loader->drop_last)) {
      return std::nullopt;
    }
    if (shuffle && order.empty()) {
      order = order_of(position);
    }
    std::vector<std::size_t> batch(count);
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t place = (drawn + (rank * count) + i) % position.size;
      batch[i] = shuffle ? order[place] : place;
    }
    drawn = std::min<std::size_t>(position.size, drawn + (count * ranks));
    return batch;
  }

  void start_at(const SamplerPosition& start) {
    position = start;
    drawn = start.samples;
    order.clear();
    ends.clear();
    drawer = nullptr;
    ahead = loader && loader->workers > 0 ? loader->max_jobs : 0;
  }

  [[nodiscard]] SamplerPosition next_epoch() const {
    return {.size = position.size, .seed = position.seed, .epoch = position.epoch + 1};
  }

  [[nodiscard]] SamplerPosition of_next_batch() const {
    return drawer != nullptr && position.samples == position.size ? next_epoch() : position;
  }

  std::mutex mutex;
  std::size_t rank = 0;
  std::size_t ranks = 1;
  bool shuffle = true;
  bool pad = true;
  std::optional<torch::data::FullDataLoaderOptions> loader;

  SamplerPosition position;
  std::vector<std::size_t> order;
  const Sampler* drawer = nullptr;  // The copy that has drawn since the start.

  // A loader with workers first draws `ahead` batches, and then one for each that it hands out.
  std::size_t drawn = 0;
  std::size_t ahead = 0;
  std::deque<std::size_t> ends;  // Of the batches that it holds.
};

Sampler::Sampler(std::size_t size, const SamplerOptions& options)
    : state_(std::make_shared<State>()) {
  const auto default_world = [&] { return options.world ? *options.world : init(); };
  const World world = options.mesh ? options.mesh->world() : default_world();
  state_->rank = options.mesh ? options.mesh->rank() : world.rank();
  state_->ranks = options.mesh ? options.mesh->size() : world.size();
  const detail::Meeting agreed(
      *world.engine(),
      fmt::format("making a Sampler\n{} samples\n{} parts\nthe seed {}\nshuffle = {} and pad = {}",
                  size, state_->ranks, options.seed, options.shuffle, options.pad));
  state_->shuffle = options.shuffle;
  state_->pad = options.pad;
  state_->start_at({.size = size, .seed = options.seed});
}

void Sampler::reset(std::optional<std::size_t> new_size) {
  const std::scoped_lock lock(state_->mutex);
  SamplerPosition start = state_->drawer != nullptr ? state_->next_epoch() : state_->position;
  if (new_size.value_or(start.size) != start.size) {
    start = {.size = new_size.value_or(0), .seed = start.seed, .epoch = start.epoch};
  }
  state_->start_at(start);
}

std::optional<std::vector<std::size_t>> Sampler::next(std::size_t batch_size) {
  if (batch_size == 0) {
    detail::fail("a Sampler was asked for a batch of 0 samples; expected 1 or more");
  }
  State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  state.drawer = this;
  auto batch = state.draw(batch_size);
  if (batch) {
    state.ends.push_back(state.drawn);
  }
  if (state.ahead > 0) {
    state.ahead = batch ? state.ahead - 1 : 0;
  } else if (!state.ends.empty()) {
    state.position.samples = state.ends.front();
    state.ends.pop_front();
  }
  if (!batch && state.ends.empty()) {
    state.position.samples = state.position.size;
  }
  return batch;
}

std::size_t Sampler::size() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->position.size;
}

std::uint64_t Sampler::epoch() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->of_next_batch().epoch;
}

SamplerPosition Sampler::position() const {
  const std::scoped_lock lock(state_->mutex);
  if (state_->drawer != nullptr && state_->drawer != this && !state_->loader) {
    detail::fail(
        "the position of a Sampler is unknown, since its loader may have drawn ahead. Make the "
        "loader with fsdp::make_data_loader.");
  }
  return state_->of_next_batch();
}

void Sampler::restore(const SamplerPosition& position) {
  const std::scoped_lock lock(state_->mutex);
  if (position.size != state_->position.size || position.samples > position.size) {
    detail::fail("a Sampler of {} samples can't go on from sample {} of {}", state_->position.size,
                 position.samples, position.size);
  }
  state_->start_at(position);
}

void Sampler::follow(const torch::data::DataLoaderOptions& loader) {
  const std::scoped_lock lock(state_->mutex);
  if (loader.workers() > 0 && !loader.enforce_ordering()) {
    detail::fail(
        "a Sampler needs a loader with enforce_ordering, or its position would not say which "
        "batches "
        "the program has had");
  }
  state_->loader.emplace(loader);
}

void Sampler::save(torch::serialize::OutputArchive& archive) const {
  const SamplerPosition saved = position();
  for (const auto& [name, field] : kPositionFields) {
    archive.write(name, c10::IValue(static_cast<std::int64_t>(saved.*field)));
  }
}

void Sampler::load(torch::serialize::InputArchive& archive) {
  SamplerPosition saved;
  for (const auto& [name, field] : kPositionFields) {
    c10::IValue value;
    archive.read(name, value);
    saved.*field = static_cast<std::uint64_t>(value.toInt());
  }
  restore(saved);
}

}  // namespace fsdp

#pragma once

#include <ATen/core/Tensor.h>
#include <fsdp/module_ref.h>

#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <utility>

namespace fsdp {

/// Options for `stream_weights`. They must be the same on every rank.
struct StreamOptions {
  /// If set, floating-point tensors are cast to it before they are sent.
  std::optional<at::ScalarType> dtype = std::nullopt;
};

/// The whole weights of a sharded model, one after another. Use it in a range-based `for`.
class WeightStream {
 public:
  /// A name of the model's state dict, and its whole tensor.
  using Weight = std::pair<std::string, at::Tensor>;

  /// Internal: call `stream_weights`.
  WeightStream(ModuleRef module, const StreamOptions& options);

  /// Returns the next weight, or nothing after the last.
  std::optional<Weight> next();

  /// Internal: it serves the range-based `for`.
  struct Iterator {
    WeightStream* stream;
    std::optional<Weight> weight;

    const Weight& operator*() const { return weight.value(); }  // NOLINT(bugprone-unchecked-*)
    void operator++() {
      weight.reset();
      weight = stream->next();
    }
    bool operator==(std::default_sentinel_t /*end*/) const { return !weight; }
  };

  /// Starts the loop over the weights that are left.
  Iterator begin() { return {this, next()}; }
  /// Ends that loop.
  static std::default_sentinel_t end() { return {}; }

 private:
  class State;
  std::shared_ptr<State> state_;
};

/// Gives every rank each parameter whole, for example to update an inference engine. They come unit
/// by unit, and the next unit is gathered while you work on one, so at most two are in memory
/// unless you keep them. This rank's own buffers come last. Each tensor is a plain copy on the
/// world's device, and a tied one comes under each of its names. Every rank must call it, and take
/// the same number of weights.
inline WeightStream stream_weights(ModuleRef module, const StreamOptions& options = {}) {
  return {module, options};
}

}  // namespace fsdp

#pragma once

#include <fsdp/values.h>
#include <fsdp/world.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <map>
#include <optional>

namespace fsdp {

/// Options for `GradScaler`.
struct GradScalerOptions {
  /// The factor that the loss is multiplied by at first. It must be positive.
  double init_scale = 65536;

  /// Multiplies the scale after `growth_interval` steps without overflow. It must be above 1.
  double growth_factor = 2;

  /// Multiplies the scale after a step that overflowed. It must be between 0 and 1.
  double backoff_factor = 0.5;

  /// How many steps in a row must pass without overflow before the scale grows.
  std::int64_t growth_interval = 2000;

  /// If false, nothing is scaled or checked, and `step` only steps the optimizer.
  bool enabled = true;

  /// The world of the model. The default is that of `init()`.
  std::optional<World> world = std::nullopt;
};

/// Scales the loss so that fp16 gradients don't underflow, like `torch.amp.GradScaler`. If any
/// rank's gradients overflow, all ranks skip the step and lower the scale. Every rank must make the
/// same calls:
///
///     scaler.scale(loss).backward();
///     scaler.unscale(optimizer);  // Only needed before clipping.
///     scaler.step(optimizer);
///     scaler.update();
class GradScaler {
 public:
  /// Throws `UsageError` if an option is out of range.
  explicit GradScaler(const GradScalerOptions& options = {});

  /// Returns the loss times the current scale, in at least fp32.
  [[nodiscard]] at::Tensor scale(const at::Tensor& loss) const;

  /// Divides the optimizer's gradients by the scale, and checks them for overflow. It throws
  /// `UsageError` if it is called twice for an optimizer before `update`, or if the shards are
  /// fp16: keep the model in fp32, and set `MixedPrecisionPolicy::param_dtype`.
  void unscale(torch::optim::Optimizer& optimizer);

  /// Calls `unscale` if you haven't, and steps the optimizer unless a gradient overflowed on any
  /// rank. Returns false if it skipped the step. The host waits for the device here.
  bool step(torch::optim::Optimizer& optimizer);

  /// Adjusts the scale. Call it once in each training step, after stepping all optimizers.
  void update();

  /// Returns the current scale.
  [[nodiscard]] double get_scale() const { return scale_; }

  /// Returns the scaler's state for `SaveOptions::values`, with the keys of PyTorch's `GradScaler`.
  [[nodiscard]] Values state_dict() const;

  /// Restores what `state_dict` returned. It ignores other keys, and throws `UsageError` if one of
  /// its own is missing.
  void load_state_dict(const Values& state);

 private:
  struct Progress {
    at::Tensor overflowed;
    bool stepped = false;
  };

  GradScalerOptions options_;
  World world_;
  double scale_;
  std::int64_t good_steps_ = 0;
  std::map<const torch::optim::Optimizer*, Progress> progress_;
};

}  // namespace fsdp

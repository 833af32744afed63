#pragma once

#include <fsdp/values.h>
#include <fsdp/world.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <map>
#include <optional>

namespace fsdp {

struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  std::int64_t growth_interval = 2000;  ///< Steps in a row with no overflow.
  bool enabled = true;                  ///< If false, it only steps the optimizer.
  std::optional<World> world = std::nullopt;
};

/// Keeps fp16 gradients in range. If any rank's overflow, all ranks skip the step and lower the
/// scale. Every rank makes the same calls:
///
///   scaler.scale(loss).backward();
///   scaler.unscale(optimizer);  // Only needed ahead of clipping.
///   scaler.step(optimizer);
///   scaler.update();
class GradScaler {
 public:
  explicit GradScaler(const GradScalerOptions& options = {});

  [[nodiscard]] at::Tensor scale(const at::Tensor& loss) const;

  /// At most once a step for each optimizer.
  void unscale(torch::optim::Optimizer& optimizer);

  /// Returns false if it skipped the step. The host waits for the device here.
  bool step(torch::optim::Optimizer& optimizer);

  /// Once a step, after all optimizers.
  void update();

  [[nodiscard]] double get_scale() const { return scale_; }

  /// For a checkpoint's values, under the keys of PyTorch's `GradScaler`. A load ignores others.
  [[nodiscard]] Values state_dict() const;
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

#pragma once

// Runs a program twice on each rank, once as one plain process that takes every rank's batches and
// once sharded, and compares what the two observed.

#include <torch/torch.h>

#include <functional>
#include <string>
#include <vector>

#include "param/box.h"
#include "support/world.h"

namespace fsdp::test {

using torch::Tensor;
using PerRank = std::function<Tensor(int rank)>;

/// Normal values that depend only on the arguments, on the world's device.
Tensor batch(int rank, int step, at::IntArrayRef sizes);
Tensor token_batch(int rank, int step, at::IntArrayRef sizes, std::int64_t vocabulary);

/// `parameters()`, with a tied one only once.
std::vector<Tensor> distinct_parameters(ModuleRef module);

/// Observing a parameter or a gradient never communicates, so that it can't hide a fault in the
/// schedule.
class Run {
 public:
  struct Observation {
    std::string name;
    Tensor value;                      ///< May be undefined, as a gradient is.
    std::optional<detail::Box> box{};  ///< Set for a shard.
  };

  explicit Run(bool sharded) : sharded_(sharded) {}

  [[nodiscard]] bool sharded() const { return sharded_; }
  [[nodiscard]] const std::vector<Observation>& observations() const { return observations_; }

  // In the plain run these only move the module to the device.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  ShardedModule shard(ModuleRef module, const ShardOptions& options = {}) const;
  void shard_children(ModuleRef module, const ShardOptions& options = {}) const;

  /// Sharded, this rank's value; plain, the mean of all ranks'. Observes this rank's.
  Tensor mean(const PerRank& value);

  /// Evaluates in the same way, for values that need not have one shape.
  void each(const PerRank& value);

  void observe(const std::string& name, const Tensor& value);

  /// Every parameter and its gradient.
  void observe(ModuleRef module);

  /// Clips with the stock function or with ours, and observes the norm.
  void clip(ModuleRef module, double max_norm, double norm_type = 2);

  /// Ordinary steps, each observed.
  void train(ModuleRef module, torch::optim::Optimizer& optimizer, int steps,
             const std::function<Tensor(int rank, int step)>& loss);

  /// The same under SGD with momentum and weight decay, which show a gradient that should be
  /// absent.
  void train(ModuleRef module, int steps, const std::function<Tensor(int rank, int step)>& loss);

 private:
  bool sharded_;
  int step_ = 0;
  std::vector<Observation> observations_;
};

class DefaultDtype {
 public:
  explicit DefaultDtype(at::ScalarType dtype) {
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(dtype));
  }
  ~DefaultDtype() { c10::set_default_dtype(before_); }
  DefaultDtype(const DefaultDtype&) = delete;
  DefaultDtype& operator=(const DefaultDtype&) = delete;

 private:
  caffe2::TypeMeta before_ = c10::get_default_dtype();
};

struct Precision {
  at::ScalarType dtype = at::kDouble;  ///< The default dtype while the program runs.
  double tolerance = 1e-9;             ///< Absolute and relative.
};

inline constexpr Precision kSinglePrecision{.dtype = at::kFloat, .tolerance = 1e-5};

void check_parity(const std::function<void(Run&)>& program, Precision precision = {});

torch::optim::SGD make_sgd(ModuleRef module);

}  // namespace fsdp::test

#pragma once

// What the optimizers of <fsdp/optim.h> have in common.

#include <fsdp/optimizer_adapter.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/serialize.h>

#include <array>
#include <vector>

namespace fsdp::detail {

void write_fields(torch::serialize::OutputArchive& archive, const Fields& fields);
void read_fields(torch::serialize::InputArchive& archive, const Fields& fields);

/// `Options` has `lr`, and lists its members in `fields`.
template <typename Options>
class OwnOptions : public torch::optim::OptimizerOptions {
 public:
  [[nodiscard]] std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<Options>(self());
  }
  void serialize(torch::serialize::InputArchive& archive) override {
    read_fields(archive, static_cast<Options&>(*this).fields());
  }
  void serialize(torch::serialize::OutputArchive& archive) const override {
    write_fields(archive, Options(self()).fields());
  }
  [[nodiscard]] double get_lr() const override { return self().lr(); }
  void set_lr(double lr) override { static_cast<Options&>(*this).lr(lr); }

 private:
  friend Options;
  OwnOptions() = default;

  [[nodiscard]] const Options& self() const { return static_cast<const Options&>(*this); }
};

/// Each optimizer gives the tensors a meaning of its own. They are undefined before the first step.
struct OwnState : torch::optim::OptimizerCloneableParamState<OwnState> {
  std::int64_t step = 0;
  std::array<at::Tensor, 3> tensors;

  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;
};

template <typename Options>
class OwnOptimizer : public torch::optim::Optimizer {
 public:
  explicit OwnOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                        const Options& defaults = {})
      : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                  std::make_unique<Options>(defaults)) {
    for (const torch::optim::OptimizerParamGroup& group : groups) {
      add_param_group(group);
    }
  }
  explicit OwnOptimizer(std::vector<at::Tensor> parameters, const Options& defaults = {})
      : Optimizer(std::move(parameters), std::make_unique<Options>(defaults)) {}

  /// LibTorch's own keeps a group's options only if they are of one of its own types.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): that one is not virtual.
  void add_param_group(const torch::optim::OptimizerParamGroup& group) {
    Optimizer::add_param_group(group);
    if (group.has_options()) {
      param_groups_.back().set_options(group.options().clone());
    }
  }

  void save(torch::serialize::OutputArchive& archive) const override {
    torch::optim::serialize<OwnState, Options>(archive, *this);
  }
  void load(torch::serialize::InputArchive& archive) override {
    torch::optim::serialize<OwnState, Options>(archive, *this);
  }
};

}  // namespace fsdp::detail

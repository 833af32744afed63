#pragma once

#include <fsdp/fully_shard.h>
#include <fsdp/hooks.h>

#include <memory>
#include <ostream>
#include <utility>

namespace fsdp {

namespace detail {

template <typename M>
struct Implementation {
  using Type = M;
};

template <typename M>
  requires requires { typename M::ContainedType; }
struct Implementation<M> {
  using Type = M::ContainedType;
};

}  // namespace detail

/// `fully_shard` in the form of a wrapper, for a module type or a holder type `M`. It is a module
/// holder, so `->` reaches the module and the parameters keep their names. It also has the methods
/// of `ShardedModule`.
template <typename M>
// NOLINTNEXTLINE(misc-multiple-inheritance)
class FullyShardedDataParallel
    : public torch::nn::ModuleHolder<typename detail::Implementation<M>::Type>,
      public ShardedModule {
  using Module = detail::Implementation<M>::Type;
  using Holder = torch::nn::ModuleHolder<Module>;

 public:
  /// Calls `fully_shard` on the module. Every rank must do so.
  explicit FullyShardedDataParallel(const std::shared_ptr<Module>& module,
                                    const ShardOptions& options = {})
      : Holder(module), ShardedModule(fully_shard(module, options)) {}

  explicit FullyShardedDataParallel(const Holder& holder, const ShardOptions& options = {})
      : Holder(holder), ShardedModule(fully_shard(holder, options)) {}

  /// Calls the module through `fsdp::call`, so its hooks and mixed-precision casts apply.
  template <typename... Args>
  auto forward(Args&&... args) {
    return call(this->ptr(), std::forward<Args>(args)...);
  }

  /// Does the same as `forward`.
  template <typename... Args>
  auto operator()(Args&&... args) {
    return forward(std::forward<Args>(args)...);
  }

  /// Returns the shards, to give to the optimizer.
  [[nodiscard]] std::vector<at::Tensor> parameters() const { return this->get()->parameters(); }

  /// Prints the same table of units as a `ShardedModule` does.
  friend std::ostream& operator<<(std::ostream& stream, const FullyShardedDataParallel& wrapper) {
    return stream << static_cast<const ShardedModule&>(wrapper);
  }
};

template <typename M>
FullyShardedDataParallel(const std::shared_ptr<M>&, const ShardOptions& = {})
    -> FullyShardedDataParallel<M>;

template <typename M>
FullyShardedDataParallel(const torch::nn::ModuleHolder<M>&, const ShardOptions& = {})
    -> FullyShardedDataParallel<M>;

}  // namespace fsdp

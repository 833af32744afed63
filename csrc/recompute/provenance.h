#pragma once

// Tells whether a recomputation gives what its forward gave, without reading a device's memory and
// so without minding kernels that round differently each time.
//
// Each result gets a digest of its operator, that operator's constants and its operands' digests. A
// tensor from outside has a digest for as long as nothing writes to it. The two runs agree if their
// outputs have the same digests. So whatever doesn't lead to an output, such as a counter, is free
// to change, and a cache that the forward filled still has the digest that it got there.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "compat/observer.h"
#include "recompute/contents.h"

namespace fsdp::detail::recompute {

/// An operand that is not differentiated, and may thus be a cache.
struct ConstantOperand {
  Digest place = 0;  ///< The operator, the argument and the shape.
  Digest digest = 0;
  const void* owner = nullptr;
  c10::Storage storage{};  ///< Held only once the forward has ended.
  at::ScalarType dtype{};
  c10::DimVector sizes{};
  c10::DimVector strides{};
  std::int64_t offset = 0;
};

/// What is kept of a forward.
struct ForwardRecord {
  std::vector<Digest> digests;  ///< Sorted: those of all operators, operands and calls.
  std::vector<Digest> outputs;
  ContentsTable survivors;
  std::vector<ConstantOperand> constants;
};

/// Follows one run on this thread, from its construction to the call that ends it.
class Provenance final : compat::OperatorObserver {
 public:
  /// The generators are the default ones that the function may draw from. A recomputation is given
  /// the record of its forward.
  explicit Provenance(std::vector<at::Generator> generators, ForwardRecord* forward = nullptr);

  ForwardRecord end_forward(const std::vector<at::Tensor>& outputs);

  /// Returns what made the outputs differ from the forward's, if they do.
  std::optional<std::string> end_recomputation(const std::vector<at::Tensor>& outputs);

 private:
  void before(const c10::OperatorHandle& op, compat::IValues arguments) override;
  void after(compat::IValues results) override;

  [[nodiscard]] bool is_view(compat::IValues results) const;
  void read_arguments();
  void read_argument(const c10::IValue& argument, std::size_t index, Access access);
  void read_operand(const at::Tensor& tensor, std::size_t index);
  void read_generators();
  void add_results(compat::IValues results);
  void add_our_results(compat::IValues results);
  void add_result(const at::Tensor& tensor, std::size_t index);

  Contents& contents_of(const at::Tensor& tensor);
  Value value_of(const at::Tensor& tensor);
  std::optional<Digest> equal_constant(const at::Tensor& tensor, Digest place);
  bool is_new(Digest digest);
  void stop();

  std::vector<at::Generator> default_generators_;
  ForwardRecord* forward_;
  ForwardRecord record_;
  ContentsTable contents_;
  Cause first_differentiable_;  // The first cause that reached a result with a gradient.

  // The operator that is running.
  struct Running {
    const Signature* signature = nullptr;
    bool is_ours = false;
    std::vector<c10::IValue> arguments;
    Value value;
    std::vector<std::pair<at::Generator, Digest>> generators;  // With their states before.
  } running_;

  std::optional<compat::ObserverScope> observing_;
};

}  // namespace fsdp::detail::recompute

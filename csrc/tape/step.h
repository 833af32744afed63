#pragma once

// One operator that deferred initialization has put off. A *value* is what one storage held between
// two writes, and is known by its number.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace fsdp::detail {

using ValueId = std::size_t;

/// Up to this size a tensor is cheap to keep, and a constructor may fill it through its raw
/// pointer.
inline constexpr std::size_t kSmallBytes = 1U << 20U;

/// A tensor, but for its contents.
struct Strided {
  at::ScalarType dtype = at::kFloat;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  std::int64_t offset = 0;
  std::size_t storage_bytes = 0;
  c10::Device device = c10::kCPU;

  static Strided of(const at::Tensor& tensor);
  [[nodiscard]] at::Tensor over(c10::Storage storage) const;
  [[nodiscard]] c10::Storage new_storage() const;
};

/// Where a tensor is among an operator's arguments or results.
struct Position {
  std::size_t number = 0;
  int in_list = -1;

  [[nodiscard]] at::Tensor get(c10::ArrayRef<c10::IValue> values) const;
  /// Lists are copied first, since they may be shared.
  void set(std::vector<c10::IValue>& values, const at::Tensor& tensor) const;
};

struct Step {
  struct Input {
    Position position;
    Strided tensor;
    std::optional<ValueId> read;  ///< Unset if the contents don't matter.
    std::optional<ValueId> written;
  };

  struct Output {
    Position position;
    Strided tensor;
    ValueId value = 0;
  };

  /// The generator goes on from where an earlier step left it, or else from `before`.
  struct Draw {
    at::Generator generator;
    std::optional<std::size_t> previous;
    at::Tensor before;
    at::Tensor after;  ///< Allocated beforehand, so that a replay leaves nothing in the heap.
    bool has_run = false;
  };

  c10::OperatorHandle op;
  std::vector<c10::IValue> arguments;  ///< With an undefined tensor for each input.
  caffe2::TypeMeta default_dtype;
  std::vector<Input> inputs{};
  std::vector<Output> outputs{};
  std::optional<Draw> draw{};
  bool is_independent = false;  ///< If it draws, it needs no earlier draw for that.
};

}  // namespace fsdp::detail

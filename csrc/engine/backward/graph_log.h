#pragma once

// What the graphs of one backward tell of the program: which leaves they reach, and how many steps
// before them had a forward and no backward. A rank that has skipped more of those than another is
// ahead of it.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <set>
#include <unordered_map>
#include <vector>

#include "compat/autograd.h"
#include "param/unit.h"

namespace fsdp::detail {

/// Used under the engine's lock.
class GraphLog {
 public:
  /// After an operator on a trainable parameter that autograd has recorded. Each use of the first
  /// such parameter counts as the start of a forward.
  void note_use(const Parameter& parameter);
  /// The ranks have met, so they are in step.
  void forget_uses();

  /// In each graph task of the backward, at least once.
  void note_graph();

  /// A rank may well discard part of a forward. It has skipped a backward if that part used all the
  /// parameters that train, or if it went on to look at `.grad`, as `zero_grad` and a step do.
  [[nodiscard]] std::int64_t skipped_backwards(c10::function_ref<std::size_t()> trained) const;

  /// Ends the backward, and returns its leaves that are in no unit.
  std::vector<at::Tensor> finish();

 private:
  struct Forward {
    compat::NewNodes nodes{};
    std::int64_t grad_reads = 0;
  };

  const Parameter* first_ = nullptr;
  std::vector<Forward> forwards_;
  std::unordered_map<const Parameter*, std::int64_t> first_forward_of_;
  std::set<int> tasks_;
  std::int64_t discarded_ = 0;
  std::vector<at::Tensor> leaves_;
};

}  // namespace fsdp::detail

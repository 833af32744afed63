#pragma once

// What the graphs of one backward tell of the program: which leaves they reach, and how many steps
// before them had a forward and no backward. A rank that has skipped more of those than another is
// ahead of it.

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <cstdint>
#include <set>
#include <unordered_set>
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

  /// The forwards with gradients that came before this backward's graph, and are no part of it.
  struct Discarded {
    std::int64_t forwards = 0;
    bool has_read_gradients = false;  ///< As `zero_grad` and a step do, since the first of them.
    std::unordered_set<const Parameter*> parameters{};
  };
  [[nodiscard]] Discarded discarded() const;

  /// Ends the backward, and returns its leaves that are in no unit.
  std::vector<at::Tensor> finish();

 private:
  struct Forward {
    compat::NewNodes nodes{};
    std::int64_t grad_reads = 0;
  };

  const Parameter* first_ = nullptr;
  std::vector<Forward> forwards_;
  ska::flat_hash_map<const Parameter*, std::int64_t> first_forward_of_;
  std::set<int> tasks_;
  std::int64_t discarded_ = 0;
  std::vector<at::Tensor> leaves_;
};

}  // namespace fsdp::detail

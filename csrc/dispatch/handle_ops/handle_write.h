#pragma once

#include "engine/meeting.h"
#include "param/managed.h"

namespace fsdp::detail {

/// A parameter's bytes in a buffer in the full layout, one row an element, so that any dtype and
/// any NaN compare exactly.
at::Tensor elements_of(const Unit& unit, std::size_t index, const Buffer& full);

/// Combines the ranks' writes to their copies of a parameter, given as such elements. They need not
/// have written the same ones: under `max_norm` each renormalizes the rows of its own batch. An
/// element takes its value from the lowest rank that changed it.
at::Tensor merge_writes(Meeting& meeting, const Unit& unit, const at::Tensor& before,
                        const at::Tensor& after);

void store_own_rows(const Unit& unit, std::size_t index, const at::Tensor& elements);

/// One operator's write to a handle. Every rank must make it.
class HandleWrite {
 public:
  /// Before the operator. The unit stays pinned until after `commit`.
  HandleWrite(const Managed& handle, const Buffer& full);

  /// With `from_rank_0`, the other ranks' writes don't count, as for a random fill.
  void commit(bool from_rank_0);

 private:
  const Managed* handle_;
  const Buffer* full_;
  at::Tensor before_;
};

}  // namespace fsdp::detail

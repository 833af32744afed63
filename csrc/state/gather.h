#pragma once

#include <functional>
#include <span>

#include "state/item.h"
#include "state/session.h"

namespace fsdp::detail {

/// Gets an item's rows in order, in a view that lasts only for the call.
using RowSink =
    std::function<void(std::size_t item, std::int64_t first_row, const at::Tensor& rows)>;

/// Gathers in batches of about one unit. If a sink throws, every rank does, at the end.
void gather_items(Session& session, std::span<const Item> items, bool rank0_only,
                  const RowSink& sink);

/// The whole tensors. With `rank0_only` the other ranks get none.
Tensors gather_whole(Session& session, std::span<const Item> items,
                     const StateDictOptions& options);

}  // namespace fsdp::detail

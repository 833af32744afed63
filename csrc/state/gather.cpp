#include "state/gather.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <exception>
#include <map>

#include "layout/layout.h"
#include "support/align.h"

namespace fsdp::detail {
namespace {

// Whole items go out in batches of up to this size.
constexpr std::int64_t kWholeBatchBytes = 16U << 20U;

using Batch = std::vector<std::size_t>;

std::int64_t aligned_up(std::int64_t bytes) {
  return round_up(bytes, kAlignment);
}

std::vector<Batch> batches_of(std::span<const Item> items) {
  std::vector<Batch> batches;
  std::map<std::pair<UnitId, std::string>, Batch> cut;
  std::int64_t room = -1;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (items[i].is_cut()) {
      cut[{items[i].unit->id(), items[i].field}].push_back(i);
      continue;
    }
    if (items[i].type.bytes() > room) {
      batches.emplace_back();
      room = kWholeBatchBytes;
    }
    batches.back().push_back(i);
    room -= items[i].type.bytes();
  }
  for (auto& [key, batch] : cut) {
    batches.push_back(std::move(batch));
  }
  return batches;
}

// A batch's rows, packed end to end in one slot for each rank that holds some. A unit's layout is
// balanced, so the slots are about full, whatever the items' dtypes.
class Packing {
 public:
  Packing(std::span<const Item> items, const Batch& batch, int holders)
      : items_(items), batch_(&batch), holders_(holders) {
    for (int holder = 0; holder < holders; ++holder) {
      slot_bytes_ = std::max(slot_bytes_, walk(holder, [](const auto&...) {}));
    }
  }

  [[nodiscard]] std::int64_t slot_bytes() const { return slot_bytes_; }
  [[nodiscard]] std::int64_t bytes() const { return slot_bytes_ * holders_; }

  void pack(const Buffer& buffer, int holder) const {
    visit(buffer, holder, [&](std::size_t i, const Box& /*box*/, const at::Tensor& rows) {
      items_[i].local.defined() ? rows.copy_(items_[i].local) : rows.zero_();
    });
  }

  // The sink takes whole rows in their order, so an item that is cut within them is put together.
  void unpack(const Buffer& buffer, const RowSink& sink) const {
    std::map<std::pair<std::size_t, std::int64_t>, at::Tensor> by_first_row;
    for (int holder = 0; holder < holders_; ++holder) {
      visit(buffer, holder, [&](std::size_t i, const Box& box, const at::Tensor& part) {
        if (box.depth() == 1) {
          by_first_row[{i, box.origin[0]}] = part;
          return;
        }
        at::Tensor& whole = by_first_row[{i, 0}];
        whole = whole.defined() ? whole : part.new_empty(items_[i].type.sizes);
        box.in(whole).copy_(part);
      });
    }
    for (const auto& [place, rows] : by_first_row) {
      sink(place.first, place.second, rows);
    }
  }

 private:
  template <typename Function>
  std::int64_t walk(int holder, const Function& function) const {  // NOLINT(*-use-nodiscard)
    std::int64_t offset = 0;
    for (const std::size_t i : *batch_) {
      const Box box = items_[i].part_of(holder);
      const TensorType part{items_[i].type.dtype, box.shape_in(items_[i].type.sizes)};
      if (part.bytes() > 0) {
        function(i, box, part, offset);
        offset += aligned_up(part.bytes());
      }
    }
    return offset;
  }

  void visit(const Buffer& buffer, int holder,
             c10::function_ref<void(std::size_t, const Box&, const at::Tensor&)> function) const {
    walk(holder, [&](std::size_t i, const Box& box, const TensorType& part, std::int64_t offset) {
      function(i, box, buffer.view((holder * slot_bytes_) + offset, part.dtype, part.sizes));
    });
  }

  std::span<const Item> items_;
  const Batch* batch_;
  int holders_;
  std::int64_t slot_bytes_ = 0;
};

// Null for whole items.
Transport* holders_of(const Item& item) {
  return item.is_cut() ? item.unit->groups().holders : nullptr;
}

// 0 if whoever needs the item has it.
int slots_for(const Item& item, bool rank0_only) {
  const Transport* const holders = holders_of(item);
  if (holders == nullptr) {
    return rank0_only ? 0 : 1;
  }
  return holders->size() == 1 ? 0 : holders->size();
}

void gather_batch(Session& session, const Packing& packing, Transport* holders,
                  const Buffer& buffer) {
  const std::int64_t slot = packing.slot_bytes();
  const at::Tensor used = buffer.bytes().narrow(0, 0, packing.bytes());
  if (holders != nullptr) {
    packing.pack(buffer, holders->rank());
    session.meeting().all_gather(*holders, {used}, {used.narrow(0, holders->rank() * slot, slot)});
    return;
  }
  if (session.rank() == 0) {
    packing.pack(buffer, 0);
  }
  session.meeting().broadcast(used);
}

}  // namespace

void gather_items(Session& session, std::span<const Item> items, bool rank0_only,
                  const RowSink& sink) {
  // A rank whose sink has failed still owes the others its rows.
  std::exception_ptr failure;
  const RowSink guarded = [&](std::size_t item, std::int64_t first_row, const at::Tensor& rows) {
    try {
      if (!failure && (!rank0_only || session.rank() == 0)) {
        sink(item, first_row, rows);
      }
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
  };
  const std::vector<Batch> batches = batches_of(items);
  std::vector<Packing> packings;
  std::int64_t largest = 0;
  for (const Batch& batch : batches) {
    packings.emplace_back(items, batch, slots_for(items[batch.front()], rank0_only));
    largest = std::max(largest, packings.back().bytes());
  }
  // Beforehand, so that all hear of a rank that has no room.
  std::shared_ptr<Buffer> buffer;
  session.peers().together([&] { buffer = session.meeting().memory().allocate(largest); });
  for (std::size_t number = 0; number < batches.size(); ++number) {
    if (const Packing& packing = packings[number]; packing.bytes() > 0) {
      gather_batch(session, packing, holders_of(items[batches[number].front()]), *buffer);
      packing.unpack(*buffer, guarded);
      continue;
    }
    for (const std::size_t i : batches[number]) {
      guarded(i, 0, as_rows(items[i].local_or_zeros()));
    }
  }
  session.meeting().synchronize();
  session.peers().together([&] {
    if (failure) {
      std::rethrow_exception(failure);
    }
  });
}

Tensors gather_whole(Session& session, std::span<const Item> items,
                     const StateDictOptions& options) {
  Tensors wholes;
  session.peers().together([&] {
    if (!options.rank0_only || session.rank() == 0) {
      const at::TensorOptions where(options.cpu_offload ? at::kCPU : session.device());
      for (const Item& item : items) {
        wholes.push_back(at::empty(item.type.sizes, where.dtype(item.type.dtype)));
      }
    }
  });
  gather_items(session, items, options.rank0_only,
               [&](std::size_t item, std::int64_t first_row, const at::Tensor& rows) {
                 as_rows(wholes[item]).narrow(0, first_row, rows.size(0)).copy_(rows);
               });
  return wholes;
}

}  // namespace fsdp::detail

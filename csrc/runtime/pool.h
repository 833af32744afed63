#pragma once

#include <algorithm>
#include <bit>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/accounts.h"

namespace fsdp::detail {

/// Idle buffers, each of which has a `booking()`. Sizes between two powers of two share buffers,
/// which grow to the largest of them. So the pool settles after a step or two, and a small unit
/// never occupies a large buffer.
template <typename Item>
class Pool {
 public:
  /// Null if the caller must make one. The one that it would outgrow is then freed.
  std::unique_ptr<Item> take(const Request& request) {
    const auto alike = [&](const std::unique_ptr<Item>& item) {
      const Request& idle = item->booking().request();
      return idle.place == request.place &&
             std::bit_width(static_cast<std::uint64_t>(idle.bytes)) ==
                 std::bit_width(static_cast<std::uint64_t>(request.bytes));
    };
    const auto fits = [&](const std::unique_ptr<Item>& item) {
      return alike(item) && item->booking().request().bytes >= request.bytes;
    };
    std::unique_ptr<Item> item;
    if (const auto found = std::ranges::find_if(idle_, fits); found != idle_.end()) {
      item = std::move(*found);
      idle_.erase(found);
      item->booking().move_to(request.use);
    } else if (const auto small = std::ranges::find_if(idle_, alike); small != idle_.end()) {
      idle_.erase(small);
    }
    return item;
  }

  void put(std::unique_ptr<Item> item) {
    item->booking().move_to(Use::Pool);
    idle_.push_back(std::move(item));
  }

  void clear() { idle_.clear(); }

 private:
  std::vector<std::unique_ptr<Item>> idle_;
};

}  // namespace fsdp::detail

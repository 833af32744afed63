#include "param/blocks.h"

#include <algorithm>
#include <numeric>

#include "codecs/coding.h"

namespace fsdp::detail {

bool is_wide_stack(at::IntArrayRef sizes) {
  constexpr std::int64_t kLongRow = 128;
  return sizes.size() > 2 && row_width(sizes.slice(1)) >= kLongRow;
}

void choose_blocks(Outline& outline, int shards, const MixedPrecisionPolicy& policy, Cuts cuts) {
  const std::vector<std::int64_t>& sizes = outline.sizes;
  outline.blocks.clear();
  if (shards == 1 || outline.whole_bytes() == 0 || policy.has_codec()) {
    return;
  }
  const std::int64_t dim = outline.shard_dim;
  if (dim > 0 && dim < std::ssize(sizes) && sizes[dim] % shards == 0) {
    outline.blocks.assign(dim + 1, 1);
    outline.blocks[dim] = shards;
  } else if (cuts == Cuts::Flat && is_wide_stack(sizes) && sizes[0] < shards) {
    const std::int64_t outer = std::gcd(sizes[0], shards);
    if (sizes[1] % (shards / outer) == 0) {
      outline.blocks = {outer, shards / outer};
    }
  }
}

Box box_of(const Outline& outline, Rows rows) {
  if (outline.blocks.empty()) {
    return {{rows.first}, {rows.count}};
  }
  Box box{outline.blocks, outline.blocks};
  for (std::size_t dim = box.depth(); dim-- > 0;) {
    box.sizes[dim] = outline.sizes[dim] / outline.blocks[dim];
    box.origin[dim] = rows.first % outline.blocks[dim] * box.sizes[dim];
    rows.first /= outline.blocks[dim];
  }
  return box;
}

bool is_reordered(const Outline& outline) {
  return !outline.blocks.empty() &&
         !std::equal(outline.blocks.begin(), outline.blocks.end() - 1, outline.sizes.begin());
}

at::Tensor in_block_order(const at::Tensor& whole, const Outline& outline) {
  const auto depth = std::ssize(outline.blocks);
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> order((2 * depth) + 1, 2 * depth);
  for (std::int64_t dim = 0; dim < depth; ++dim) {
    shape.insert(shape.end(), {outline.blocks[dim], outline.sizes[dim] / outline.blocks[dim]});
    order[dim] = 2 * dim;
    order[depth + dim] = (2 * dim) + 1;
  }
  shape.push_back(-1);
  return whole.reshape(shape).permute(order);
}

}  // namespace fsdp::detail

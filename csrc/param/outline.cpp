#include "param/outline.h"

#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "codecs/coding.h"
#include "support/fail.h"

namespace fsdp::detail {

Outline Outline::stored_under(const MixedPrecisionPolicy& policy, bool is_frozen) const {
  if (!policy.frozen_codec || !is_frozen || !is_encodable(sizes, dtype)) {
    return *this;
  }
  const std::int64_t bytes = policy.frozen_codec->row_bytes(row_width(sizes));
  if (bytes < 1) {
    fail("the row_bytes of the codec {} are {}", policy.frozen_codec->name(), bytes);
  }
  return {{sizes[0], bytes}, at::kByte, std::make_shared<Outline>(*this)};
}

Extent Outline::extent() const {
  if (!blocks.empty()) {
    const std::int64_t count = c10::multiply_integers(blocks);
    return {.rows = count, .row_bytes = whole_bytes() / count, .dtype = static_cast<int>(dtype)};
  }
  return {.rows = sizes.empty() ? 1 : sizes[0],
          .row_bytes = row_width(sizes) * static_cast<std::int64_t>(c10::elementSize(dtype)),
          .dtype = static_cast<int>(dtype)};
}

std::int64_t Outline::whole_bytes() const {
  return c10::multiply_integers(sizes) * static_cast<std::int64_t>(c10::elementSize(dtype));
}

std::vector<std::int64_t> Outline::with_rows(std::int64_t count) const {
  std::vector<std::int64_t> result = sizes;
  result.resize(std::max<std::size_t>(result.size(), 1));
  result[0] = count;
  return result;
}

std::string describe_tensor(const char* kind, const std::string& name, at::ScalarType dtype,
                            at::IntArrayRef sizes) {
  return fmt::format("\n{} '{}' of {}[{}]", kind, name, c10::toString(dtype),
                     fmt::join(sizes, ", "));
}

}  // namespace fsdp::detail

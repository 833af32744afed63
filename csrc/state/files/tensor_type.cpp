#include "state/files/tensor_type.h"

#include <c10/util/accumulate.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <string_view>

namespace fsdp::detail {
namespace {

constexpr std::size_t kMaxDimensions = 64;
constexpr std::int64_t kMaxTensorBytes = 1ULL << 56U;

struct DtypeName {
  at::ScalarType dtype;
  std::string_view name;
};

constexpr auto kDtypeNames = std::to_array<DtypeName>({{at::kDouble, "F64"},
                                                       {at::kFloat, "F32"},
                                                       {at::kHalf, "F16"},
                                                       {at::kBFloat16, "BF16"},
                                                       {at::kFloat8_e5m2, "F8_E5M2"},
                                                       {at::kFloat8_e4m3fn, "F8_E4M3"},
                                                       {at::kFloat8_e5m2fnuz, "F8_E5M2FNUZ"},
                                                       {at::kFloat8_e4m3fnuz, "F8_E4M3FNUZ"},
                                                       {at::kFloat8_e8m0fnu, "F8_E8M0"},
                                                       {at::kComplexFloat, "C64"},
                                                       {at::kLong, "I64"},
                                                       {at::kInt, "I32"},
                                                       {at::kShort, "I16"},
                                                       {at::kChar, "I8"},
                                                       {at::kUInt64, "U64"},
                                                       {at::kUInt32, "U32"},
                                                       {at::kUInt16, "U16"},
                                                       {at::kByte, "U8"},
                                                       {at::kBool, "BOOL"}});

std::string_view safetensors_name(at::ScalarType dtype) {
  const auto* const found = std::ranges::find(kDtypeNames, dtype, &DtypeName::dtype);
  return found == kDtypeNames.end() ? "" : found->name;
}

}  // namespace

RowRange RowRange::intersect(const RowRange& other) const {
  const std::int64_t start = std::max(first, other.first);
  return {.first = start, .count = std::max<std::int64_t>(std::min(end(), other.end()) - start, 0)};
}

Sizes TensorType::sizes_of_rows(std::int64_t count) const {
  Sizes result = sizes.empty() ? Sizes(1) : sizes;
  result[0] = count;
  return result;
}

std::int64_t TensorType::row_bytes() const {
  return c10::multiply_integers(at::IntArrayRef(sizes).slice(sizes.empty() ? 0 : 1)) *
         static_cast<std::int64_t>(c10::elementSize(dtype));
}

std::string TensorType::text() const {
  return fmt::format("{}[{}]", c10::toString(dtype), fmt::join(sizes, ", "));
}

void check_magnitude(const TensorType& type) {
  if (type.sizes.size() > kMaxDimensions) {
    throw Malformed("it has {} dimensions; the limit is {}", type.sizes.size(), kMaxDimensions);
  }
  auto bytes = static_cast<std::int64_t>(c10::elementSize(type.dtype));
  for (const std::int64_t size : type.sizes) {
    if (size > kMaxTensorBytes / bytes) {
      throw Malformed("{} is too large", type.text());
    }
    bytes *= std::max<std::int64_t>(size, 1);
  }
}

std::optional<at::ScalarType> dtype_named(const std::string& safetensors_name) {
  const auto* const found = std::ranges::find(kDtypeNames, safetensors_name, &DtypeName::name);
  return found == kDtypeNames.end() ? std::nullopt : std::optional(found->dtype);
}

TensorType type_in(const Json& json) {
  const auto name = json.at("dtype").get<std::string>();
  const auto dtype = dtype_named(name);
  if (!dtype) {
    throw Malformed("the dtype '{}' is not supported", name);
  }
  TensorType type{.dtype = *dtype, .sizes = counts_in(json.at("shape"))};
  check_magnitude(type);
  return type;
}

Json json_of(const TensorType& type) {
  return {{"dtype", safetensors_name(type.dtype)}, {"shape", type.sizes}};
}

void require_storable(const std::string& name, at::ScalarType dtype) {
  if (safetensors_name(dtype).empty()) {
    fail("can't save tensor '{}': safetensors has no dtype for {}", name, c10::toString(dtype));
  }
}

}  // namespace fsdp::detail

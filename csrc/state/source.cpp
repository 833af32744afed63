#include "state/source.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>
#include <utility>

namespace fsdp::detail {
namespace {

constexpr std::size_t kNamesShown = 8;

class StoreSource final : public Source {
 public:
  StoreSource(TensorStore& store, std::map<std::string, std::string> names)
      : store_(&store), names_(std::move(names)) {
    for (const auto& [key, name] : names_) {
      types_[key] = store.catalog().tensors.at(name).type;
    }
  }

  [[nodiscard]] std::string place_of(const std::string& key) const override {
    const Catalog& catalog = store_->catalog();
    const std::vector<Piece>& pieces = catalog.tensors.at(names_.at(key)).pieces;
    return fmt::format("'{}'",
                       (pieces.size() == 1 && pieces[0].parts == 1 ? catalog.path_of(pieces[0].file)
                                                                   : catalog.folder)
                           .string());
  }

  void check(const std::string& key, RowRange rows) override {
    store_->check(names_.at(key), rows);
  }

  bool have_same_rows(const std::string& one, const std::string& other, RowRange rows) override {
    return std::ranges::all_of(chunks_of(rows, types_.at(one).row_bytes()), [&](RowRange chunk) {
      return same_bits(rows_of(one, chunk), rows_of(other, chunk));
    });
  }

  void read(const std::string& key, std::int64_t first_row, const at::Tensor& rows) override {
    store_->read(names_.at(key), first_row, rows);
  }

  at::Tensor fetch(const std::string& key) override { return store_->fetch(names_.at(key)); }

 private:
  at::Tensor rows_of(const std::string& key, RowRange rows) {
    const TensorType& type = types_.at(key);
    at::Tensor result = at::empty(type.sizes_of_rows(rows.count), type.dtype);
    read(key, rows.first, result);
    return result;
  }

  TensorStore* store_;
  std::map<std::string, std::string> names_;
};

int sort_of(at::ScalarType dtype) {
  return c10::isComplexType(dtype) ? 2 : static_cast<int>(c10::isFloatingType(dtype));
}

std::string listed(const std::vector<std::string>& names, const char* adjective) {
  const std::size_t shown = std::min(names.size(), kNamesShown);
  return names.empty() ? ""
                       : fmt::format(" {} {}: '{}'{}.", names.size(), adjective,
                                     fmt::join(std::span(names).first(shown), "', '"),
                                     shown < names.size() ? " and more" : "");
}

}  // namespace

bool can_load(const TensorType& target, const TensorType& source) {
  return source.sizes == target.sizes && sort_of(source.dtype) == sort_of(target.dtype);
}

at::Tensor flat_bytes(const at::Tensor& tensor) {
  return plain_copy(tensor, tensor.device()).view({-1}).view(at::kByte);
}

bool same_bits(const at::Tensor& one, const at::Tensor& other) {
  return one.dtype() == other.dtype() && flat_bytes(one).equal(flat_bytes(other).to(one.device()));
}

void Source::require_fit(const std::string& key, const Item& item) {
  const TensorType& found = types_.at(key);
  if (!can_load(item.type, found)) {
    fail("tensor '{}' is {} in {}; expected {}", key, found.text(), place_of(key),
         item.type.text());
  }
  check(key, item.own_rows());
  if (const std::optional<Box> held = held_part(key); held && *held != item.own()) {
    fail(
        "{} has another part of '{}' than this rank needs. A sharded state dict fits only the same "
        "rank, mesh and wrapping. Use a full one or a checkpoint.",
        place_of(key), key);
  }
}

void Source::read_part(const std::string& key, Box box, const at::Tensor& part) {
  if (box.depth() == 1 || held_part(key)) {
    read(key, box.origin[0], part);
    return;
  }
  const at::Tensor rows = at::empty(types_.at(key).sizes_of_rows(box.sizes[0]), part.scalar_type());
  read(key, std::exchange(box.origin[0], 0), rows);
  part.copy_(box.in(rows));
}

std::unique_ptr<Source> store_source(TensorStore& store, std::map<std::string, std::string> names) {
  return std::make_unique<StoreSource>(store, std::move(names));
}

std::string describe_mismatch(const LoadReport& report) {
  return listed(report.missing, "missing") + listed(report.unexpected, "unexpected");
}

void require_complete(const LoadReport& report, const std::string& caller) {
  if (!report.missing.empty() || !report.unexpected.empty()) {
    fail("{}: the keys don't match.{} {}", caller, describe_mismatch(report),
         report.missing.empty() ? "To load without those, pass .strict = false."
                                : "What is missing would keep the values that it has now.");
  }
}

}  // namespace fsdp::detail

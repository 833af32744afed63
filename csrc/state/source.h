#pragma once

// Where a load gets its tensors.

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "state/files/tensor_store.h"
#include "state/item.h"

namespace fsdp::detail {

class Source {
 public:
  virtual ~Source() = default;

  /// Of the whole tensors, by key.
  [[nodiscard]] const std::map<std::string, TensorType>& types() const { return types_; }

  /// For messages: "the state dict", or a path in quotes.
  [[nodiscard]] virtual std::string place_of(const std::string& key) const = 0;

  // These two never communicate.
  virtual void check(const std::string& key, RowRange rows) = 0;
  virtual bool have_same_rows(const std::string& one, const std::string& other, RowRange rows) = 0;

  // These two may, so all ranks call them in one order, also for no rows.
  virtual void read(const std::string& key, std::int64_t first_row, const at::Tensor& rows) = 0;
  /// A whole tensor, wherever it lies.
  virtual at::Tensor fetch(const std::string& key) = 0;

  /// Throws unless the key's tensor fits the item, and its rows can be read.
  void require_fit(const std::string& key, const Item& item);

  /// Like `read`, for a part that may be cut within its rows.
  void read_part(const std::string& key, Box box, const at::Tensor& part);

 protected:
  /// If the source has only a part of each of the key's rows, where that part lies in them.
  [[nodiscard]] virtual std::optional<Box> held_part(const std::string& /*key*/) const {
    return std::nullopt;
  }

  std::map<std::string, TensorType> types_;
};

/// `names` leads from keys to the store's names.
std::unique_ptr<Source> store_source(TensorStore& store, std::map<std::string, std::string> names);

/// The same shape, and a dtype of the same sort.
bool can_load(const TensorType& target, const TensorType& source);

/// A copy, as one row of bytes.
at::Tensor flat_bytes(const at::Tensor& tensor);

/// Unlike `equal`, it takes a NaN for itself.
bool same_bits(const at::Tensor& one, const at::Tensor& other);

/// A sentence for each of its lists that is not empty, with a space in front.
std::string describe_mismatch(const LoadReport& report);

/// Throws if the report isn't empty.
void require_complete(const LoadReport& report, const std::string& caller);

}  // namespace fsdp::detail

#pragma once

// Reads the structure of a Python pickle, and runs none of it. LibTorch's own reader can't take the
// OrderedDict that a state dict is, and would load every tensor whole.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "state/files/safetensors.h"

namespace fsdp::detail {

class Pickle {
 public:
  enum class Kind : std::uint8_t {
    None,
    Integer,
    Text,
    Name,      ///< Of a class or function, such as "torch.FloatStorage".
    Sequence,  ///< A list or a tuple.
    Dict,      ///< Its items are keys and values in turn.
    Call,      ///< Its text is the function's name, and its items are the arguments.
    Storage,   ///< Its items are those of a persistent id.
    Other,
  };

  struct Object {
    Kind kind = Kind::Other;
    std::int64_t integer = 0;
    std::string text{};
    std::vector<std::size_t> items{};
  };

  /// Throws Malformed. It has the limits of a safetensors header.
  Pickle(const File& file, std::int64_t start);

  [[nodiscard]] const Object& root() const { return objects_[stack_.back()]; }
  /// The offset of the byte after it.
  [[nodiscard]] std::int64_t end() const { return position_; }

  // These throw Malformed if there is no such item, or it is of another kind.
  [[nodiscard]] const Object& item(const Object& parent, std::size_t index) const;
  [[nodiscard]] const Object& item(const Object& parent, std::size_t index, Kind kind) const;

 private:
  bool read_value(char opcode);
  bool read_structure(char opcode);
  void read_memo(char opcode);
  void call();

  std::string take(std::uint64_t bytes);
  std::uint64_t take_number(int bytes);
  std::string take_line();

  void push(Object object);
  void push_index(std::size_t index);
  std::vector<std::size_t> pop(std::size_t count);
  std::vector<std::size_t> pop_to_mark();
  void extend(const std::vector<std::size_t>& items);
  void charge(std::size_t values, std::size_t bytes);

  const File* file_;
  std::int64_t position_;
  std::string buffer_;
  std::int64_t buffer_start_ = 0;
  std::int64_t values_left_ = kMaxJsonValues;
  std::int64_t bytes_left_ = kMaxHeaderBytes;
  std::vector<Object> objects_;
  std::vector<std::size_t> stack_;
  std::vector<std::size_t> marks_;
  std::map<std::uint64_t, std::size_t> memo_;
};

}  // namespace fsdp::detail

#include "state/files/pickle.h"

#include <algorithm>
#include <cstring>
#include <tuple>
#include <utility>

namespace fsdp::detail {
namespace {

constexpr std::int64_t kPickleBufferBytes = 65'536;

// The opcodes of protocols 2 to 5 that a state dict needs, under the names that Python gives them.
constexpr char kStop = '.', kProto = '\x80', kFrame = '\x95', kMark = '(';
constexpr char kNone = 'N', kNewTrue = '\x88', kNewFalse = '\x89', kBinFloat = 'G';
constexpr char kBinInt = 'J', kBinInt1 = 'K', kBinInt2 = 'M', kLong1 = '\x8a';
constexpr char kBinUnicode = 'X', kShortBinUnicode = '\x8c', kBinString = 'T';
constexpr char kShortBinString = 'U', kGlobal = 'c', kStackGlobal = '\x93';
constexpr char kEmptyDict = '}', kEmptyList = ']', kEmptyTuple = ')', kTuple = 't';
constexpr char kTuple1 = '\x85', kTuple2 = '\x86', kTuple3 = '\x87';
constexpr char kAppend = 'a', kAppends = 'e', kSetItem = 's', kSetItems = 'u';
constexpr char kReduce = 'R', kNewObj = '\x81', kBuild = 'b', kBinPersId = 'Q';
constexpr char kBinPut = 'q', kLongBinPut = 'r', kMemoize = '\x94';
constexpr char kBinGet = 'h', kLongBinGet = 'j';

}  // namespace

Pickle::Pickle(const File& file, std::int64_t start) : file_(&file), position_(start) {
  for (char opcode = take(1)[0]; opcode != kStop; opcode = take(1)[0]) {
    if (!read_value(opcode) && !read_structure(opcode)) {
      read_memo(opcode);
    }
  }
  push_index(pop(1)[0]);
}

const Pickle::Object& Pickle::item(const Object& parent, std::size_t index) const {
  if (index >= parent.items.size()) {
    throw Malformed("its pickle has {} items where a state dict has more", parent.items.size());
  }
  return objects_[parent.items[index]];
}

const Pickle::Object& Pickle::item(const Object& parent, std::size_t index, Kind kind) const {
  const Object& found = item(parent, index);
  if (found.kind != kind) {
    throw Malformed("its pickle is not laid out as torch.save writes a state dict");
  }
  return found;
}

void Pickle::charge(std::size_t values, std::size_t bytes) {
  if (std::cmp_greater(values, values_left_) || std::cmp_greater(bytes, bytes_left_)) {
    throw Malformed("its pickle is past the limit of {} values or {} bytes", kMaxJsonValues,
                    kMaxHeaderBytes);
  }
  values_left_ -= static_cast<std::int64_t>(values);
  bytes_left_ -= static_cast<std::int64_t>(bytes);
}

std::string Pickle::take(std::uint64_t bytes) {
  charge(0, bytes);
  const auto count = static_cast<std::int64_t>(bytes);
  if (position_ + count > buffer_start_ + std::ssize(buffer_)) {
    const std::int64_t left = file_->size() - position_;
    if (count > left) {
      throw Malformed("it is truncated: its pickle has no end");
    }
    buffer_start_ = position_;
    buffer_ = file_->read_text(position_, std::clamp(kPickleBufferBytes, count, left));
  }
  return buffer_.substr(std::exchange(position_, position_ + count) - buffer_start_, bytes);
}

std::uint64_t Pickle::take_number(int bytes) {
  std::uint64_t number = 0;
  std::memcpy(&number, take(bytes).data(), bytes);
  return number;
}

std::string Pickle::take_line() {
  std::string line;
  for (std::string letter = take(1); letter != "\n"; letter = take(1)) {
    line += letter;
  }
  return line;
}

void Pickle::push_index(std::size_t index) {
  charge(1, 0);
  stack_.push_back(index);
}

void Pickle::push(Object object) {
  if (!object.text.empty()) {
    std::ignore = Json(object.text).dump();  // It throws unless that is UTF-8, as messages must be.
  }
  push_index(objects_.size());
  objects_.push_back(std::move(object));
}

std::vector<std::size_t> Pickle::pop(std::size_t count) {
  if (count > stack_.size()) {
    throw Malformed("its pickle is invalid at byte {}", position_);
  }
  std::vector<std::size_t> top(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
  stack_.resize(stack_.size() - count);
  return top;
}

std::vector<std::size_t> Pickle::pop_to_mark() {
  if (marks_.empty()) {
    throw Malformed("its pickle is invalid at byte {}", position_);
  }
  const std::size_t mark = marks_.back();
  marks_.pop_back();
  return pop(stack_.size() - mark);
}

void Pickle::extend(const std::vector<std::size_t>& items) {
  const std::size_t target = pop(1)[0];
  std::ranges::copy(items, std::back_inserter(objects_[target].items));
  stack_.push_back(target);
}

bool Pickle::read_value(char opcode) {
  const auto integer = [&](std::int64_t value) { push({.kind = Kind::Integer, .integer = value}); };
  switch (opcode) {
    case kNone:
      push({.kind = Kind::None});
      return true;
    case kNewTrue:
    case kNewFalse:
    case kBinFloat:
      take(opcode == kBinFloat ? 8 : 0);
      push({});
      return true;
    case kBinInt:
      integer(static_cast<std::int32_t>(take_number(4)));
      return true;
    case kBinInt1:
    case kBinInt2:
      integer(static_cast<std::int64_t>(take_number(opcode == kBinInt1 ? 1 : 2)));
      return true;
    case kLong1: {  // No size is negative or has eight bytes, so those all become -1.
      const std::string bytes = take(take_number(1));
      std::int64_t value = -1;
      if (bytes.size() < sizeof(value) &&
          (bytes.empty() || static_cast<signed char>(bytes.back()) >= 0)) {
        value = 0;
        std::memcpy(&value, bytes.data(), bytes.size());
      }
      integer(value);
      return true;
    }
    case kBinUnicode:
    case kBinString:
      push({.kind = Kind::Text, .text = take(take_number(4))});
      return true;
    case kShortBinUnicode:
    case kShortBinString:
      push({.kind = Kind::Text, .text = take(take_number(1))});
      return true;
    case kGlobal: {
      const std::string module = take_line();
      push({.kind = Kind::Name, .text = module + "." + take_line()});
      return true;
    }
    default:
      return false;
  }
}

// What is copied here may come from the memo any number of times, so it counts again.
void Pickle::call() {
  const Object both{.items = pop(2)};
  Object result{
      .kind = Kind::Call, .text = item(both, 0).text, .items = item(both, 1, Kind::Sequence).items};
  charge(result.items.size(), result.text.size());
  if (result.text == "collections.OrderedDict") {
    Object dict{.kind = Kind::Dict};
    // Python 2 passes the pairs as an argument.
    for (std::size_t i = 0; !result.items.empty() && i < item(result, 0).items.size(); ++i) {
      const Object& pair = item(item(result, 0), i);
      charge(pair.items.size() + 1, 0);
      std::ranges::copy(pair.items, std::back_inserter(dict.items));
    }
    result = std::move(dict);
  }
  push(std::move(result));
}

bool Pickle::read_structure(char opcode) {
  switch (opcode) {
    case kMark:
      charge(1, 0);
      marks_.push_back(stack_.size());
      return true;
    case kEmptyDict:
    case kEmptyList:
    case kEmptyTuple:
      push({.kind = opcode == kEmptyDict ? Kind::Dict : Kind::Sequence});
      return true;
    case kTuple:
      push({.kind = Kind::Sequence, .items = pop_to_mark()});
      return true;
    case kTuple1:
    case kTuple2:
    case kTuple3:
      push({.kind = Kind::Sequence, .items = pop(opcode - kTuple1 + 1)});
      return true;
    case kAppend:
    case kSetItem:
      extend(pop(opcode == kAppend ? 1 : 2));
      return true;
    case kAppends:
    case kSetItems:
      extend(pop_to_mark());
      return true;
    case kReduce:
    case kNewObj:
      call();
      return true;
    case kBuild:  // An object's attributes, such as a state dict's `_metadata`.
      pop(1);
      return true;
    case kBinPersId: {
      const std::vector<std::size_t> id = objects_[pop(1)[0]].items;
      charge(id.size(), 0);
      push({.kind = Kind::Storage, .items = id});
      return true;
    }
    case kStackGlobal: {
      const Object both{.items = pop(2)};
      const std::string name = item(both, 0).text + "." + item(both, 1).text;
      charge(0, name.size());
      push({.kind = Kind::Name, .text = name});
      return true;
    }
    default:
      return false;
  }
}

void Pickle::read_memo(char opcode) {
  if (opcode == kProto || opcode == kFrame) {
    take(opcode == kProto ? 1 : 8);
  } else if (opcode == kBinPut || opcode == kLongBinPut || opcode == kMemoize) {
    const std::uint64_t key =
        opcode == kMemoize ? memo_.size() : take_number(opcode == kBinPut ? 1 : 4);
    push_index(memo_[key] = pop(1)[0]);
  } else if (opcode == kBinGet || opcode == kLongBinGet) {
    const auto found = memo_.find(take_number(opcode == kBinGet ? 1 : 4));
    if (found == memo_.end()) {
      throw Malformed("its pickle is invalid at byte {}", position_);
    }
    push_index(found->second);
  } else {
    throw Malformed("its pickle holds something other than tensors by name, at byte {}", position_);
  }
}

}  // namespace fsdp::detail

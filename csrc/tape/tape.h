#pragma once

// The operators that deferred initialization has put off, and what each storage would hold by now.
// A storage whose contents are on the tape alone is *withheld*: it has its size, and no memory.
//
// Random steps must draw what they would have drawn at once. So each moves its generator to a
// *token* state that stands for the end of that step. A step that finds a token goes on from there,
// and one that finds any other state, as after `manual_seed`, starts from that. An
// *independent* step always starts from the state that it finds, and nothing stands for its end.

#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>

#include "tape/step.h"

namespace fsdp::detail {

class Tape;

/// Makes a deferred tensor's values, any number of times.
class Recipe {
 public:
  Recipe(std::shared_ptr<Tape> tape, ValueId value, Strided tensor)
      : tape_(std::move(tape)), value_(value), tensor_(std::move(tensor)) {}

  [[nodiscard]] at::Tensor make() const;

  /// If all its steps are independent, a digest of the states that they draw from. Ranks that have
  /// the same can make the values for one another.
  [[nodiscard]] std::optional<std::uint64_t> independent_draws() const;

 private:
  std::shared_ptr<Tape> tape_;
  ValueId value_;
  Strided tensor_;
};

/// The values of a tensor that lie in a file, from which any rows can be read by themselves.
struct StoredValues {
  std::uint64_t fingerprint = 0;  ///< Equal for equal values, also in another process.
  std::function<void(std::int64_t first_row, const at::Tensor& rows)> read;
};

/// A process has one, since models that are built in turn share their generators. Any thread may
/// call.
class Tape {
 public:
  /// What an operator does with one of its tensors.
  struct Access {
    Position position;
    at::Tensor tensor;
    bool reads = true;
    bool writes = false;
  };

  static bool is_withheld(const at::TensorBase& tensor);

  /// Gives a withheld tensor, and so all its aliases, their memory and values.
  static void realize(const at::TensorBase& tensor);

  /// Null unless the tensor is withheld, and its steps are on the tape.
  static std::shared_ptr<const Recipe> recipe_of(const at::Tensor& tensor);

  /// Withholds a contiguous CPU tensor that fills its storage. Its values are those in the file.
  static void leave_in_file(const at::Tensor& tensor, StoredValues values);

  /// Null unless the tensor is withheld in that way.
  static std::shared_ptr<const StoredValues> stored_values_of(const at::Tensor& tensor);

  /// The storage can no longer be realized.
  static void forget(const c10::Storage& storage);

  /// Lets later steps withhold the storage of a new tensor, or of a view of one. Only such a one
  /// may be written by a step.
  static void admit(const at::Tensor& tensor);
  static bool is_admitted(const at::Tensor& tensor);

  /// Returns the step's new outputs, withheld, as is all that it writes from now on.
  static std::vector<at::Tensor> append(Step step, const std::vector<Access>& accesses,
                                        const std::optional<at::Generator>& generator);

  /// Whether the steps that the calling thread appends are independent.
  static bool& appends_independent_steps();

  /// Replaces a token by the state that it stands for, which takes all the draws before it.
  static void settle(const at::Generator& generator);

  /// The same for all generators. Then frees the tape, if nothing needs it.
  static void settle_all();

 private:
  friend class Recipe;

  struct Value {
    std::optional<std::size_t> step;  // That makes it. Without one it is `constant`.
    c10::Storage constant;
  };

  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    // While it is withheld, one of these two is set.
    std::optional<ValueId> value;
    std::shared_ptr<const StoredValues> stored{};
    Strided whole{};  // The tensor that `stored` fills.
    // They have the trap's key for as long, so that their first use realizes them.
    std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> tensors{};
  };

  using Contents = std::unordered_map<ValueId, c10::Storage>;

  static std::recursive_mutex& mutex();
  static std::shared_ptr<Tape>& instance();

  Entry* find(const at::TensorBase& tensor);
  ValueId add_value(Value value);
  Step::Input take_input(const Access& access, bool is_written);
  Entry& withhold(const at::Tensor& tensor, const char* message);
  Step::Draw begin_draw(const at::Generator& generator, const Step& step);
  static void set_keys(const Entry& entry, bool keyed);

  [[nodiscard]] std::set<std::size_t> steps_needed_for(std::size_t last) const;
  c10::Storage evaluate(ValueId value);
  Contents replay(std::size_t last, std::optional<ValueId> kept);
  torch::jit::Stack arguments_for(const Step& step, Contents& contents,
                                  const std::unordered_map<ValueId, int>& readers) const;
  void run(Step& step, torch::jit::Stack stack, Contents& contents);

  std::vector<Step> steps_;
  std::vector<Value> values_;
  std::unordered_map<const c10::StorageImpl*, Entry> entries_;
  std::size_t purge_at_ = 0;
  std::unordered_map<std::size_t, std::size_t> tokens_;  // From a state's hash to a step.
};

}  // namespace fsdp::detail

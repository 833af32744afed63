#include "tape/tape.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "compat/dispatch.h"
#include "compat/generator.h"
#include "compat/storage.h"
#include "support/hash.h"

namespace fsdp::detail {
namespace {

constexpr const char* kWithheld =
    "libfsdp: this tensor was made under fsdp::DeferredInit, and has no memory yet. To fill a "
    "tensor through its raw pointer, start from torch::empty, or make it outside the guard. To "
    "read "
    "one, clone() it after the guard.";

constexpr const char* kInFile =
    "libfsdp: this parameter is still in the file that fsdp::load_model opened, and has no memory "
    "yet. Any operator reads it in, such as clone().";

std::size_t hash_of_state(const at::Tensor& state) {
  return std::hash<std::string_view>()(
      {static_cast<const char*>(state.data_ptr()), state.nbytes()});
}

}  // namespace

std::recursive_mutex& Tape::mutex() {
  static auto* const mutex = new std::recursive_mutex;
  return *mutex;
}

std::shared_ptr<Tape>& Tape::instance() {
  static auto* const tape =
      new std::shared_ptr(std::make_shared<Tape>());  // Tensors outlive statics.
  return *tape;
}

Tape::Entry* Tape::find(const at::TensorBase& tensor) {
  const auto found = tensor.has_storage() ? entries_.find(tensor.storage().unsafeGetStorageImpl())
                                          : entries_.end();
  return found == entries_.end() ? nullptr : &found->second;
}

bool Tape::is_withheld(const at::TensorBase& tensor) {
  if (!compat::is_absent(tensor)) {
    return false;
  }
  const std::scoped_lock lock(mutex());
  const Entry* const entry = instance()->find(tensor);
  return entry != nullptr && (entry->value || entry->stored);
}

void Tape::realize(const at::TensorBase& tensor) {
  if (!compat::is_absent(tensor)) {
    return;
  }
  const std::scoped_lock lock(mutex());
  Entry* const entry = instance()->find(tensor);
  if (entry == nullptr || !(entry->value || entry->stored)) {
    return;
  }
  const c10::Storage values =
      entry->value ? instance()->evaluate(*entry->value) : entry->whole.new_storage();
  if (entry->stored) {
    const compat::PlainScope plain;
    entry->stored->read(0, entry->whole.over(values));
  }
  compat::restore(*tensor.storage().unsafeGetStorageImpl(), values);
  entry->value.reset();
  entry->stored.reset();
  compat::remove_key(tensor);
  set_keys(*entry, false);
}

void Tape::leave_in_file(const at::Tensor& tensor, StoredValues values) {
  const std::scoped_lock lock(mutex());
  Entry& entry = instance()->withhold(tensor, kInFile);
  entry.stored = std::make_shared<const StoredValues>(std::move(values));
  entry.whole = Strided::of(tensor);
}

std::shared_ptr<const StoredValues> Tape::stored_values_of(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex());
  const Entry* const entry = instance()->find(tensor);
  const bool is_whole = entry != nullptr && tensor.sizes() == entry->whole.sizes &&
                        tensor.scalar_type() == entry->whole.dtype && tensor.is_contiguous();
  return is_whole ? entry->stored : nullptr;
}

std::shared_ptr<const Recipe> Tape::recipe_of(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex());
  const Entry* const entry = instance()->find(tensor);
  return entry != nullptr && entry->value
             ? std::make_shared<const Recipe>(instance(), *entry->value, Strided::of(tensor))
             : nullptr;
}

at::Tensor Recipe::make() const {
  const std::scoped_lock lock(Tape::mutex());
  return tensor_.over(tape_->evaluate(value_));
}

std::optional<std::uint64_t> Recipe::independent_draws() const {
  const std::scoped_lock lock(Tape::mutex());
  const std::optional<std::size_t> last = tape_->values_[value_].step;
  if (!last || !tape_->steps_[*last].is_independent) {
    return std::nullopt;
  }
  std::uint64_t digest = 0;
  for (const std::size_t number : tape_->steps_needed_for(*last)) {
    const Step& step = tape_->steps_[number];
    if (step.draw && !step.is_independent) {
      return std::nullopt;
    }
    digest = step.draw ? hash_together(digest, hash_of_state(step.draw->before)) : digest;
  }
  return digest;
}

bool& Tape::appends_independent_steps() {
  thread_local bool independent = false;
  return independent;
}

void Tape::forget(const c10::Storage& storage) {
  const std::scoped_lock lock(mutex());
  instance()->entries_.erase(storage.unsafeGetStorageImpl());
}

void Tape::admit(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex());
  Tape& tape = *instance();
  if (tape.entries_.size() >= tape.purge_at_) {
    std::erase_if(tape.entries_, [](const auto& entry) { return entry.second.storage.expired(); });
    tape.purge_at_ = 2 * (tape.entries_.size() + 1);
  }
  const Entry fresh{tensor.storage().getWeakStorageImpl(), std::nullopt};
  auto& tensors =
      tape.entries_.emplace(tensor.storage().unsafeGetStorageImpl(), fresh).first->second.tensors;
  std::erase_if(tensors, [&](const auto& each) {
    return each.expired() || each._unsafe_get_target() == tensor.unsafeGetTensorImpl();
  });
  tensors.emplace_back(tensor.getIntrusivePtr());
}

void Tape::set_keys(const Entry& entry, bool keyed) {
  for (const auto& weak : entry.tensors) {
    // `set_data` may have given it another storage since.
    if (const at::Tensor tensor(weak.lock());
        tensor.has_storage() &&
        tensor.storage().unsafeGetStorageImpl() == entry.storage._unsafe_get_target()) {
      keyed ? compat::add_key(tensor) : compat::remove_key(tensor);
    }
  }
}

bool Tape::is_admitted(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex());
  return instance()->find(tensor) != nullptr;
}

ValueId Tape::add_value(Value value) {
  values_.push_back(std::move(value));
  return values_.size() - 1;
}

// A tensor with memory becomes a constant. One that is about to be withheld hands its memory over
// untouched, and of any other, only the elements are copied.
Step::Input Tape::take_input(const Access& access, bool is_written) {
  Step::Input input{access.position, Strided::of(access.tensor), std::nullopt, std::nullopt};
  Entry* const entry = find(access.tensor);
  if (!access.reads) {
    return input;
  }
  if (entry != nullptr && entry->value) {
    input.read = entry->value;
  } else if (is_written) {
    const c10::Storage& storage = access.tensor.storage();
    const c10::Storage moved(c10::Storage::use_byte_size_t(), storage.nbytes(),
                             std::move(storage.mutable_data_ptr()), storage.allocator());
    input.read = entry->value = add_value({.step = std::nullopt, .constant = moved});
  } else {
    const at::Tensor copy = access.tensor.detach().clone();
    input.tensor = Strided::of(copy);
    input.read = add_value({.step = std::nullopt, .constant = copy.storage()});
  }
  return input;
}

Tape::Entry& Tape::withhold(const at::Tensor& tensor, const char* message) {
  admit(tensor);
  compat::revoke(*tensor.storage().unsafeGetStorageImpl(), message);
  set_keys(*find(tensor), true);
  return *find(tensor);
}

// Equal draws from equal states get the same token, and would also end in the same state.
Step::Draw Tape::begin_draw(const at::Generator& generator, const Step& step) {
  const at::Tensor state = compat::generator_state(generator);
  Step::Draw draw{.generator = generator, .previous = {}, .before = state, .after = state.clone()};
  if (const auto token = tokens_.find(hash_of_state(state));
      token != tokens_.end() && !step.is_independent) {
    draw.previous = token->second;
    draw.before.reset();
  }
  std::string what = c10::str(hash_of_state(state), step.op.operator_name());
  const auto add = [&](const auto& each) {
    what += c10::str(each.tensor.dtype, at::IntArrayRef(each.tensor.sizes),
                     at::IntArrayRef(each.tensor.strides));
  };
  std::ranges::for_each(step.inputs, add);
  std::ranges::for_each(step.outputs, add);
  for (const c10::IValue& argument : step.arguments) {
    what += argument.isInt() ? c10::str(argument, " ") : "";
  }
  compat::jump(generator, std::hash<std::string>()(what));
  if (!step.is_independent) {
    tokens_[hash_of_state(compat::generator_state(generator))] = steps_.size();
  }
  return draw;
}

std::vector<at::Tensor> Tape::append(Step step, const std::vector<Access>& accesses,
                                     const std::optional<at::Generator>& generator) {
  const std::scoped_lock lock(mutex());
  Tape& tape = *instance();
  step.is_independent = appends_independent_steps();
  const Value made_here{.step = tape.steps_.size(), .constant = {}};
  std::unordered_map<const c10::StorageImpl*, ValueId> written;
  for (const Access& access : accesses) {
    if (const Entry* const entry = tape.find(access.tensor); entry != nullptr && entry->stored) {
      realize(access.tensor);
    }
    if (access.writes) {
      written[access.tensor.storage().unsafeGetStorageImpl()] = tape.add_value(made_here);
    }
  }
  {
    const compat::PlainScope plain;
    for (const Access& access : accesses) {
      const auto next = written.find(access.tensor.storage().unsafeGetStorageImpl());
      Step::Input& input = step.inputs.emplace_back(tape.take_input(access, next != written.end()));
      input.written = next == written.end() ? std::nullopt : std::optional(next->second);
      access.position.set(step.arguments, at::Tensor());
    }
    step.draw = generator ? std::optional(tape.begin_draw(*generator, step)) : std::nullopt;
  }
  for (const Access& access : accesses) {
    if (access.writes) {
      tape.withhold(access.tensor, kWithheld).value =
          written.at(access.tensor.storage().unsafeGetStorageImpl());
    }
  }
  std::vector<at::Tensor> outputs;
  for (Step::Output& output : step.outputs) {
    const Strided& tensor = output.tensor;
    outputs.push_back(tensor.over(c10::Storage(
        c10::Storage::use_byte_size_t(), tensor.storage_bytes, c10::DataPtr(nullptr, tensor.device),
        c10::GetAllocator(tensor.device.type()), /*resizable=*/true)));
    output.value = tape.add_value(made_here);
    tape.withhold(outputs.back(), kWithheld).value = output.value;
  }
  tape.steps_.push_back(std::move(step));
  return outputs;
}

void Tape::settle(const at::Generator& generator) {
  const std::scoped_lock lock(mutex());
  Tape& tape = *instance();
  const auto token = tape.tokens_.find(hash_of_state(compat::generator_state(generator)));
  if (token == tape.tokens_.end()) {
    return;
  }
  if (const std::optional<Step::Draw>& draw = tape.steps_[token->second].draw) {
    if (!draw->has_run) {
      tape.replay(token->second, std::nullopt);
    }
    compat::set_generator_state(generator, draw->after);
  }
}

void Tape::settle_all() {
  const std::scoped_lock lock(mutex());
  std::shared_ptr<Tape>& tape = instance();
  std::set<const void*> seen;
  for (const Step& step : tape->steps_) {
    if (step.draw && seen.insert(step.draw->generator.unsafeGetGeneratorImpl()).second) {
      settle(step.draw->generator);
    }
  }
  const auto is_needed = [](const auto& entry) {
    return (entry.second.value || entry.second.stored) && !entry.second.storage.expired();
  };
  if (tape.use_count() == 1 && std::ranges::none_of(tape->entries_, is_needed)) {
    tape = std::make_shared<Tape>();
  }
}

}  // namespace fsdp::detail

// Runs the steps that one value depends on, and frees each value after its last reader.

#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include "compat/dispatch.h"
#include "compat/generator.h"
#include "tape/tape.h"

namespace fsdp::detail {
namespace {

c10::Storage copy_of_storage(const c10::Storage& storage) {
  const auto bytes = static_cast<std::int64_t>(storage.nbytes());
  return compat::tensor_over(storage, 0, at::kByte, {bytes}).clone().storage();
}

// A kernel may lay its result out otherwise than its meta kernel said.
c10::Storage storage_as_promised(const at::Tensor& result, const Strided& promised) {
  if (result.storage().use_count() == 1 && result.storage().nbytes() == promised.storage_bytes &&
      result.strides() == promised.strides && result.storage_offset() == promised.offset &&
      result.scalar_type() == promised.dtype && result.device() == promised.device) {
    return result.storage();
  }
  return promised.over(promised.new_storage()).copy_(result).storage();
}

}  // namespace

// A draw also needs the one before it, for the generator's state, unless that has run before.
std::set<std::size_t> Tape::steps_needed_for(std::size_t last) const {
  std::set<std::size_t> needed{last};
  for (auto number = needed.end(); number != needed.begin();) {
    const Step& step = steps_[*--number];
    for (const Step::Input& input : step.inputs) {
      if (const auto maker = input.read ? values_[*input.read].step : std::nullopt) {
        needed.insert(*maker);
      }
    }
    if (const auto previous = step.draw ? step.draw->previous : std::nullopt) {
      if (const auto& draw = steps_[*previous].draw; draw && !draw->has_run) {
        needed.insert(*previous);
      }
    }
  }
  return needed;
}

c10::Storage Tape::evaluate(ValueId value) {
  const compat::PlainScope plain;
  const std::optional<std::size_t> maker = values_[value].step;
  return maker ? replay(*maker, value).at(value) : copy_of_storage(values_[value].constant);
}

Tape::Contents Tape::replay(std::size_t last, std::optional<ValueId> kept) {
  const compat::PlainScope plain;
  const std::set<std::size_t> needed = steps_needed_for(last);
  std::unordered_map<ValueId, int> readers;
  const auto count_reads = [&](const Step& step, int change) {
    for (const Step::Input& input : step.inputs) {
      if (input.read) {
        readers[*input.read] += change;
      }
      if (input.read && readers[*input.read] == 0) {
        readers.erase(*input.read);
      }
    }
  };
  for (const std::size_t number : needed) {
    count_reads(steps_[number], 1);
  }
  Contents contents;
  for (const std::size_t number : needed) {
    count_reads(steps_[number], -1);
    run(steps_[number], arguments_for(steps_[number], contents, readers), contents);
    std::erase_if(contents, [&](const auto& entry) {
      return entry.first != kept && !readers.contains(entry.first);
    });
  }
  return contents;
}

// `readers` has the values that later steps read, so those must not be written in place.
torch::jit::Stack Tape::arguments_for(const Step& step, Contents& contents,
                                      const std::unordered_map<ValueId, int>& readers) const {
  const auto storage_of = [&](ValueId value) {
    return values_[value].step ? contents.at(value) : values_[value].constant;
  };
  for (const Step::Input& input : step.inputs) {
    if (input.read && input.written && !contents.contains(*input.written)) {
      const bool is_spare = values_[*input.read].step && !readers.contains(*input.read);
      const c10::Storage before = storage_of(*input.read);
      contents[*input.written] = is_spare ? before : copy_of_storage(before);
    }
  }
  torch::jit::Stack stack = step.arguments;
  for (const Step::Input& input : step.inputs) {
    c10::Storage storage;
    if (input.written) {
      c10::Storage& next = contents[*input.written];
      storage = next = next ? next : input.tensor.new_storage();
    } else {
      storage = input.read ? storage_of(*input.read) : input.tensor.new_storage();
    }
    input.position.set(stack, input.tensor.over(storage));
  }
  return stack;
}

void Tape::run(Step& step, torch::jit::Stack stack, Contents& contents) {
  const caffe2::TypeMeta default_dtype = c10::get_default_dtype();
  const at::Tensor present =
      step.draw ? compat::generator_state(step.draw->generator) : at::Tensor();
  const auto put_back = c10::make_scope_exit([&] {
    c10::set_default_dtype(default_dtype);
    if (step.draw) {
      compat::set_generator_state(step.draw->generator, present);
    }
  });
  c10::set_default_dtype(step.default_dtype);
  if (step.draw) {
    const auto& earlier = step.draw->previous ? steps_[*step.draw->previous].draw : std::nullopt;
    compat::set_generator_state(step.draw->generator, earlier ? earlier->after : step.draw->before);
  }
  step.op.callBoxed(stack);
  if (step.draw) {
    step.draw->after.copy_(compat::generator_state(step.draw->generator));
    step.draw->has_run = true;
  }
  for (const Step::Output& output : step.outputs) {
    contents[output.value] = storage_as_promised(output.position.get(stack), output.tensor);
  }
}

}  // namespace fsdp::detail

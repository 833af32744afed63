#include "recompute/provenance.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "compat/dispatch.h"
#include "compat/generator.h"

namespace fsdp::detail::recompute {
namespace {

using Origin = Contents::Origin;

template <typename Function>
void visit_tensors(const c10::IValue& value, const Function& function) {
  for (const c10::IValue& each : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
    if (each.isTensor() && each.toTensor().defined()) {
      function(each.toTensor());
    }
  }
}

bool writes_to(Access access) {
  return access != Access::Read && access != Access::Unused;
}

bool may_be_cache(const at::Tensor& tensor) {
  return !tensor.requires_grad() && !compat::is_keyed(tensor) && tensor.has_storage() &&
         !tensor.is_nested() && !tensor.is_meta() && tensor.storage().allocator() != nullptr;
}

Digest digest_of_state(const at::Generator& generator) {
  return digest_of_bytes(compat::generator_state(generator));
}

template <typename... Args>
Cause because(fmt::format_string<Args...> message, Args&&... args) {
  return std::make_shared<const std::string>(fmt::format(message, std::forward<Args>(args)...));
}

Cause cause_in_tensor(const std::string& place, const at::Tensor& tensor, Origin origin) {
  const std::string subject =
      fmt::format("{}, a tensor of {} {},", place, c10::toString(tensor.scalar_type()),
                  tensor.is_nested() ? "" : c10::str(tensor.sizes()));
  if (origin == Origin::Rewritten) {
    return because("{} has been modified by an inplace operation since the forward", subject);
  }
  if (tensor.requires_grad() && tensor.is_leaf()) {
    return because("it used other weights than in forward: {} is not as it was", subject);
  }
  return because("{} is another than in forward, or has other values", subject);
}

Cause cause_in_call(const c10::FunctionSchema& schema, compat::IValues arguments) {
  std::vector<std::string> constants;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    bool is_constant = !arguments[i].isNone() && !arguments[i].isTensor();
    visit_tensors(arguments[i], [&](const at::Tensor& /*any*/) { is_constant = false; });
    if (is_constant) {
      constants.push_back(c10::str(schema.arguments()[i].name(), " = ", arguments[i]));
    }
  }
  return because("it called {}({}) with other {} than in forward", schema.name(),
                 fmt::join(constants, ", "),
                 constants.empty() ? "operands" : "numbers or operands");
}

}  // namespace

Provenance::Provenance(std::vector<at::Generator> generators, ForwardRecord* forward)
    : default_generators_(std::move(generators)), forward_(forward) {
  observing_.emplace(static_cast<OperatorObserver&>(*this));
}

// In the forward, it notes the digest instead.
bool Provenance::is_new(Digest digest) {
  if (forward_ == nullptr) {
    record_.digests.push_back(digest);
    return false;
  }
  return !std::ranges::binary_search(forward_->digests, digest);
}

Contents& Provenance::contents_of(const at::Tensor& tensor) {
  const void* const owner = owner_of(tensor);
  if (const auto known = contents_.find(owner); known != contents_.end()) {
    return known->second;
  }
  Origin origin = Origin::Outside;
  if (forward_ != nullptr) {
    if (const auto left = forward_->survivors.find(owner); left != forward_->survivors.end()) {
      if (left->second.is_as_sealed()) {
        return contents_.emplace(owner, left->second).first->second;
      }
      origin = Origin::Rewritten;
    }
  }
  return contents_.try_emplace(owner, tensor, origin).first->second;
}

// What fills an unset tensor is hidden, so it may have read any activation.
Value Provenance::value_of(const at::Tensor& tensor) {
  Contents& contents = contents_of(tensor);
  const Value value = contents.read(tensor);
  return contents.origin() == Origin::Unset && first_differentiable_
             ? Value{hash_together(value.digest), first_differentiable_}
             : value;
}

// A cache that has grown or been built again since the forward has another history, and the same
// values. Only then does the host wait for the device.
std::optional<Digest> Provenance::equal_constant(const at::Tensor& tensor, Digest place) {
  const compat::PlainScope plain;
  for (const ConstantOperand& constant : forward_->constants) {
    if (constant.place == place && constant.storage.device() == tensor.device()) {
      const at::Tensor before = compat::tensor_over(constant.storage, 0, constant.dtype, {0});
      before.unsafeGetTensorImpl()->set_sizes_and_strides(constant.sizes, constant.strides,
                                                          constant.offset);
      if (value_of(before).digest == constant.digest && before.equal(tensor)) {
        return constant.digest;
      }
    }
  }
  return std::nullopt;
}

void Provenance::read_operand(const at::Tensor& tensor, std::size_t index) {
  const Signature& signature = *running_.signature;
  Value value = value_of(tensor);
  const auto place = [&] {
    return hash_together(signature.name, index, tensor.scalar_type(), stable_hash(tensor.sizes()));
  };
  if (forward_ == nullptr && may_be_cache(tensor)) {
    record_.constants.push_back({.place = place(),
                                 .digest = value.digest,
                                 .owner = owner_of(tensor),
                                 .dtype = tensor.scalar_type(),
                                 .sizes = c10::DimVector(tensor.sizes()),
                                 .strides = c10::DimVector(tensor.strides()),
                                 .offset = tensor.storage_offset()});
  }
  if (!is_new(value.digest)) {
    value.cause = nullptr;
  } else if (const auto same =
                 may_be_cache(tensor) ? equal_constant(tensor, place()) : std::nullopt) {
    value = {*same};
  } else if (!value.cause) {
    const c10::FunctionSchema& schema = *signature.schema;
    value.cause = cause_in_tensor(
        fmt::format("the argument '{}' of {}", schema.arguments()[index].name(), schema.name()),
        tensor, contents_of(tensor).origin());
  }
  running_.value.take_in(value);
}

void Provenance::read_argument(const c10::IValue& argument, std::size_t index, Access access) {
  for (const c10::IValue& each :
       argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
    if (each.isGenerator() && each.toGenerator().defined()) {
      running_.generators.emplace_back(each.toGenerator(), digest_of_state(each.toGenerator()));
    } else if (!each.isTensor() || !each.toTensor().defined()) {
      running_.value.take_in({digest_of_constant(each)});
    } else if (access == Access::Read) {
      read_operand(each.toTensor(), index);
    } else {
      contents_of(each.toTensor()).begin_write(each.toTensor(), access);
      // It may go into the other tensors that the operator gives or writes.
      if (access == Access::Update) {
        read_operand(each.toTensor(), index);
      }
    }
  }
}

void Provenance::read_arguments() {
  const Signature& signature = *running_.signature;
  running_.value = {signature.name};
  for (std::size_t i = 0; i < running_.arguments.size(); ++i) {
    if (const Access access = signature.access_to(i, running_.arguments);
        access != Access::Unused) {
      running_.value.take_in({hash_together(i)});
      read_argument(running_.arguments[i], i, access);
    }
  }
  const bool is_other_operator = is_new(signature.name);
  if (is_new(running_.value.digest) && !running_.value.cause) {
    running_.value.cause =
        is_other_operator
            ? because("it ran other operators in backward than in forward, such as {}",
                      signature.schema->name())
            : cause_in_call(*signature.schema, running_.arguments);
  }
  if (signature.may_draw) {
    for (const at::Generator& generator : default_generators_) {
      running_.generators.emplace_back(generator, digest_of_state(generator));
    }
  }
}

// Only those count that the operator has drawn from.
void Provenance::read_generators() {
  for (const auto& [generator, before] : running_.generators) {
    if (digest_of_state(generator) != before) {
      running_.value.take_in(
          {before, is_new(hash_together(before, running_.value.digest))
                       ? because("{} drew other random numbers than in forward, from a generator "
                                 "that is not a default one or after other draws",
                                 running_.signature->schema->name())
                       : nullptr});
    }
  }
}

void Provenance::before(const c10::OperatorHandle& op, compat::IValues arguments) {
  const Signature& signature = signature_of(op);
  running_.signature = &signature;
  running_.is_ours = c10::impl::tls_is_dispatch_key_excluded(compat::kTrapKey);
  if (!running_.is_ours && !signature.keeps_values) {
    running_.arguments.assign(arguments.begin(), arguments.end());
    if (!signature.may_view) {
      read_arguments();
    }
  }
}

bool Provenance::is_view(compat::IValues results) const {
  const c10::IValue& base = running_.arguments.front();
  bool is_view = base.isTensor() && base.toTensor().defined();
  for (const c10::IValue& result : results) {
    visit_tensors(result, [&](const at::Tensor& tensor) {
      is_view = is_view && owner_of(tensor) == owner_of(base.toTensor());
    });
  }
  return is_view;
}

void Provenance::add_result(const at::Tensor& tensor, std::size_t index) {
  const Signature& signature = *running_.signature;
  const Value& made = running_.value;
  if (made.cause && !first_differentiable_ && tensor.requires_grad()) {
    first_differentiable_ = made.cause;
  }
  const bool is_unset = signature.leaves_unset && !is_on_host(tensor);
  const bool is_fresh =
      contents_
          .try_emplace(owner_of(tensor), tensor,
                       Value{hash_together(made.digest, index), made.cause},
                       is_unset ? Origin::Unset : Origin::Computed, signature.makes_blank)
          .second;
  if (is_fresh && signature.leaves_unset && !is_unset) {  // Its bytes will count.
    std::memset(tensor.storage().mutable_data(), 0, tensor.storage().nbytes());
  }
}

// The engine's own operators read buffers that change all the time, but a tensor that they make may
// reach the function, as from `full_tensor`.
void Provenance::add_our_results(compat::IValues results) {
  if (!running_.signature->may_view && !running_.signature->schema->is_mutable()) {
    for (const c10::IValue& result : results) {
      visit_tensors(result, [&](const at::Tensor& tensor) {
        contents_.try_emplace(owner_of(tensor), tensor, Value(), Origin::Computed, /*blank=*/false);
      });
    }
  }
}

void Provenance::add_results(compat::IValues results) {
  const Signature& signature = *running_.signature;
  if (signature.may_view) {
    read_arguments();
  }
  read_generators();
  for (std::size_t i = 0; i < running_.arguments.size(); ++i) {
    if (const Access access = signature.access_to(i, running_.arguments); writes_to(access)) {
      visit_tensors(running_.arguments[i], [&](const at::Tensor& tensor) {
        contents_of(tensor).end_write(tensor, access, running_.value);
      });
    }
  }
  std::size_t index = 0;
  for (const c10::IValue& result : results) {
    visit_tensors(result, [&](const at::Tensor& tensor) { add_result(tensor, index++); });
  }
}

// A view is told by its storage and its shape, so making one needs no note.
void Provenance::after(compat::IValues results) {
  const Signature& signature = *running_.signature;
  if (running_.is_ours) {
    add_our_results(results);
  } else if (!signature.keeps_values && !(signature.may_view && is_view(results))) {
    add_results(results);
  }
  running_.arguments.clear();
  running_.generators.clear();
}

void Provenance::stop() {
  if (observing_) {
    observing_->rethrow();
    observing_.reset();
  }
}

ForwardRecord Provenance::end_forward(const std::vector<at::Tensor>& outputs) {
  stop();
  for (const at::Tensor& output : outputs) {
    record_.outputs.push_back(output.defined() ? value_of(output).digest : 0);
  }
  std::ranges::sort(record_.digests);
  for (auto& [owner, contents] : contents_) {
    if (contents.is_alive()) {
      contents.seal();
      record_.survivors.emplace(owner, std::move(contents));
    }
  }
  std::erase_if(record_.constants, [&](const ConstantOperand& constant) {
    return !record_.survivors.contains(constant.owner);
  });
  for (ConstantOperand& constant : record_.constants) {
    constant.storage = record_.survivors.at(constant.owner).storage();
  }
  contents_.clear();
  return std::move(record_);
}

// Only an output with a gradient can make one wrong.
std::optional<std::string> Provenance::end_recomputation(const std::vector<at::Tensor>& outputs) {
  stop();
  for (std::size_t i = 0; i < std::min(outputs.size(), forward_->outputs.size()); ++i) {
    if (outputs[i].defined() && outputs[i].requires_grad()) {
      if (const Value value = value_of(outputs[i]); value.digest != forward_->outputs[i]) {
        return value.cause ? *value.cause
                           : fmt::format("its result {} came about otherwise than in forward", i);
      }
    }
  }
  for (auto& [owner, contents] : forward_->survivors) {
    if (const auto later = contents_.find(owner); later != contents_.end()) {
      contents.follow(later->second);
    }
  }
  return std::nullopt;
}

}  // namespace fsdp::detail::recompute

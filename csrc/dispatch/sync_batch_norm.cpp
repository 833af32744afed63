#include "dispatch/sync_batch_norm.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/var_mean.h>

#include <utility>

#include "compat/autograd.h"
#include "compat/storage.h"
#include "engine/meeting.h"

namespace fsdp::detail {
namespace {

// Of `batch_norm`.
enum NormArgument : std::uint8_t {
  kInput,
  kWeight,
  kBias,
  kMean,
  kVar,
  kTraining,
  kMomentum,
  kEps
};

struct SyncedStorage final : compat::BorrowedStorage {
  SyncedStorage(SyncedNorm norm, at::Tensor values)
      : BorrowedStorage(values.data_ptr(), static_cast<std::int64_t>(values.nbytes()),
                        values.device()),
        norm(std::move(norm)),
        values(std::move(values)) {}

  SyncedNorm norm;
  at::Tensor values;
};

// The count, and each channel's sums of values and of squares. In double precision, the variance
// survives their subtraction.
at::Tensor own_moments(const at::Tensor& input) {
  std::vector<std::int64_t> dims{0};
  for (std::int64_t dim = 2; dim < input.dim(); ++dim) {
    dims.push_back(dim);
  }
  const std::int64_t count = input.numel() / std::max<std::int64_t>(input.size(1), 1);
  const auto [variance, narrow_mean] = count > 0 ? at::var_mean(input, dims, /*unbiased=*/false)
                                                 : std::tuple(input.sum(dims), input.sum(dims));
  const at::Tensor mean = narrow_mean.to(at::kDouble);
  return at::cat({mean.new_ones({1}), mean, mean.square().add(variance)}).mul(count);
}

// Straight after such a call of all ranks it is not asked. This rank's sample could have been taken
// for its part of that call, and only a disagreement now can show it.
bool samples_alone(const SyncedNorm& norm) {
  Engine& engine = *norm.engine;
  return !c10::GradMode::is_enabled() &&
         engine.last_sampling_norm != engine.agreement().meetings() &&
         !Meeting(engine, Proposal{.purpose = "sampling with BatchNorm '" + norm.name + "'"})
              .is_unanimous();
}

}  // namespace

void mark_running_mean(const at::Tensor& mean, SyncedNorm norm) {
  const c10::Storage storage(c10::make_intrusive<SyncedStorage>(std::move(norm), mean.clone()));
  mean.set_data(compat::tensor_over(storage, 0, mean.scalar_type(), mean.sizes(), /*keyed=*/true));
}

const SyncedNorm* find_synced_buffer(const at::TensorBase& tensor) {
  const auto* const storage =
      compat::is_keyed(tensor) && tensor.has_storage()
          ? dynamic_cast<const SyncedStorage*>(tensor.storage().unsafeGetStorageImpl())
          : nullptr;
  return storage == nullptr ? nullptr : &storage->norm;
}

std::optional<SyncedNorm> synced_norm_of(const TrappedCall& call) {
  std::optional<SyncedNorm> norm;
  for (const Operand& operand : call.operands()) {
    const Managed* const managed = operand.argument == kInput ? nullptr : operand.managed;
    if (managed != nullptr && managed->parameter().syncs_batch_norm && managed->unit->is_sliced()) {
      call.refuse(*managed,
                  "can't be synchronized, since the ranks of other slices have other channels.");
    }
    if (const SyncedNorm* const marked = find_synced_buffer(operand.tensor)) {
      norm = *marked;
    } else if (!norm && managed != nullptr && managed->parameter().syncs_batch_norm) {
      norm = {managed->engine, managed->name()};
    }
  }
  return norm && norm->engine->size() > 1 && call.arguments()[kTraining].toBool() &&
                 !samples_alone(*norm)
             ? norm
             : std::nullopt;
}

// Made of ordinary operators and one differentiable sum over the ranks, so that autograd gives the
// backward, and the backward of that for a gradient penalty.
void run_synchronized(const TrappedCall& call, const SyncedNorm& norm) {
  const std::vector<c10::IValue> arguments(call.arguments().begin(), call.arguments().end());
  const auto tensor = [&](NormArgument which) {
    return arguments[which].isTensor() ? arguments[which].toTensor() : at::Tensor();
  };
  const at::ScalarType dtype = at::toOpMathType(tensor(kInput).scalar_type());
  const at::Tensor input = tensor(kInput).to(dtype);
  const std::int64_t channels = input.size(1);
  // All ranks go on from rank 0's running statistics and momentum, which a sample of its own moves.
  const at::Tensor own = own_moments(input);
  const auto from_rank_0 = [&](NormArgument which) {
    return norm.engine->rank() == 0 && tensor(which).defined()
               ? tensor(which).detach().to(at::kDouble)
               : own.new_zeros({channels});
  };
  const at::Tensor momentum =
      own.new_full({1}, norm.engine->rank() == 0 ? arguments[kMomentum].toDouble() : 0);
  const bool samples = !c10::GradMode::is_enabled();
  const at::Tensor moments = compat::apply_linear(
      at::cat({own, from_rank_0(kMean), from_rank_0(kVar), momentum}),
      [norm, channels, samples](const at::Tensor& part, int order) {
        const at::Tensor sum = part.clone(at::MemoryFormat::Contiguous);
        Meeting(*norm.engine, fmt::format("synchronizing BatchNorm '{}' in {}{}\n{} channels",
                                          norm.name, order == 0 ? "forward" : "backward",
                                          samples ? " with gradients off" : "", channels))
            .all_reduce(sum, c10d::ReduceOp::SUM);
        return sum;
      });
  norm.engine->last_sampling_norm = samples ? norm.engine->agreement().meetings() : -1;
  const at::Tensor count = moments[0].detach();
  const at::Tensor mean = moments.narrow(0, 1, channels).div(count);
  const at::Tensor variance =
      moments.narrow(0, 1 + channels, channels).div(count).sub(mean.square()).clamp_min(0);

  at::Tensor scale = variance.add(arguments[kEps].toDouble()).rsqrt();
  scale = tensor(kWeight).defined() ? scale.mul(tensor(kWeight)) : scale;
  at::Tensor shift = mean.mul(scale).neg();
  shift = tensor(kBias).defined() ? shift.add(tensor(kBias)) : shift;

  // Through `data()`, since the stock operator doesn't count these writes either.
  const auto follow = [&](NormArgument which, const at::Tensor& value) {
    if (tensor(which).defined()) {
      const at::Tensor before =
          moments.detach().narrow(0, 1 + ((which - kMean + 2) * channels), channels);
      tensor(which).data().copy_(before.lerp(value.detach(), moments.detach()[-1]));
    }
  };
  follow(kMean, mean);
  follow(kVar, variance.detach().mul(count).div(count.sub(1).clamp_min(1)));

  std::vector<std::int64_t> along_channels(input.dim(), 1);
  along_channels[1] = channels;
  const at::Tensor output =
      input.mul(scale.to(dtype).view(along_channels)).add_(shift.to(dtype).view(along_channels));
  call.finish_with(output.to(tensor(kInput).scalar_type()));
}

}  // namespace fsdp::detail

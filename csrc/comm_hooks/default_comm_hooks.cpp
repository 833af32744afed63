#include <fsdp/default_comm_hooks.h>

namespace fsdp::default_comm_hooks {
namespace {

// Half of fp16's largest value, which leaves room for the rounding of each partial sum.
constexpr double kFp16Limit = 32752;

// Keeps the scale, and its inverse, finite in fp32.
constexpr double kMaxExponent = 120;

bool is_compressible(const at::Tensor& gradient) {
  return gradient.is_floating_point() && gradient.element_size() > 2;
}

}  // namespace

GradFuture reduce_scatter_hook(GradBucket& bucket) {
  return bucket.reduce_scatter(bucket.gradient());
}

GradFuture all_reduce_hook(GradBucket& bucket) {
  return bucket.all_reduce(bucket.gradient()).then([&bucket](const at::Tensor& sum) {
    return bucket.own_piece(sum);
  });
}

GradFuture fp16_compress_hook(GradBucket& bucket) {
  const at::Tensor& gradient = bucket.gradient();
  if (!is_compressible(gradient)) {
    return reduce_scatter_hook(bucket);
  }
  // All on the device, so the host doesn't wait. An infinity or a NaN passes through as it is.
  const auto [lowest, highest] = gradient.aminmax();
  const at::Tensor own = highest.maximum(lowest.neg()).nan_to_num(0, 0).view({1});
  const at::Tensor largest_sum =
      bucket.all_reduce_max(own).wait().to(at::kDouble).mul(bucket.world_size());
  const at::Tensor scale = largest_sum.reciprocal()
                               .mul(kFp16Limit)
                               .log2()
                               .floor()
                               .clamp(-kMaxExponent, kMaxExponent)
                               .exp2()
                               .to(gradient.scalar_type());
  return bucket.reduce_scatter(gradient.mul_(scale).to(at::kHalf))
      .then([scale](const at::Tensor& sum) { return sum.to(scale.scalar_type()).div_(scale); });
}

GradFuture bf16_compress_hook(GradBucket& bucket) {
  const at::Tensor& gradient = bucket.gradient();
  return bucket.reduce_scatter(is_compressible(gradient) ? gradient.to(at::kBFloat16) : gradient);
}

}  // namespace fsdp::default_comm_hooks

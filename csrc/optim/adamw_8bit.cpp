#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <cmath>
#include <numbers>

#include "codecs/block_codec.h"
#include "codecs/coding.h"
#include "optim/own_rows.h"
#include "param/blocks.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

constexpr std::int64_t kMomentBlock = 256;
constexpr std::int64_t kNarrowestEncodedRow = 64;

// A block's moments span orders of magnitude, so the codes are evenly spaced in a root of them.
BlockCodec first_moment_codec() {
  constexpr double kLargest = 127;
  return BlockCodec({.name = "first moment",
                     .block = kMomentBlock,
                     .to_codes =
                         [](const at::Tensor& x) {
                           const at::Tensor roots = x.abs().sqrt_().mul_(kLargest).round_();
                           return roots.copysign_(x).to(at::kChar).view(at::kByte);
                         },
                     .from_codes =
                         [](const at::Tensor& codes) {
                           const at::Tensor roots =
                               codes.view(at::kChar).to(at::kFloat).div_(kLargest);
                           return roots.mul_(roots.abs());
                         }});
}

// This moment changes by less than a code in a step, and rounding to the nearest would freeze it.
// So the threshold sweeps from 0 to 1 over the steps, and the scale has more digits. A moment above
// zero stays so, since an update is divided by its root.
BlockCodec second_moment_codec(std::int64_t step) {
  constexpr double kLargest = 255;
  const double phase = std::fmod(static_cast<double>(step) * std::numbers::phi, 1);
  return BlockCodec(
      {.name = "second moment",
       .block = kMomentBlock,
       .scale_dtype = at::kFloat,
       .to_codes =
           [phase](const at::Tensor& x) {
             const at::Tensor offsets =
                 at::arange(x.size(1), x.options()).mul_(std::numbers::sqrt2).add_(phase).frac_();
             const at::Tensor least = x.sign();
             const at::Tensor roots = x.sqrt_().sqrt_().mul_(kLargest).add_(offsets);
             return roots.clamp_min_(least).clamp_max_(kLargest).to(at::kByte);
           },
       .from_codes =
           [](const at::Tensor& codes) {
             return codes.to(at::kFloat).div_(kLargest).square_().square_();
           }});
}

bool has_encoded_moments(at::IntArrayRef sizes, at::ScalarType dtype) {
  return is_encodable(sizes, dtype) && row_width(sizes) >= kNarrowestEncodedRow;
}

// The rows of a stack are those of its matrices, so that ranks can share a matrix.
std::vector<std::int64_t> encoded_sizes(at::IntArrayRef sizes, const Codec& codec) {
  const std::size_t kept = is_wide_stack(sizes) ? 2 : 1;
  std::vector<std::int64_t> encoded = sizes.slice(0, kept).vec();
  encoded.push_back(codec.row_bytes(row_width(sizes.slice(kept - 1))));
  return encoded;
}

void update_by_moments(const at::Tensor& rows, const at::Tensor& gradient,
                       const std::array<at::Tensor, 2>& moments, std::int64_t step,
                       const optim::AdamW8bitOptions& options) {
  const auto [beta1, beta2] = options.betas();
  const auto& [first, second] = moments;
  const at::Tensor wide = gradient.to(first.scalar_type());
  first.lerp_(wide, 1 - beta1);
  second.mul_(beta2).addcmul_(wide, wide, 1 - beta2);
  const at::Tensor root =
      second.sqrt().div_(std::sqrt(1 - std::pow(beta2, step))).add_(options.eps());
  rows.mul_(1 - (options.lr() * options.weight_decay()))
      .addcdiv_(first, root, -options.lr() / (1 - std::pow(beta1, step)));
}

void update_with_codes(const OwnRows& own, const optim::AdamW8bitOptions& options) {
  const std::array codecs{first_moment_codec(), second_moment_codec(own.state->step)};
  const std::int64_t last_kept = is_wide_stack(own.parameter.sizes()) ? 1 : 0;
  if (std::ssize(own.box.sizes) > last_kept + 1) {
    fail("AdamW8bit encodes whole rows, and the ranks have parts of those of {}. Give it to AdamW.",
         own.shard->describe());
  }
  std::array<at::Tensor, 2> bytes;
  for (std::size_t which = 0; which < 2; ++which) {
    bytes.at(which) =
        own.state_rows(which, encoded_sizes(own.parameter.sizes(), codecs.at(which)), at::kByte)
            .flatten(0, last_kept);
  }
  const at::ScalarType dtype = c10::promoteTypes(own.rows.scalar_type(), at::kFloat);
  const at::Tensor all_rows = own.rows.contiguous().flatten(0, last_kept);
  const at::Tensor gradient = own.gradient.flatten(0, last_kept);
  in_row_chunks(all_rows, [&](std::int64_t first, std::int64_t count) {
    const at::Tensor rows = all_rows.narrow(0, first, count);
    std::array<at::Tensor, 2> moments;
    for (std::size_t which = 0; which < 2; ++which) {
      moments.at(which) = at::empty(rows.sizes(), rows.options().dtype(dtype));
      decode_rows(codecs.at(which), bytes.at(which).narrow(0, first, count), moments.at(which));
    }
    update_by_moments(rows, gradient.narrow(0, first, count), moments, own.state->step, options);
    for (std::size_t which = 0; which < 2; ++which) {
      encode_rows(codecs.at(which), moments.at(which), bytes.at(which).narrow(0, first, count));
    }
  });
  if (!own.rows.is_contiguous()) {  // A plain parameter may be channels-last.
    own.rows.copy_(all_rows.view(own.rows.sizes()));
  }
}

}  // namespace

std::int64_t eight_bit_state_bytes(at::IntArrayRef sizes, at::ScalarType dtype) {
  return has_encoded_moments(sizes, dtype)
             ? c10::multiply_integers(encoded_sizes(sizes, first_moment_codec())) +
                   c10::multiply_integers(encoded_sizes(sizes, second_moment_codec(0)))
             : 2 * c10::multiply_integers(sizes) * static_cast<int>(c10::elementSize(dtype));
}

void take_step(std::span<const StepEntry> entries, optim::AdamW8bitOptions options) {
  const auto is_fraction = [](double x) { return x >= 0 && x < 1; };
  if (const auto [beta1, beta2] = options.betas();
      !is_fraction(beta1) || !is_fraction(beta2) ||
      !(std::min({options.lr(), options.eps(), options.weight_decay()}) >= 0)) {
    fail("AdamW8bit needs betas from 0 to below 1, and no negative lr, eps or weight_decay");
  }
  step_own_rows(
      entries, {"AdamW8bit", options.fields()}, [&](std::span<const OwnRows> all, Meeting*) {
        for (const OwnRows& own : all) {
          if (has_encoded_moments(own.parameter.sizes(), own.parameter.scalar_type())) {
            update_with_codes(own, options);
          } else {
            update_by_moments(own.rows, own.gradient, {own.state_rows(0), own.state_rows(1)},
                              own.state->step, options);
          }
        }
      });
}

}  // namespace fsdp::detail

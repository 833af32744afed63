#include "comm/shm/collective.h"

#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "comm/shm/sum.h"
#include "compat/dispatch.h"
#include "support/align.h"
#include "support/fail.h"

namespace fsdp::shm {
namespace {

using Kind = Collective::Kind;
using Op = c10d::ReduceOp;
using Terms = std::vector<const char*>;

// Long enough that claiming it costs nothing, and short enough that nobody waits long for it.
constexpr std::int64_t kTaskBytes = 262144;

std::int64_t bytes_in(c10::ScalarType dtype) {
  return static_cast<std::int64_t>(c10::elementSize(dtype));
}

std::int64_t elements_in_share(const Collective& call, std::int64_t ranks) {
  if (call.kind == Kind::AllReduce) {
    return detail::divide_up(call.count, ranks);
  }
  return call.kind == Kind::AllGather ? call.count * ranks : call.count;
}

bool is_one_pass(const Collective& call) {
  return (call.op == Op::SUM || call.op == Op::AVG) && can_sum(call.dtype, call.output_dtype);
}

void copy_unless_there(char* to, const char* from, std::int64_t bytes) {
  if (to != from) {
    std::memcpy(to, from, bytes);
  }
}

// From the owner backwards, as the pairwise transport adds them, so both give the same bits.
Terms terms_at(std::span<const Buffers> ranks, int owner, std::int64_t offset) {
  Terms terms;
  terms.reserve(ranks.size());
  for (std::size_t distance = 0; distance < ranks.size(); ++distance) {
    terms.push_back(ranks[(owner + ranks.size() - distance) % ranks.size()].input + offset);
  }
  return terms;
}

}  // namespace

void reduce(const Collective& call, std::span<const char* const> terms, std::int64_t elements,
            char* total, std::int64_t ranks) {
  if (is_one_pass(call)) {
    const double scale = call.op == Op::AVG ? 1.0 / static_cast<double>(ranks) : 1.0;
    sum(terms, call.dtype, elements, scale,
        {.data = total, .dtype = call.output_dtype, .bypasses_cache = total != terms[0]});
    return;
  }
  const compat::PlainScope scope;
  copy_unless_there(total, terms[0], elements * bytes_in(call.dtype));
  at::Tensor result = compat::tensor_at(total, c10::kCPU, call.dtype, elements);
  for (const char* const data : terms.subspan(1)) {
    const at::Tensor term = compat::tensor_at(data, c10::kCPU, call.dtype, elements);
    if (call.op == Op::SUM) {
      result.add_(term);
    } else if (call.op == Op::MIN) {
      at::minimum_out(result, result, term);
    } else {
      at::maximum_out(result, result, term);
    }
  }
}

void Collective::check() const {
  const bool is_plain = c10::isIntegralType(dtype, /*includeBool=*/true) || can_sum(dtype, dtype);
  const bool is_simple =
      is_plain && dtype == output_dtype && (op == Op::SUM || op == Op::MIN || op == Op::MAX);
  if (!is_one_pass(*this) && !is_simple) {
    detail::fail("shared memory can't do {}", describe());
  }
}

std::string Collective::describe() const {
  constexpr std::array kNames{"an all-gather", "a reduce-scatter", "an all-reduce", "a broadcast"};
  return fmt::format("{} of {} x {} into {} (operation {}, root {})",
                     kNames.at(static_cast<std::size_t>(kind)), count, c10::toString(dtype),
                     c10::toString(output_dtype), static_cast<int>(op), root);
}

std::int64_t Collective::tasks_in_share(int ranks) const {
  return detail::divide_up(elements_in_share(*this, ranks) * bytes_in(dtype), kTaskBytes);
}

void Collective::do_task(std::span<const Buffers> ranks, int owner, std::int64_t task) const {
  const std::int64_t width = bytes_in(dtype);
  const std::int64_t share = elements_in_share(*this, std::ssize(ranks));
  std::int64_t first = task * (kTaskBytes / width);
  std::int64_t end = std::min(first + (kTaskBytes / width), share);
  char* const output = ranks[owner].output;
  if (kind == Kind::AllGather) {
    for (std::int64_t next = 0; first < end; first = next) {
      next = std::min(((first / count) + 1) * count, end);
      copy_unless_there(output + first, ranks[first / count].input + (first % count), next - first);
    }
  } else if (kind == Kind::Broadcast) {
    copy_unless_there(output + first, ranks[root].input + first, end - first);
  } else if (kind == Kind::ReduceScatter) {
    reduce(*this, terms_at(ranks, owner, ((owner * count) + first) * width), end - first,
           output + (first * bytes_in(output_dtype)), std::ssize(ranks));
  } else {
    first = std::min(first + (owner * share), count);
    end = std::min(end + (owner * share), count);
    char* const total = output + (first * width);
    reduce(*this, terms_at(ranks, owner, first * width), end - first, total, std::ssize(ranks));
    for (const Buffers& rank : ranks) {
      copy_unless_there(rank.output + (first * width), total, (end - first) * width);
    }
  }
}

}  // namespace fsdp::shm

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>
#include <fsdp/differentiable.h>

#include <algorithm>
#include <memory>
#include <numeric>

#include "api/device_mesh.h"
#include "codecs/coding.h"
#include "compat/autograd.h"
#include "dispatch/shard_ops/whole.h"
#include "engine/meeting.h"
#include "support/fail.h"

namespace fsdp::differentiable {
namespace {

using detail::Meeting;
using detail::Message;
using detail::Transport;

// Takes a contiguous tensor on the world's device, which it must leave as it is.
using Exchange = std::function<at::Tensor(Meeting&, Transport&, const at::Tensor&)>;

// A meeting must find a plain tensor, since it turns off the trap.
at::Tensor plain_on(c10::Device device, const at::Tensor& tensor) {
  const at::Tensor values = tensor.detach();
  if (detail::find_sharded(values) != nullptr) {
    return detail::whole_copy(values, "a collective").to(device).contiguous();
  }
  return (compat::is_keyed(values) ? values.clone() : values).to(device).contiguous();
}

// One collective's forward, from its meeting on. Each rank says there whether it needs a gradient,
// and what the ranks of its group must have alike. Any further words come first.
class Forward {
 public:
  Forward(const std::string& name, const at::Tensor& input, const DeviceMesh& mesh,
          at::IntArrayRef common_sizes, Message words = {})
      : name_(fmt::format("differentiable::{} along {}", name, detail::describe_mesh(mesh))),
        engine_(mesh.world().engine()),
        grid_(detail::grid_of(mesh)),
        input_(input),
        values_(plain_on(engine_->device(), input)) {
    if (grid_.size() < engine_->size() && !engine_->context().groups().can_make_groups()) {
      detail::fail_on(engine_->rank(), "{} needs InitOptions::make_subgroup", name_);
    }
    const auto flag = std::ssize(words);
    words.push_back(c10::GradMode::is_enabled() && input.requires_grad() ? 1 : 0);
    words.push_back(static_cast<std::int64_t>(input.scalar_type()));
    words.insert(words.end(), common_sizes.begin(), common_sizes.end());
    meeting_ = std::make_unique<Meeting>(*engine_, "calling " + name_, words);
    number_ = engine_->agreement().meetings();
    const auto outline_of = [&](int rank) {
      const Message& all = meeting_->payloads()[rank];
      return fmt::format("{}[{}]", c10::toString(static_cast<at::ScalarType>(all[flag + 1])),
                         fmt::join(all.begin() + flag + 2, all.end(), ", "));
    };
    for (int rank = 0; rank < std::ssize(meeting_->payloads().all()); ++rank) {
      const Message& own = meeting_->payloads()[rank];
      const Message& first = meeting_->payloads()[grid_.rank_at(rank, 0)];
      is_recorded_ |= own[flag] == 1;
      if (!std::equal(own.begin() + flag + 1, own.end(), first.begin() + flag + 1, first.end())) {
        detail::fail_on(engine_->rank(), "in {}, rank {} has {} where rank {} has {}", name_, rank,
                        outline_of(rank), grid_.rank_at(rank, 0),
                        outline_of(grid_.rank_at(rank, 0)));
      }
    }
  }

  [[nodiscard]] const Message& words_of(int index) const {
    return meeting_->payloads()[grid_.rank_at(engine_->rank(), index)];
  }

  at::Tensor finish(const Exchange& map, const Exchange& transpose) {
    const auto result = std::make_shared<at::Tensor>(
        map(*meeting_, meeting_->along(grid_), values_).to(input_.device()));
    meeting_.reset();
    if (!is_recorded_) {
      return *result;
    }
    // The others will need this rank in their backward, even if it wants no gradient itself.
    return compat::apply_linear(
        input_.requires_grad() ? input_ : input_.detach().requires_grad_(),
        [result, map, transpose, engine = engine_, grid = grid_,
         purpose = fmt::format("the backward of {}\nthe call number {}", name_, number_)](
            const at::Tensor& tensor, int order) {
          if (order == 0) {
            return std::move(*result);
          }
          // The gradient may reach parameters only on other ranks, which then reduce it with this
          // one.
          if (compat::accumulates_everywhere()) {
            engine->backward().begin();
          }
          const at::Tensor values = plain_on(engine->device(), tensor);
          Meeting meeting(*engine, fmt::format("running {}\nderivative {}", purpose, order));
          return (order % 2 == 1 ? transpose : map)(meeting, meeting.along(grid), values)
              .to(tensor.device());
        });
  }

 private:
  std::string name_;
  std::shared_ptr<detail::Engine> engine_;
  detail::Grid grid_;
  at::Tensor input_;
  at::Tensor values_;
  std::unique_ptr<Meeting> meeting_;
  std::int64_t number_ = 0;
  bool is_recorded_ = false;
};

void require_dense(const at::Tensor& tensor, const DeviceMesh& mesh, const char* caller) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) {
    detail::fail_on(mesh.world().rank(), "{} needs a dense tensor", caller);
  }
}

at::Tensor sum_over_ranks(Meeting& meeting, Transport& ranks, const at::Tensor& tensor) {
  at::Tensor sum = tensor.clone();
  meeting.all_reduce(ranks, sum, c10d::ReduceOp::SUM);
  return sum;
}

// The result is no view, so that the program may change it in place.
Exchange gathering(std::int64_t dim) {
  return [dim](Meeting& meeting, Transport& ranks, const at::Tensor& piece) {
    std::vector<std::int64_t> sizes = piece.sizes().vec();
    sizes[dim] *= ranks.size();
    at::Tensor whole = piece.new_empty(sizes);
    const at::Tensor by_rank =
        whole.unflatten(dim, {ranks.size(), piece.size(dim)}).movedim(dim, 0);
    const at::Tensor full = by_rank.is_contiguous() ? by_rank : piece.new_empty(by_rank.sizes());
    if (piece.numel() > 0) {
      meeting.all_gather(ranks, {full.view({-1})}, {piece.view({-1})});
      by_rank.copy_(full);
    }
    return whole;
  };
}

Exchange scattering(std::int64_t dim) {
  return [dim](Meeting& meeting, Transport& ranks, const at::Tensor& whole) {
    const at::Tensor full = whole.unflatten(dim, {ranks.size(), whole.size(dim) / ranks.size()})
                                .movedim(dim, 0)
                                .contiguous();
    at::Tensor piece = full.new_empty(full.sizes().slice(1));
    if (piece.numel() > 0) {
      meeting.reduce_scatter(ranks, piece.view({-1}), full.view({-1}));
    }
    return piece;
  };
}

Exchange shuffling(const Message& sent, const Message& received) {
  return [sent, received](Meeting& meeting, Transport& ranks, const at::Tensor& tensor) {
    std::vector<std::int64_t> sizes = tensor.sizes().vec();
    sizes[0] = std::reduce(received.begin(), received.end());
    at::Tensor result = tensor.new_empty(sizes);
    const auto in_bytes = [&](Message rows) {
      for (std::int64_t& count : rows) {
        count *= detail::row_width(sizes) * tensor.element_size();
      }
      return rows;
    };
    const auto bytes_of = [](const at::Tensor& each) {
      return each.numel() > 0 ? each.as_strided({each.numel()}, {1}).view(at::kByte)
                              : each.new_empty({0}, at::kByte);
    };
    detail::Pending pending = meeting.start_all_to_all(ranks, bytes_of(result), in_bytes(received),
                                                       bytes_of(tensor), in_bytes(sent));
    meeting.wait(pending);
    return result;
  };
}

}  // namespace

at::Tensor all_reduce(const at::Tensor& tensor, const DeviceMesh& mesh) {
  require_dense(tensor, mesh, "all_reduce");
  return mesh.size() == 1 ? tensor.clone()
                          : Forward("all_reduce", tensor, mesh, tensor.sizes())
                                .finish(&sum_over_ranks, &sum_over_ranks);
}

at::Tensor all_gather(const at::Tensor& tensor, const DeviceMesh& mesh, std::int64_t dim) {
  require_dense(tensor, mesh, "all_gather");
  dim = detail::checked_dim(tensor, dim, mesh, "all_gather", /*is_split=*/false);
  return mesh.size() == 1
             ? tensor.clone()
             : Forward(fmt::format("all_gather of dim {}", dim), tensor, mesh, tensor.sizes())
                   .finish(gathering(dim), scattering(dim));
}

at::Tensor reduce_scatter(const at::Tensor& tensor, const DeviceMesh& mesh, std::int64_t dim) {
  require_dense(tensor, mesh, "reduce_scatter");
  dim = detail::checked_dim(tensor, dim, mesh, "reduce_scatter", /*is_split=*/true);
  return mesh.size() == 1
             ? tensor.clone()
             : Forward(fmt::format("reduce_scatter of dim {}", dim), tensor, mesh, tensor.sizes())
                   .finish(scattering(dim), gathering(dim));
}

Received all_to_all(const at::Tensor& tensor, at::IntArrayRef rows, const DeviceMesh& mesh) {
  require_dense(tensor, mesh, "all_to_all");
  if (tensor.dim() == 0 || std::ssize(rows) != mesh.size() || std::ranges::min(rows) < 0 ||
      std::reduce(rows.begin(), rows.end()) != tensor.size(0)) {
    detail::fail_on(
        mesh.world().rank(),
        "all_to_all can't split shape {} into parts of {} rows for the {} ranks along {}",
        c10::str(tensor.sizes()), c10::str(rows), mesh.size(), detail::names_of(mesh));
  }
  if (mesh.size() == 1) {
    return {tensor.clone(), rows.vec()};
  }
  Forward forward("all_to_all", tensor, mesh, tensor.sizes().slice(1), rows.vec());
  Message received(rows.size());
  for (int index = 0, own = mesh.rank(); index < std::ssize(rows); ++index) {
    received[index] = forward.words_of(index)[own];
  }
  return {forward.finish(shuffling(rows.vec(), received), shuffling(received, rows.vec())),
          received};
}

}  // namespace fsdp::differentiable

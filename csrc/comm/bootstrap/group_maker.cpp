#include "comm/bootstrap/group_maker.h"

#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <numeric>

#include "comm/bootstrap/broken_pipe.h"
#include "comm/bootstrap/shared_memory.h"
#include "comm/health/address.h"
#include "compat/gpus.h"
#include "support/hash.h"

namespace fsdp::detail {

GroupMaker::GroupMaker(Job job, const std::function<Store()>& open_store) : job_(std::move(job)) {
  if (job_.size > 1) {
    survive_broken_sockets();
  }
  const auto result = std::make_shared<Rendezvous>();
  const Deadline end = deadline();
  within(end, job_.store_server, [result, open_store, end, job = job_] {
    *result = rendezvous(c10::make_intrusive<c10d::PrefixStore>(job.name, open_store()), job.rank,
                         job.size, end);
  });
  store_ = result->store;
  address_ = result->single_host ? kLoopback : outward_address(job_.store_host);
}

Deadline GroupMaker::deadline() const {
  return std::chrono::steady_clock::now() + job_.timeout;
}

Backend GroupMaker::make(bool nccl, const std::vector<int>& ranks) const {
  // NCCL's watchdog ends the process, so our own message must come first.
  constexpr std::chrono::seconds kNcclMargin(10);
  std::string name =
      fmt::format("{}/{}-{:x}", job_.name, nccl ? "nccl" : "gloo", stable_hash(ranks));
  name += fmt::format("-{}", (*made_)[name]++);
  const compat::GroupSpec spec{
      .store = c10::make_intrusive<c10d::PrefixStore>(name, store_),
      .name = name,
      .rank = static_cast<int>(std::ranges::find(ranks, job_.rank) - ranks.begin()),
      .size = static_cast<int>(ranks.size()),
      .timeout = nccl ? job_.timeout + kNcclMargin : job_.timeout};
  if (nccl) {
    return compat::gpus().create_nccl(spec, job_.device);
  }
  const auto group = std::make_shared<Backend>();
  within(deadline(), job_.store_server,
         [group, spec, address = address_] { *group = compat::create_gloo(spec, address); });
  return std::move(*group);
}

Backend GroupMaker::make_for_all(bool nccl) const {
  std::vector<int> all(job_.size);
  std::iota(all.begin(), all.end(), 0);
  return make(nccl, all);
}

Backend GroupMaker::fastest_beside(const Backend& gloo) const {
  return job_.device.is_cpu() ? share_memory(gloo, job_.choice, job_.timeout) : gloo;
}

std::function<Backend(const std::vector<int>&)> GroupMaker::subgroups_like(
    const Backend& world) const {
  const bool nccl = traits_of(world).runs_on_device;
  return [maker = *this, nccl,
          shares = traits_of(world).shares_memory](const std::vector<int>& ranks) {
    const Backend group = maker.make(nccl, ranks);
    return shares ? maker.fastest_beside(group) : group;
  };
}

}  // namespace fsdp::detail

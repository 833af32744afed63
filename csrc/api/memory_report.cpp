#include "api/memory_report.h"

#include <fmt/format.h>

#include <ostream>
#include <ranges>
#include <unordered_set>

#include "engine/engine.h"
#include "module/sharded_parameters.h"
#include "param/rows.h"
#include "state/optim/adapters.h"

namespace fsdp {
namespace {

void print_columns(std::ostream& stream,
                   const std::vector<std::pair<const char*, MemoryUse>>& columns) {
  constexpr double kMebibyte = 1024.0 * 1024.0;
  stream << fmt::format("{:<10}", "MiB a rank");
  for (const auto& column : columns) {
    stream << fmt::format("{:>12}", column.first);
  }
  for (const auto& [name, kind] :
       {std::pair("shards", &MemoryUse::shards), std::pair("gradients", &MemoryUse::gradients),
        std::pair("optimizer", &MemoryUse::optimizer), std::pair("gathered", &MemoryUse::gathered),
        std::pair("pool", &MemoryUse::pool), std::pair("total", &MemoryUse::total),
        std::pair("offloaded", &MemoryUse::offloaded)}) {
    stream << fmt::format("\n{:<10}", name);
    for (const auto& column : columns) {
      stream << fmt::format("{:>12.1f}", static_cast<double>(column.second.*kind) / kMebibyte);
    }
  }
  stream << '\n';
}

}  // namespace

MemoryReport detail::report_memory(const torch::nn::Module& module, const StateTensors& state) {
  const ShardedParameters parameters = sharded_parameters(module, "memory_report", Intent::Load);
  MemoryReport report = parameters.engine->memory_report();
  std::unordered_set<const void*> seen;
  const auto add = [&](std::int64_t MemoryUse::* kind, const at::Tensor& tensor, bool offloaded) {
    if (tensor.has_storage() && seen.insert(tensor.unsafeGetTensorImpl()).second) {
      const auto bytes = static_cast<std::int64_t>(rows_of(tensor).nbytes());
      for (MemoryUse* const use : {&report.current, &report.peak}) {
        use->*kind += bytes;
        use->total += bytes;
        use->offloaded += offloaded ? bytes : 0;
      }
    }
  };
  for (const auto& [tensor, managed] : parameters.entries) {
    if (managed == nullptr) {
      add(&MemoryUse::shards, tensor, false);
    }
  }
  for (const auto& [parameter, tensor] : state) {
    const Managed* const managed = find_sharded(parameter);
    add(&MemoryUse::optimizer, tensor, managed != nullptr && managed->unit->is_offloaded());
  }
  return report;
}

MemoryReport memory_report(
    ModuleRef module,
    const std::vector<std::reference_wrapper<torch::optim::Optimizer>>& optimizers) {
  detail::StateTensors state;
  for (torch::optim::Optimizer& optimizer : optimizers) {
    const detail::OptimizerAdapter adapter = detail::adapter_for(optimizer);
    const auto take = [&](const at::Tensor& parameter) {
      const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
      for (const auto& [name, field] :
           found == optimizer.state().end() ? Fields() : adapter.state(*found->second)) {
        if (const auto* const tensor = std::get_if<at::Tensor*>(&field);
            tensor && (*tensor)->defined()) {
          state.emplace_back(parameter, **tensor);
        }
      }
    };
    for (const auto& group : optimizer.param_groups()) {
      std::ranges::for_each(group.params(), take);
    }
  }
  return detail::report_memory(*module, state);
}

MemoryReport memory_report(ModuleRef module, torch::optim::Optimizer& optimizer) {
  return memory_report(module, std::vector{std::ref(optimizer)});
}

std::ostream& operator<<(std::ostream& stream, const MemoryUse& use) {
  print_columns(stream, {{"", use}});
  return stream;
}

std::ostream& operator<<(std::ostream& stream, const MemoryReport& report) {
  print_columns(stream, {{"current", report.current}, {"peak", report.peak}});
  return stream;
}

}  // namespace fsdp

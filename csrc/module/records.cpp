#include "module/records.h"

#include <fmt/format.h>
#include <fsdp/annotations.h>

#include <unordered_map>

#include "param/unit.h"

namespace fsdp::detail {
namespace {

constexpr std::string_view kRecordMark = "_fsdp_record_";

// Nothing tells us that a module has gone. So the table watches something that goes with it: its
// owner's count, or for a module on the stack, its parameters.
struct Entry {
  std::shared_ptr<ModuleRecord> record;
  std::function<bool()> is_gone;
};

struct Table {
  std::mutex mutex;
  std::unordered_map<std::string, Entry> entries;
  std::uint64_t next = 0;
  std::size_t sweep_at = 0;
};

Table& table() {
  static auto* const instance = new Table;  // A model with static lifetime may outlive a static.
  return *instance;
}

std::function<bool()> watch(torch::nn::Module& module) {
  if (auto owner = module.weak_from_this(); !owner.expired()) {
    return [owner = std::move(owner)] { return owner.expired(); };
  }
  std::vector<WeakTensor> parameters;
  for (const at::Tensor& parameter : module.parameters()) {
    parameters.emplace_back(parameter);
  }
  return [parameters = std::move(parameters)] {
    return !parameters.empty() &&
           std::ranges::none_of(parameters, [](const WeakTensor& p) { return p.lock().defined(); });
  };
}

}  // namespace

std::shared_ptr<ModuleRecord> find_record(const torch::nn::Module& module) {
  for (const auto& [mark, unused] : annotations::mark_index(module)) {
    if (mark.starts_with(kRecordMark)) {
      const std::scoped_lock lock(table().mutex);
      if (const auto found = table().entries.find(mark); found != table().entries.end()) {
        return found->second.record;
      }
    }
  }
  return nullptr;
}

std::shared_ptr<ModuleRecord> make_record(torch::nn::Module& module) {
  if (auto record = find_record(module)) {
    return record;
  }
  Table& all = table();
  std::vector<Entry> swept;  // Freed outside the lock, since a hook may own a model.
  const std::scoped_lock lock(all.mutex);
  if (all.entries.size() >= all.sweep_at) {
    for (auto entry = all.entries.begin(); entry != all.entries.end();) {
      const auto current = entry++;
      if (current->second.is_gone()) {
        swept.push_back(std::move(all.entries.extract(current).mapped()));
      }
    }
    all.sweep_at = 2 * all.entries.size();
  }
  const std::string mark = fmt::format("{}{}", kRecordMark, all.next++);
  annotations::set_mark(module, mark);
  return (all.entries[mark] = {std::make_shared<ModuleRecord>(), watch(module)}).record;
}

std::string describe_module(const torch::nn::Module& module, const std::string& path) {
  return path.empty() ? module.name() : fmt::format("'{}' ({})", path, module.name());
}

std::string join_path(const std::string& path, const std::string& name) {
  return path.empty() ? name : path + "." + name;
}

}  // namespace fsdp::detail

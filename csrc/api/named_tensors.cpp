#include <fsdp/fully_shard.h>
#include <fsdp/named_tensors.h>

#include <map>

#include "compat/module.h"
#include "support/fail.h"

namespace fsdp {

ShardedTensors fully_shard(const NamedTensors& tensors, const ShardOptions& options) {
  if (tensors.is_empty()) {
    detail::fail("fully_shard was given no tensors");
  }
  const auto make_module = [] { return std::make_shared<torch::nn::Module>("Tensors"); };
  std::map<std::string, std::shared_ptr<torch::nn::Module>> by_prefix{{"", make_module()}};
  std::vector<std::pair<torch::nn::Module*, std::string>> places;
  for (const auto& entry : tensors) {
    const std::string& name = entry.key();
    if (!entry->defined() || ("." + name + ".").find("..") != std::string::npos) {
      detail::fail("can't shard tensor '{}': {}", name,
                   entry->defined() ? "a part of its name is empty" : "it is undefined");
    }
    torch::nn::Module* parent = by_prefix[""].get();
    std::size_t start = 0;
    for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', start)) {
      auto& child = by_prefix[name.substr(0, dot)];
      child =
          child ? child : parent->register_module(name.substr(start, dot - start), make_module());
      parent = child.get();
      start = dot + 1;
    }
    // `register_parameter` would set `requires_grad`.
    compat::parameter_table(*parent).insert(name.substr(start), entry.value());
    places.emplace_back(parent, name.substr(start));
  }

  ShardedTensors result{fully_shard(by_prefix[""], options), NamedTensors("Tensor"), by_prefix[""]};
  for (std::size_t i = 0; i < places.size(); ++i) {
    result.shards.insert(tensors[i].key(),
                         compat::parameter_table(*places[i].first)[places[i].second]);
  }
  return result;
}

}  // namespace fsdp

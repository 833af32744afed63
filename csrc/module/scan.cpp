#include "module/scan.h"

#include <fmt/ranges.h>
#include <fsdp/annotations.h>
#include <torch/nn/modules/container/parameterdict.h>
#include <torch/nn/modules/container/parameterlist.h>

#include <algorithm>
#include <bit>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "compat/autograd.h"
#include "compat/module.h"
#include "module/records.h"
#include "support/fail.h"
#include "tape/tape.h"

namespace fsdp::detail {
namespace {

using Found = ModuleScan::Found;

const char* obstacle(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.is_quantized() || tensor.is_nested()) {
    return "it is not a dense tensor";
  }

  if (const Slice* const slice = find_slice(tensor);
      slice != nullptr && slice->along.size() > 1 &&
      (tensor.sizes() != slice->sizes ||
       slice->version.value_or(tensor._version()) != tensor._version())) {
    return "it is a slice, and has been loaded or initialized as if it were the whole. Do that "
           "after fully_shard, on the entries of parameters()";
  }
  if (tensor.is_inference()) {
    return "it was made in inference mode";
  }
  if (!tensor.is_leaf()) {
    return "it is the result of an operator that autograd recorded. Register it detached";
  }
  if (tensor.grad().defined()) {
    return "it has a gradient already. Call zero_grad() first";
  }
  if (compat::gradient_hook(tensor) != nullptr && find_slice(tensor) == nullptr) {
    return "it has a post-accumulate hook, which would see unreduced gradients";
  }
  return nullptr;
}

// Two tensors over the same elements train as one, which separate shards would not.
void check_disjoint(const std::vector<Found>& parameters, int rank) {
  // The first is null for real memory, and else a storage that has none.
  std::vector<std::tuple<const void*, std::uintptr_t, std::uintptr_t, const Found*>> spans;
  for (const Found& found : parameters) {
    const at::Tensor& tensor = found.tensor();
    if (tensor.numel() > 0) {
      std::int64_t last = 0;
      for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
        last += (tensor.size(dim) - 1) * tensor.stride(dim);
      }
      const bool has_memory = !tensor.is_meta() && !Tape::is_withheld(tensor);
      // This read also throws for an alias of a parameter that an earlier call took.
      const auto begin = has_memory ? std::bit_cast<std::uintptr_t>(tensor.const_data_ptr())
                                    : tensor.storage_offset() * tensor.element_size();
      spans.emplace_back(has_memory ? nullptr : tensor.storage().unsafeGetStorageImpl(), begin,
                         begin + ((last + 1) * tensor.element_size()), &found);
    }
  }
  std::ranges::sort(spans);
  for (std::size_t i = 1; i < spans.size(); ++i) {
    if (std::get<0>(spans[i]) == std::get<0>(spans[i - 1]) &&
        std::get<1>(spans[i]) < std::get<2>(spans[i - 1])) {
      fail_on(rank,
              "parameters '{}' and '{}' are two tensors over the same memory. To tie them, use one "
              "tensor in both places, as in {}.",
              std::get<3>(spans[i - 1])->name, std::get<3>(spans[i])->name,
              by_language("head->weight = embedding->weight", "head.weight = embedding.weight"));
    }
  }
}

void walk(torch::nn::Module& module, const std::string& path, Ignored& skip,
          const std::function<void(torch::nn::Module&, const std::string&)>& visit) {
  if (!skip.insert(&module).second || annotations::has_mark(module, kIgnoredModule)) {
    return;
  }
  for (const auto& child : module.named_children()) {
    walk(*child.value(), join_path(path, child.key()), skip, visit);
  }
  visit(module, path);
}

// Lists the distinct parameters and buffers.
struct Collector {
  void operator()(torch::nn::Module& module, const std::string& path) {
    const bool has_members = module.as<ModuleWithoutMembers>() == nullptr;
    for (auto& entry : compat::parameter_table(module)) {
      if (entry->defined() && !skip.contains(entry->unsafeGetTensorImpl()) && !is_ignored(*entry)) {
        add(entry.value(), join_path(path, entry.key())).has_member = has_members;
        if (find_slice(*entry) != nullptr && (module.as<torch::nn::ParameterListImpl>() ||
                                              module.as<torch::nn::ParameterDictImpl>())) {
          fail_on(rank,
                  "slice '{}' is in a {}, whose entries become the whole. Register it with a "
                  "module that keeps it in a member.",
                  join_path(path, entry.key()), module.name());
        }
      }
    }
    for (const auto& buffer : module.named_buffers(/*recurse=*/false)) {
      if (buffer->defined() && find_slice(*buffer) != nullptr) {
        fail_on(rank, "buffer '{}' is declared a slice, which only a parameter can be",
                join_path(path, buffer.key()));
      }
      if (skip.insert(buffer->unsafeGetTensorImpl()).second) {
        result->buffers.push_back(buffer.value());
        result->description += describe_tensor("buffer", join_path(path, buffer.key()),
                                               buffer->scalar_type(), buffer->sizes());
        result->description += buffer->is_meta() ? ", on the meta device" : "";
      }
    }
  }

  Found& add(at::Tensor& entry, const std::string& name) {
    const auto [position, first] =
        positions.emplace(entry.unsafeGetTensorImpl(), parameters.size());
    Found& found = first ? parameters.emplace_back() : parameters[position->second];
    if (first) {
      found.name = name;
    } else {
      result->description += fmt::format("\n'{}' tied to '{}'", name, found.name);
    }
    found.entries.push_back(&entry);
    return found;
  }

  ModuleScan* result;
  Ignored skip;
  int rank;
  std::vector<Found> parameters{};
  std::unordered_map<const c10::TensorImpl*, std::size_t> positions{};
};

void check_cut(const Found& found, const UnitOptions& options, int rank) {
  const Outline outline = found.outline(options);
  const std::int64_t dim = outline.shard_dim;
  const at::IntArrayRef sizes = found.tensor().sizes();
  if (dim != 0 && (dim < 0 || dim >= std::ssize(sizes) || options.precision.has_codec() ||
                   sizes[dim] % options.mesh.shards.size() != 0)) {
    fail_on(rank,
            "can't shard parameter '{}' of shape {} along dim {}. Any dimension but 0 must be a "
            "multiple of the {} shards, and the unit must have no codec.",
            found.name, c10::str(sizes), dim, options.mesh.shards.size());
  }
  if (outline.decoded && outline.slice_dim != 0) {
    fail_on(rank, "a frozen_codec encodes whole rows, and '{}' is a slice of dim {}", found.name,
            outline.slice_dim);
  }
}

}  // namespace

Outline ModuleScan::Found::outline(const UnitOptions& options) const {
  Outline outline = Outline{tensor().sizes().vec(), tensor().scalar_type()}.stored_under(
      options.precision, !tensor().requires_grad());
  const Slice* const slice = find_slice(tensor());
  outline.slice_dim = slice != nullptr && slice->along.size() > 1 ? slice->dim : 0;
  outline.shard_dim = options.shard_dim ? options.shard_dim(tensor()) : 0;
  return outline;
}

std::vector<UnitSpec> split_into_units(const std::vector<Found>& parameters,
                                       const UnitOptions& options, int rank) {
  std::vector<UnitSpec> units{{{}, options}};
  for (const Found& found : parameters) {
    const Slice* const slice = find_slice(found.tensor());
    const Grid along = slice != nullptr ? slice->along : Grid();
    auto unit = std::ranges::find_if(
        units, [&](const UnitSpec& each) { return each.options.mesh.slices == along; });
    if (slice != nullptr && unit == units.end()) {
      const std::optional<MeshShape> mesh = options.mesh.sliced(along);
      if (!mesh) {
        fail_on(rank,
                "parameter '{}' is a slice along {}, of {} ranks, which doesn't fit {} ranks "
                "that are sharded in groups of {}",
                found.name, slice->axes, along.describe(), options.mesh.ranks(),
                options.mesh.shards.describe());
      }
      unit = units.insert(unit, {{}, options, " along " + slice->axes});
      unit->options.mesh = *mesh;
    }
    check_cut(found, unit->options, rank);
    unit->parameters.push_back(found);
  }
  std::erase_if(units, [](const UnitSpec& unit) { return unit.parameters.empty(); });
  return units;
}

void for_each_module(const Roots& roots, const Ignored& ignored,
                     const std::function<void(torch::nn::Module&, const std::string&)>& visit) {
  Ignored skip = ignored;
  for (const Root& root : roots) {
    walk(*root.module, root.path, skip, visit);
  }
}

ModuleScan scan_modules(const Roots& roots, const Ignored& ignored, int rank) {
  ModuleScan result;
  Collector collector{.result = &result, .skip = ignored, .rank = rank};
  for_each_module(roots, ignored, std::ref(collector));
  for (Found& found : collector.parameters) {
    const at::Tensor& tensor = found.tensor();
    if (const Managed* const managed = find_parameter(tensor)) {
      const Parameter& parameter = managed->parameter();
      if (!tensor.is_same(parameter.shard.lock()) && !tensor.is_same(parameter.handle.lock())) {
        fail_on(
            rank,
            "parameter '{}' is another tensor over the memory of '{}', which is sharded. To tie "
            "them, use one tensor in both places.",
            found.name, managed->name());
      }
      result.taken.push_back(std::move(found));
      continue;
    }
    if (const char* const reason = obstacle(tensor)) {
      fail_on(rank, "can't shard parameter '{}': {}.", found.name, reason);
    }
    result.description +=
        describe_tensor("parameter", found.name, tensor.scalar_type(), tensor.sizes());
    result.description += tensor.requires_grad() ? "" : ", frozen";
    result.description += tensor.is_meta() ? ", on the meta device" : "";
    result.description += Tape::recipe_of(tensor) ? ", deferred" : "";
    if (const Slice* const slice = find_slice(tensor)) {
      result.description += fmt::format(", a slice of dim {} along {}", slice->dim, slice->axes);
    }
    result.fresh.push_back(std::move(found));
  }
  check_disjoint(result.fresh, rank);
  return result;
}

}  // namespace fsdp::detail

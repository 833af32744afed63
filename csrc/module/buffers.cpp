#include "module/buffers.h"

#include <fsdp/annotations.h>

#include <algorithm>

#include "engine/meeting.h"
#include "module/records.h"
#include "param/digest.h"
#include "support/fail.h"

namespace fsdp::detail {
namespace {

// Adds the grids along which the module's own parameters are sliced, each once.
void add_slice_grids(const torch::nn::Module& module, std::vector<Grid>& grids) {
  for (const at::Tensor& parameter : module.parameters(/*recurse=*/false)) {
    const Slice* const slice = find_slice(parameter);
    const Managed* const managed = find_parameter(parameter);
    const Grid taken = managed != nullptr ? managed->unit->groups().mesh.slices : Grid();
    if (const Grid& grid = slice != nullptr ? slice->along : taken;
        grid.size() > 1 && std::ranges::count(grids, grid) == 0) {
      grids.push_back(grid);
    }
  }
}

}  // namespace

void require_common_buffers(Engine& engine, const Roots& roots, const Ignored& ignored) {
  std::vector<Grid> grids;
  std::vector<std::pair<std::string, at::Tensor>> buffers;
  for_each_module(roots, ignored, [&](torch::nn::Module& module, const std::string& path) {
    add_slice_grids(module, grids);
    for (const auto& buffer : module.named_buffers(/*recurse=*/false)) {
      if (!annotations::is_managed(module) && !buffer->is_meta()) {
        buffers.emplace_back(join_path(path, buffer.key()), buffer.value());
      }
    }
  });
  if (grids.empty() || buffers.empty()) {
    return;
  }
  Message digests;
  for (const auto& [name, buffer] : buffers) {
    digests.push_back(static_cast<std::int64_t>(digest_of(buffer.to_dense())));
  }
  const Meeting meeting(engine, "comparing the buffers beside slices", digests);
  for (const Grid& grid : grids) {
    for (const int rank : grid.group_of(0)) {
      const auto differs =
          std::ranges::mismatch(meeting.payloads()[0], meeting.payloads()[rank]).in1;
      if (differs != meeting.payloads()[0].end()) {
        fail_on(
            engine.rank(),
            "buffer '{}' differs between ranks 0 and {}, which have different slices, but a "
            "model has only one copy of a buffer. Register the whole, and take this rank's part "
            "in forward.",
            buffers[differs - meeting.payloads()[0].begin()].first, rank);
      }
    }
  }
}

}  // namespace fsdp::detail

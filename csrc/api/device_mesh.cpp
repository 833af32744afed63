#include "api/device_mesh.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "compat/autograd.h"
#include "engine/meeting.h"
#include "support/fail.h"

namespace fsdp {
namespace detail {

Grid grid_of(const DeviceMesh& mesh) {
  Grid grid;
  for (std::size_t i = 0; i < mesh.axes().size(); ++i) {
    grid = grid.with(Grid(mesh.axes()[i].size, mesh.strides()[i])).value_or(Grid());
  }
  return grid;
}

std::string names_of(const DeviceMesh& mesh) {
  return fmt::format("'{}'",
                     fmt::join(std::views::transform(mesh.axes(), &MeshAxis::name), "' and '"));
}

std::string describe_mesh(const DeviceMesh& mesh) {
  return fmt::format("{}, of {} ranks", names_of(mesh), grid_of(mesh).describe());
}

std::int64_t checked_dim(const at::Tensor& tensor, std::int64_t dim, const DeviceMesh& mesh,
                         const char* caller, bool is_split) {
  if (!tensor.defined() || dim < -tensor.dim() || dim >= tensor.dim()) {
    fail_on(mesh.world().rank(), "{} needs a tensor that has a dim {}", caller, dim);
  }
  if (is_split && tensor.size(dim) % mesh.size() != 0) {
    fail_on(mesh.world().rank(), "{} can't split dim {} of shape {} among the {} ranks along {}",
            caller, dim, c10::str(tensor.sizes()), mesh.size(), names_of(mesh));
  }
  return dim < 0 ? dim + tensor.dim() : dim;
}

}  // namespace detail

namespace {

detail::Slice slice_for(const at::Tensor& parameter, const DeviceMesh& mesh, std::int64_t dim) {
  return {.along = detail::grid_of(mesh),
          .dim = dim,
          .axes = detail::names_of(mesh),
          .engine = mesh.world().engine().get(),
          .sizes = parameter.sizes().vec()};
}

}  // namespace

DeviceMesh::DeviceMesh(std::vector<MeshAxis> axes, const World& world)
    : world_(world), axes_(std::move(axes)), strides_(axes_.size()) {
  std::string purpose = "making a DeviceMesh";
  for (const MeshAxis& axis : axes_) {
    purpose += fmt::format("\nthe axis '{}' of size {}", axis.name, axis.size);
  }
  const detail::Meeting agreed(*world.engine(), purpose);

  int left = world.size();
  const auto open = std::ranges::find(axes_, -1, &MeshAxis::size);
  for (auto axis = axes_.begin(); axis != axes_.end(); ++axis) {
    if (std::ranges::count(axes_, axis->name, &MeshAxis::name) > 1) {
      detail::fail_on(world.rank(), "the mesh has two axes named '{}'", axis->name);
    }
    if (axis != open && (axis->size < 1 || left % axis->size != 0)) {
      detail::fail_on(world.rank(),
                      "the mesh's axis '{}' has the size {}; expected a divisor of {}, which is "
                      "what the axes before it leave of the world's {} rank(s)",
                      axis->name, axis->size, left, world.size());
    }
    left /= axis != open ? axis->size : 1;
  }
  if (open != axes_.end()) {
    open->size = left;
  } else if (left > 1) {
    detail::fail_on(world.rank(), "the mesh's axes {} have {} rank(s), and the world has {}",
                    detail::names_of(*this), world.size() / left, world.size());
  }
  int stride = world.size();
  std::ranges::transform(axes_, strides_.begin(),
                         [&](const MeshAxis& axis) { return stride /= axis.size; });
}

DeviceMesh DeviceMesh::select(const std::vector<std::string>& names) const {
  for (const std::string& name : names) {
    if (std::ranges::count(axes_, name, &MeshAxis::name) == 0) {
      detail::fail_on(world_.rank(), "the mesh has no axis '{}', only {}", name,
                      detail::names_of(*this));
    }
  }
  DeviceMesh part = *this;
  for (auto i = std::ssize(axes_); i-- > 0;) {
    if (std::ranges::count(names, axes_[i].name) == 0) {
      part.axes_.erase(part.axes_.begin() + i);
      part.strides_.erase(part.strides_.begin() + i);
    }
  }
  return part;
}

int DeviceMesh::size() const {
  return detail::grid_of(*this).size();
}

int DeviceMesh::rank() const {
  return detail::grid_of(*this).index_of(world_.rank());
}

std::vector<int> DeviceMesh::ranks() const {
  return detail::grid_of(*this).group_of(world_.rank());
}

c10::intrusive_ptr<c10d::Backend> DeviceMesh::new_group() const {
  detail::Context& context = world_.engine()->context();
  const detail::Meeting agreed(*world_.engine(),
                               "calling new_group\nalong " + detail::describe_mesh(*this));
  if (!context.groups().can_make_groups()) {
    detail::fail_on(world_.rank(),
                    "new_group needs a job that a launcher has started, or else "
                    "InitOptions::make_subgroup");
  }
  return context.communicate([&] { return context.groups().new_group(detail::grid_of(*this)); });
}

at::Tensor register_slice(torch::nn::Module& module, const std::string& name,
                          const at::Tensor& whole, const DeviceMesh& mesh, std::int64_t dim) {
  dim = detail::checked_dim(whole, dim, mesh, "register_slice", /*is_split=*/true);
  const std::int64_t count = whole.size(dim) / mesh.size();
  const at::Tensor own =
      whole.detach().narrow(dim, mesh.rank() * count, count).clone(at::MemoryFormat::Contiguous);
  detail::Slice slice = slice_for(own, mesh, dim);
  slice.version = own._version();
  detail::mark_as_slice(own, std::move(slice));
  return module.register_parameter(name, own, own.is_floating_point() || own.is_complex());
}

void declare_slice(const at::Tensor& parameter, const DeviceMesh& mesh, std::int64_t dim) {
  dim = detail::checked_dim(parameter, dim, mesh, "declare_slice", /*is_split=*/false);
  if (detail::find_by_storage(parameter) != nullptr ||
      compat::gradient_hook(parameter) != nullptr) {
    detail::fail_on(mesh.world().rank(),
                    "declare_slice got a parameter that is sharded, ignored or a slice already, or "
                    "has a post-accumulate hook");
  }
  detail::mark_as_slice(parameter, slice_for(parameter, mesh, dim));
}

}  // namespace fsdp

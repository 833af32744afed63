"""Hands parameters that are DTensors to the engine, as slices."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from ._dtensor import is_real_dtensor, stand_ins
from ._engine import _C, refuse
from ._meshes import Distribution, GivenMesh, name_axes, ranks_of, sub_mesh
from ._placed import PLACED, Placed, placed_of
from ._records import Unit, record_of
from ._world import group_of, ranks_in

#: A module, and the name of one of its own parameters.
Entry = tuple[nn.Module, str]


def other_meshes(roots: Sequence[nn.Module], entries: Sequence[Entry]) -> list[list[int]]:
    """The ranks of the DTensors' meshes, and of the worlds of earlier units that have DTensors."""
    parameters = (module._parameters[name] for module, name in entries)
    meshes = {cast(DTensor, p).device_mesh for p in parameters if is_real_dtensor(p)}
    records = (record_of(module) for root in roots for module in root.modules())
    units = {record.unit for record in records if record and record.unit}
    groups = {
        group_of(unit.world)
        for unit in units
        if unit.world and isinstance(unit.mesh, GivenMesh) and unit.mesh.shard_over
    }
    return [*map(ranks_of, meshes), *(ranks_in(group) for group in groups if group)]


def _local_parameter(parameter: DTensor, where: str, unit: Unit) -> nn.Parameter:
    mesh, placements, data = parameter.device_mesh, parameter.placements, unit.mesh
    if not isinstance(data, GivenMesh) or unit.world is None:
        raise refuse(f"{where} is a DTensor, so its unit's mesh must be a DeviceMesh")
    names = mesh.mesh_dim_names or ()
    data_axes = tuple(axis for axis, name in enumerate(names) if name in data.data_axes)
    shared = set(ranks_of(mesh)) & set(ranks_of(data.device_mesh))
    if len(data_axes) != len(data.data_axes) or (not data_axes and len(shared) > 1):
        raise refuse(
            f"{where} is a DTensor along '{name_axes(mesh, range(mesh.ndim))}'. Either its mesh "
            "has all axes of dp_mesh_dims, or it shares no axis with the mesh that shards it."
        )
    split = [axis for axis, each in enumerate(placements) if not each.is_replicate()]
    for axis in split:
        if type(placements[axis]) is not Shard or axis in data_axes:
            raise refuse(
                f"{where} has the placement {placements[axis]!r} along "
                f"'{name_axes(mesh, [axis])}'; expected Replicate, or Shard if that is no data axis"
            )
    split = [axis for axis in split if mesh.size(axis) > 1]
    dims = {cast(Shard, placements[axis]).dim for axis in split}
    count = math.prod(map(mesh.size, split))
    if len(dims) > 1 or any(parameter.shape[dim] % count for dim in dims):
        raise refuse(
            f"{where} of shape {list(parameter.shape)} has the placements {placements}; expected "
            f"one dimension to be split evenly among the {count} ranks along "
            f"'{name_axes(mesh, split)}'"
        )
    local = nn.Parameter(parameter._local_tensor.detach(), parameter.requires_grad)
    if dims:
        _C.declare_slice(local, sub_mesh(unit.world, mesh, split), dims.pop())
    own = {key: value for key, value in vars(parameter).items() if key != "_is_param"}
    vars(local).update(own | {PLACED: Placed(parameter._spec, data_axes)})
    return local


def _require_replicas(plain: dict[str, torch.Tensor], unit: Unit) -> None:
    """FSDP2 would keep them apart along the DTensors' axes, where we take them for one."""
    world, mesh = unit.world, unit.mesh
    if not (plain and world and isinstance(mesh, GivenMesh) and mesh.shard_over):
        return
    flat = [each.detach().flatten().to(world.device(), torch.double) for each in plain.values()]
    ramps = (torch.arange(1, len(each) + 1, device=each.device) for each in flat)
    sums = [each.mul(ramp).nansum() for each, ramp in zip(flat, ramps, strict=True)]
    place = ranks_of(mesh.device_mesh).index(torch.distributed.get_rank())
    table = _C.all_gather(torch.stack([sums[0].new_tensor(place), *sums])[None], world).cpu()
    firsts = table[table[:, :1].eq(table[:, 0]).int().argmax(1)]
    for name, differs in zip(plain, table.ne(firsts).any(0)[1:], strict=True):
        if differs:
            raise refuse(
                f"{name} is no DTensor, but differs between ranks that have the same data. Seed "
                "them alike, or if it is a part of a larger parameter, make it a DTensor."
            )


@contextmanager
def as_slices(entries: Sequence[Entry], unit: Unit) -> Iterator[None]:
    """Puts a plain parameter in the place of each DTensor, for good unless the block fails."""
    originals = {entry: entry[0]._parameters[entry[1]] for entry in entries}
    local: dict[int, nn.Parameter] = {}
    plain: dict[str, torch.Tensor] = {}
    for (module, name), parameter in originals.items():
        where = f"parameter '{name}' of {type(module).__name__}"
        if is_real_dtensor(parameter) and id(parameter) not in local:
            tied = stand_ins.get(parameter)  # type: ignore[no-untyped-call]
            local[id(parameter)] = (
                _local_parameter(cast(DTensor, parameter), where, unit) if tied is None else tied
            )
        elif type(parameter) is nn.Parameter and not parameter.is_meta:
            plain[where if where not in plain else f"{where} ({len(plain)})"] = parameter
    _require_replicas(plain, unit)
    replaced = {entry: each for entry, each in originals.items() if id(each) in local}
    for (module, name), parameter in replaced.items():
        module._parameters[name] = local[id(parameter)]
    try:
        yield
    finally:
        for (module, name), parameter in replaced.items():
            if _C.is_managed(local[id(parameter)]):
                stand_ins[parameter] = local[id(parameter)]
            else:
                module._parameters[name] = parameter


def mark_possible_experts(roots: Sequence[nn.Module], unit: Unit) -> None:
    """Finds earlier units that are sliced along an axis that this call shards over.

    If the data differs along it, they see more ranks' tokens than their own mesh has. Only the
    program knows that, so it must say what to divide their gradients by.
    """
    if not isinstance(unit.mesh, GivenMesh):
        return
    data = set(ranks_of(unit.mesh.device_mesh))
    modules = [(each, record_of(each)) for root in roots for each in root.modules()]
    sliced = {
        record.unit
        for module, record in modules
        for parameter in (module.parameters(recurse=False) if record else ())
        if record
        and _C.is_slice(parameter)
        and (placed := placed_of(parameter))
        and not placed.data_axes
        and set(ranks_of(placed.spec.mesh)) <= data
    }
    for _, record in modules:
        if record and record.controls and record.unit in sliced:
            record.needs_divide_factor = not record.has_divide_factor


def distribution_for(
    by_shards: dict[int, Distribution], parameter: torch.Tensor, shards: int, dim: int
) -> Distribution | None:
    """The data axes come first, and then those that the parameter was placed along."""
    if (data := by_shards.get(shards)) is None:
        return None
    mesh, cut = data.device_mesh, cast(Placement, Shard(dim))
    own: list[Placement] = []
    if placed := placed_of(parameter):
        spec = placed.spec
        axes = [axis for axis in range(spec.mesh.ndim) if axis not in placed.data_axes]
        own = [spec.placements[axis] for axis in axes]
        if (slices := spec.num_shards_map[dim] if spec.ndim else 1) > 1:
            cut = _StridedShard(dim, split_factor=slices)
        names = spec.mesh.mesh_dim_names or ()
        others = [spec.mesh[names[axis]] for axis in axes] if placed.data_axes else [spec.mesh]
        mesh = DeviceMesh._concatenate([mesh, *others]) if others else mesh
    placements = (Replicate() if each.is_replicate() else cut for each in data.placements)
    return Distribution(mesh, (*placements, *own))

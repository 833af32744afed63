"""From a `DeviceMesh` to the engine's world and mesh, and back to a DTensor's placements."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from ._engine import _C, refuse
from ._world import Mesh, group_among, group_of, init, ranks_in, world_among


@dataclass(frozen=True, kw_only=True)
class GivenMesh(Mesh):
    #: The axes of data parallelism.
    device_mesh: DeviceMesh
    #: Whether its last axis shards. If not, all of them replicate.
    shards: bool = True
    #: Set if the world has further axes, along which DTensors are placed.
    shard_over: _C.SubMesh | None = None
    #: With `dp_mesh_dims`, the names of those axes in the parameters' own mesh.
    data_axes: tuple[str, ...] = ()

    @property
    def shard_count(self) -> int:
        return self.device_mesh.shape[-1] if self.shards else 1


def ranks_of(mesh: DeviceMesh) -> list[int]:
    return cast(list[int], mesh.mesh.flatten().tolist())


def ranks_along(mesh: DeviceMesh, axes: Sequence[int]) -> list[int]:
    """Those that differ from this rank only along these axes."""
    place = cast(Sequence[int], mesh.get_coordinate())
    index = tuple(slice(None) if axis in axes else place[axis] for axis in range(mesh.ndim))
    return cast(list[int], mesh.mesh[index].flatten().tolist())


def name_axes(mesh: DeviceMesh, axes: Sequence[int]) -> str:
    return "' and '".join(str((mesh.mesh_dim_names or range(mesh.ndim))[axis]) for axis in axes)


def sub_mesh(world: _C.World, mesh: DeviceMesh, axes: Sequence[int]) -> _C.SubMesh:
    group = group_of(world)
    members, ranks = ranks_in(group) if group else [], ranks_along(mesh, axes)
    if not set(ranks) <= set(members):
        raise refuse(f"the axis '{name_axes(mesh, axes)}' has ranks outside the model's world")
    return _C.SubMesh(world, name_axes(mesh, axes), [members.index(rank) for rank in ranks])


def _data_part(mesh: DeviceMesh, dims: Any) -> tuple[DeviceMesh, bool, tuple[str, ...]]:  # noqa: ANN401
    if not hasattr(dims, "shard_names"):
        raise refuse(f"dp_mesh_dims is {dims!r}; expected a DataParallelMeshDims")
    names = (*dims.replicate_names, *dims.shard_names)
    if unknown := set(names) - set(mesh.mesh_dim_names or ()):
        raise refuse(f"dp_mesh_dims names the axis '{min(unknown)}', which the mesh doesn't have")
    parts = [
        mesh[each]._flatten("_".join(each)) if len(each) > 1 else mesh[each]
        for each in (dims.replicate_names, dims.shard_names)
        if each
    ]
    data = DeviceMesh._concatenate(parts) if len(parts) > 1 else parts[0]
    return data, bool(dims.shard_names), names


def resolve_mesh(
    mesh: DeviceMesh | Mesh | None,
    world: _C.World | None,
    beside: Sequence[list[int]] = (),
    dims: object = None,
) -> tuple[_C.World, Mesh]:
    """`beside` has the ranks of the model's other meshes, which the world must take in."""
    if not isinstance(mesh, DeviceMesh) and (beside or dims is not None):
        raise refuse("with dp_mesh_dims or parameters that are DTensors, mesh must be a DeviceMesh")
    if mesh is None or isinstance(mesh, Mesh):
        return world or init(), mesh or Mesh()
    mesh, shards, names = (mesh, True, ()) if dims is None else _data_part(mesh, dims)
    if not isinstance(mesh, DeviceMesh) or mesh.ndim not in (1, 2):
        raise refuse(f"mesh is {mesh!r}; expected a DeviceMesh of 1 or 2 dimensions, or a Mesh")
    ranks = ranks_of(mesh)
    if ranks != sorted(ranks):
        raise refuse(
            f"mesh has the ranks {mesh.mesh.tolist()}; expected them in ascending order, with the "
            "dimension to shard over last"
        )
    given = functools.partial(GivenMesh, device_mesh=mesh, shards=shards, data_axes=names)
    spanned = _C.ranks_spanned([ranks, *beside], dist.get_rank()) if beside else ranks
    if spanned != ranks:
        own = world_among(spanned, mesh.device_type)
        resolved = given(shard_over=sub_mesh(own, mesh, [mesh.ndim - 1] if shards else []))
    else:
        group = None
        if len(ranks) < dist.get_world_size():
            group = (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()
        own = init(group=group, device=mesh.device_type)
        resolved = given(shard=mesh.shape[-1] if shards else 1)
    if world not in (None, own):
        raise refuse("mesh is a DeviceMesh of another world than the one that was given")
    return own, resolved


class Distribution(NamedTuple):
    """How a parameter is spread, in a DTensor's terms."""

    device_mesh: DeviceMesh
    placements: tuple[Placement, ...]


def distributions_of(world: _C.World, meshes: list[Mesh]) -> dict[int, Distribution]:
    """Those that FSDP2 would have, by their number of shards. Without a process group, none."""
    group = group_of(world)
    found = {}
    for mesh in meshes if group is not None else ():
        shards = mesh.shard or world.size() // (mesh.replicate or 1)
        if isinstance(mesh, GivenMesh):
            copies = [Replicate()] * (mesh.device_mesh.ndim - 1)
            last = Shard(0) if mesh.shards else Replicate()
            found[mesh.shard_count] = Distribution(mesh.device_mesh, (*copies, last))
        elif shards not in found:
            found[shards] = _distribution_on(group, shards)
    return found


@functools.cache
def _distribution_on(group: dist.ProcessGroup, shards: int) -> Distribution:
    """All ranks of the group make the first call together."""
    kind = init(group=group).device().type
    if shards in (1, group.size()):
        placement = Shard(0) if shards == group.size() else Replicate()
        return Distribution(DeviceMesh.from_group(group, kind), (placement,))
    ranks = torch.tensor(dist.get_process_group_ranks(group), device="cpu").view(-1, shards)
    row, column = divmod(group.rank(), shards)
    backend = dist.get_backend(group)
    groups = [group_among(each.tolist(), backend) for each in (ranks[:, column], ranks[row])]
    device_mesh = DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=("replicate", "shard"))
    return Distribution(device_mesh, (Replicate(), Shard(0)))

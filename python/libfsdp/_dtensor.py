"""Makes a sharded tensor a DTensor to Python code, with the mesh and placements of FSDP2's.

It stays a plain `torch.Tensor` to the dispatcher, so a step never runs DTensor's Python. It only
answers `isinstance`, and has a DTensor's attributes. Whatever must have one of PyTorch's own gets
one over this rank's rows, which are those that its placements stand for.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils.weak import WeakIdKeyDictionary

from ._engine import _C
from ._meshes import Distribution
from ._whole_tensor import WholeTensor, sharded_behind

#: For each DTensor that was assigned to a module, the parameter that stands there instead.
stand_ins: WeakIdKeyDictionary = WeakIdKeyDictionary()


def poses(tensor: torch.Tensor) -> bool:
    return _C.distribution_of(sharded_behind(tensor)) is not None


def _distribution(tensor: torch.Tensor) -> Distribution:
    return cast(Distribution, _C.distribution_of(sharded_behind(tensor)))


def _mesh(tensor: torch.Tensor) -> DeviceMesh:
    return _distribution(tensor).device_mesh


def is_real_dtensor(value: object) -> bool:
    return issubclass(type(value), DTensor)


def _placements(tensor: torch.Tensor) -> tuple[Placement, ...]:
    """FSDP2 refuses a parameter with no dimension. One rank has that, and any can gather it."""
    placements = _distribution(tensor).placements
    return placements if tensor.dim() > 0 else (Replicate(),) * len(placements)


def _spec(tensor: torch.Tensor) -> DTensorSpec:
    meta = TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
    return DTensorSpec(_mesh(tensor), _placements(tensor), tensor_meta=meta)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.rows if isinstance(tensor, WholeTensor) else _C.local_tensor(tensor.detach())


def _local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return _rows(tensor) if tensor.dim() > 0 else _C.full_tensor(tensor, None).to(tensor.device)


def to_local(tensor: torch.Tensor) -> torch.Tensor:
    """As under FSDP2, the rows of a parameter that has no values yet are on the meta device."""
    if _C.lacks_values(tensor):
        return _C.local_tensor(torch.empty_like(tensor)).to("meta")
    return _C.local_tensor(tensor)


def _local_field(tensor: torch.Tensor) -> torch.Tensor:
    if _C.lacks_values(tensor):
        return to_local(tensor) if tensor.dim() > 0 else tensor.new_empty((), device="meta")
    return _local_tensor(tensor)


def as_real_dtensor(value: Any) -> Any:  # noqa: ANN401
    """One of PyTorch's own over this rank's rows, or the value itself if it poses as none."""
    if isinstance(value, torch.Tensor) and poses(value):
        return DTensor(_local_tensor(value), _spec(value), requires_grad=False)
    return value


def _is_cut_like(dtensor: DTensor, shard: torch.Tensor) -> bool:
    return (
        poses(shard)
        and dtensor.shape == shard.shape
        and dtensor.placements == _placements(shard)
        and dtensor.device_mesh.mesh.tolist() == _mesh(shard).mesh.tolist()
    )


def from_real_dtensor(value: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """Keeps this rank's rows if the DTensor is cut as the shard is, and else gathers it."""
    dtensor = cast(DTensor, value)
    if _is_cut_like(dtensor, shard) and shard.dim() > 0:
        return _C.from_local(dtensor._local_tensor, shard)
    return _gathered(dtensor)


def _gathered(dtensor: DTensor) -> torch.Tensor:
    if all(each.is_replicate() for each in dtensor.placements):
        return dtensor._local_tensor
    return dtensor.to(dtensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined, no-any-return]


def stand_in_for(module: nn.Module, name: str, value: nn.Parameter) -> torch.Tensor | None:
    """A parameter is being assigned to a module, as by a loader that reads only this rank's rows.

    A shard with no values takes the DTensor's. One with values may have other users, such as a
    tied layer, so it makes way for a new parameter, which is whole until the next forward.
    """
    shard = dict.get(module._parameters, name)
    if shard is None or not is_real_dtensor(value):
        return None
    dtensor = cast(DTensor, value.detach())
    if not _is_cut_like(dtensor, shard):
        return None
    stand_in: torch.Tensor = shard
    if _C.lacks_values(shard):
        _C.assign(shard, from_real_dtensor(dtensor, shard))
    else:
        stand_in = nn.Parameter(_gathered(dtensor), requires_grad=False)
    stand_in.requires_grad_(value.requires_grad)
    vars(stand_in).update({key: each for key, each in vars(value).items() if key != "_is_param"})
    stand_ins[value] = stand_in
    return stand_in


def is_same_on(group: dist.ProcessGroup, tensor: torch.Tensor) -> bool:
    """Whether all ranks of the group hold parts of this one tensor."""
    return poses(tensor) and set(dist.get_process_group_ranks(group)) <= set(
        _mesh(tensor).mesh.flatten().tolist()
    )


def _redistribute(
    tensor: torch.Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    **options: Any,  # noqa: ANN401
) -> DTensor:
    if tensor.requires_grad and torch.is_grad_enabled():  # The gradient flows through the whole.
        source = DTensor.from_local(tensor.clone(), _mesh(tensor))
    else:
        source = as_real_dtensor(tensor)
    return source.redistribute(device_mesh, placements, **options)


def _chunk_list(tensor: torch.Tensor) -> list[ChunkStorageMetadata]:
    """What this rank writes to a distributed checkpoint, and reads from one."""
    rows = _rows(tensor)
    if rows.numel() == 0 and tensor.numel() > 0:
        return []
    if rows.numel() == tensor.numel():
        return [ChunkStorageMetadata(torch.Size([0] * tensor.dim()), tensor.shape)]
    return [ChunkStorageMetadata(torch.Size(_C.origin_of(sharded_behind(tensor))), rows.shape)]


def _write_items(tensor: torch.Tensor, name: str, _tensor: object) -> list[WriteItem]:
    return [
        WriteItem(
            MetadataIndex(name, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, TensorProperties(dtype=tensor.dtype), tensor.shape),
        )
        for chunk in _chunk_list(tensor)
    ]


def _tensor_shard(tensor: torch.Tensor, _index: object) -> torch.Tensor:
    rows = _rows(tensor)
    return rows.view(tensor.shape) if rows.numel() == tensor.numel() else rows


class _Attribute:
    """Only tensors that pose as DTensors have it. It has no setter, so others may set their own."""

    def __init__(self, name: str, get: Callable[[torch.Tensor], object]) -> None:
        self.name, self.get = name, get

    def __get__(self, tensor: torch.Tensor | None, owner: type) -> object:
        if tensor is None:  # Torch looks up all that `dir(Tensor)` lists.
            return self.get
        if not poses(tensor):
            raise AttributeError(f"'{owner.__name__}' object has no attribute '{self.name}'")
        return self.get(tensor)


def _method(function: Callable[..., object]) -> Callable[[torch.Tensor], object]:
    return lambda tensor: functools.partial(function, tensor)


def dtensor_attributes() -> list[_Attribute]:
    """For `torch.Tensor`, beside `to_local` and `full_tensor`."""
    getters: dict[str, Callable[[torch.Tensor], object]] = {
        "device_mesh": _mesh,
        "placements": _placements,
        "_spec": _spec,
        "_local_tensor": _local_field,
        "redistribute": _method(_redistribute),
        "__create_write_items__": _method(_write_items),
        "__create_chunk_list__": _method(_chunk_list),
        "__get_tensor_shard__": _method(_tensor_shard),
    }
    return [_Attribute(name, get) for name, get in getters.items()]

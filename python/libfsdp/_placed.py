"""Parameters that are DTensors already, from tensor or expert parallelism.

The engine takes such a parameter's local tensor, as a slice. The module's forward gets a DTensor
over the gathered slice, placed as the parameter was.
"""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

#: Among the attributes that a handle and its shard share.
PLACED = "_fsdp_placed"


@dataclass(frozen=True)
class Placed:
    spec: DTensorSpec
    #: The axes of its mesh along which libfsdp reduces the gradient, and DTensor must not.
    data_axes: tuple[int, ...]


def placed_of(parameter: torch.Tensor | None) -> Placed | None:
    return getattr(parameter, PLACED, None)


class _AsDTensor(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, handle: torch.Tensor, placed: Placed) -> DTensor:  # noqa: ANN401
        context.placed, spec = placed, placed.spec
        meta = TensorMeta(spec.shape, spec.stride, handle.dtype)
        spec = DTensorSpec(spec.mesh, spec.placements, tensor_meta=meta)
        return DTensor(handle.view_as(handle), spec, requires_grad=handle.requires_grad)

    @staticmethod
    def backward(context: Any, *gradients: DTensor) -> tuple[torch.Tensor, None]:  # noqa: ANN401
        (gradient,), placed = gradients, cast(Placed, context.placed)
        wanted = tuple(
            (gradient if axis in placed.data_axes else placed.spec).placements[axis]
            for axis in range(placed.spec.mesh.ndim)
        )
        if gradient.placements != wanted:
            gradient = gradient.redistribute(placements=wanted)
        local = gradient.to_local()
        return local.wait() if isinstance(local, AsyncCollectiveTensor) else local, None


def as_in_forward(handle: torch.Tensor | None) -> torch.Tensor | None:
    if (placed := placed_of(handle)) is None:
        return handle
    with torch.enable_grad():
        return cast(DTensor, _AsDTensor.apply(handle, placed))  # type: ignore[no-untyped-call]

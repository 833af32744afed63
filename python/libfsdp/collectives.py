"""Collectives for your own tensors. Each leaves its input unchanged and returns a new tensor.

The call doesn't wait for the data: the first operator that reads the result does. Every rank must
make the same calls in the same order, or all raise `UsageError`. Unlike `torch.distributed`'s, the
calls are ordered with libfsdp's own collectives, so they are safe even after the ranks have run
different parts of the model. They are not differentiable.
"""

import torch

from ._engine import _C
from ._patches import patch_torch
from ._world import init

__all__ = ["ReduceOp", "all_gather", "all_reduce", "barrier", "broadcast", "reduce_scatter", "wait"]

ReduceOp = _C.ReduceOp


def _prepared(world: _C.World | None) -> _C.World:
    """A result needs some of the same changes to torch as a shard."""
    patch_torch()
    return world or init()


def all_reduce(
    tensor: torch.Tensor, op: _C.ReduceOp = ReduceOp.SUM, *, world: _C.World | None = None
) -> torch.Tensor:
    """Combines the ranks' tensors element by element with `op`, and returns the result.

    It raises `UsageError` for a sharded gradient, which backward has already averaged.
    """
    return _C.all_reduce(tensor, op, _prepared(world))


def all_gather(tensor: torch.Tensor, *, world: _C.World | None = None) -> torch.Tensor:
    """Returns the ranks' tensors, concatenated along dim 0 in rank order.

    All must have the same shape. Zero-dim tensors give a vector.
    """
    return _C.all_gather(tensor, _prepared(world))


def reduce_scatter(
    tensor: torch.Tensor, op: _C.ReduceOp = ReduceOp.SUM, *, world: _C.World | None = None
) -> torch.Tensor:
    """Combines the ranks' tensors with `op`, and returns this rank's part along dim 0.

    It raises `UsageError` unless the number of ranks divides dim 0.
    """
    return _C.reduce_scatter(tensor, op, _prepared(world))


def broadcast(
    tensor: torch.Tensor, root: int = 0, *, world: _C.World | None = None
) -> torch.Tensor:
    """Returns a copy of rank `root`'s tensor. The others pass one of the same shape and dtype."""
    return _C.broadcast(tensor, root, _prepared(world))


def wait(result: torch.Tensor) -> torch.Tensor:
    """Waits for a collective's result and returns it. Call it before you read the raw pointer."""
    return _C.wait(result)


def barrier(*, world: _C.World | None = None) -> None:
    """Blocks until every rank has called it.

    While it waits, this rank still takes part in the all-gathers that other ranks need.
    """
    _C.barrier(world or init())

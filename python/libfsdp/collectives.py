"""Collectives that take their turn among the engine's, and return a new tensor.

The result waits for its data when an operator first needs it. Every rank makes the same calls in
the same order, or all raise. They are not differentiable.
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
    return _C.all_reduce(tensor, op, _prepared(world))


def all_gather(tensor: torch.Tensor, *, world: _C.World | None = None) -> torch.Tensor:
    """The ranks' tensors, joined along dim 0. Zero-dim ones give a vector."""
    return _C.all_gather(tensor, _prepared(world))


def reduce_scatter(
    tensor: torch.Tensor, op: _C.ReduceOp = ReduceOp.SUM, *, world: _C.World | None = None
) -> torch.Tensor:
    """This rank's share of the rows of the all-reduce."""
    return _C.reduce_scatter(tensor, op, _prepared(world))


def broadcast(
    tensor: torch.Tensor, root: int = 0, *, world: _C.World | None = None
) -> torch.Tensor:
    return _C.broadcast(tensor, root, _prepared(world))


def wait(result: torch.Tensor) -> torch.Tensor:
    """Waits now, as code must before it reads a result's raw pointer."""
    return _C.wait(result)


def barrier(*, world: _C.World | None = None) -> None:
    """While it waits, this rank serves the gathers that the others ask for."""
    _C.barrier(world or init())

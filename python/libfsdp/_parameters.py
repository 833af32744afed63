"""For code that works on a sharded model's parameters and gradients."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from ._engine import _C
from ._mirror import Mirror
from ._records import controls_of
from ._scope import closing


def clip_grad_norm(module: nn.Module, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """Clips by the norm over all ranks, and returns that norm. Every rank calls it."""
    return _C.clip_grad_norm(Mirror().add(module), max_norm, float(norm_type))


def grad(
    outputs: torch.Tensor | Sequence[torch.Tensor],
    parameters: torch.Tensor | Sequence[torch.Tensor] | Iterator[torch.Tensor],
    grad_outputs: torch.Tensor | Sequence[torch.Tensor] = (),
    *,
    retain_graph: bool = False,
    allow_unused: bool = False,
) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad` for shards: the mean over ranks, sharded as they are."""
    lists = [
        [each] if isinstance(each, torch.Tensor) else list(each)
        for each in (outputs, parameters, grad_outputs)
    ]
    return tuple(_C.grad(lists[0], lists[1], lists[2], retain_graph, allow_unused))


def whole_parameter(parameter: torch.Tensor) -> torch.Tensor:
    """What a forward computes with in place of an entry of `parameters()`. It sends nothing."""
    return _C.whole_parameter(parameter)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's rows, as a plain tensor that shares their memory. It is also `to_local()`."""
    return _C.local_tensor(tensor)


def full_tensor(shard: torch.Tensor, parameter: torch.Tensor | None = None) -> torch.Tensor:
    """A copy of the whole of a shard, a gradient, or plain rows that match `parameter`'s."""
    return _C.full_tensor(shard, parameter)


def shard_tensor(whole: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """A copy that keeps only this rank's rows of the parameter. A rank may call it alone."""
    return _C.shard_tensor(whole, parameter)


@contextmanager
def LocalScope() -> Iterator[None]:
    """Operators on shards and their gradients act on this rank's rows, and give plain tensors."""
    with closing(_C.LocalScope()):
        yield


@contextmanager
def no_sync(module: nn.Module) -> Iterator[None]:
    """`set_requires_gradient_sync(False)` for a scope, which should cover forward and backward."""
    with closing(_C.NoSync(controls_of(module))):
        yield


@contextmanager
def FullParameters(
    module: nn.Module, *, recurse: bool = True, writeback: bool = True
) -> Iterator[None]:
    """`parameters()` are whole, with memory behind their raw pointers. Every rank enters it.

    Any rank may write: each element takes the value of the lowest rank that changed it. An
    exception discards the writes.
    """
    mirror = Mirror()
    node = mirror.add(module)

    def follow_mirror() -> None:
        for each, mirrored in mirror.nodes.items():
            dict.update(each._parameters, mirrored.parameters())

    try:
        with closing(_C.FullParameters(node, recurse, writeback)):
            follow_mirror()
            yield
    finally:
        follow_mirror()

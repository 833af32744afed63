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
    """Scales the gradients so that their norm over all ranks is at most `max_norm`.

    It returns the norm from before the scaling. `norm_type` is any positive p, or infinity. Every
    rank must call it.
    """
    return _C.clip_grad_norm(Mirror().add(module), max_norm, float(norm_type))


def grad(
    outputs: torch.Tensor | Sequence[torch.Tensor],
    parameters: torch.Tensor | Sequence[torch.Tensor] | Iterator[torch.Tensor],
    grad_outputs: torch.Tensor | Sequence[torch.Tensor] = (),
    *,
    retain_graph: bool = False,
    allow_unused: bool = False,
) -> tuple[torch.Tensor | None, ...]:
    """Replaces `torch.autograd.grad` for shards. Every rank must call it.

    It returns the sharded mean over the ranks, and leaves `.grad` unchanged. `grad_outputs` and
    `retain_graph` are as in PyTorch. A parameter that no rank used raises `UsageError`, or with
    `allow_unused` gets None.
    """
    lists = [
        [each] if isinstance(each, torch.Tensor) else list(each)
        for each in (outputs, parameters, grad_outputs)
    ]
    return tuple(_C.grad(lists[0], lists[1], lists[2], retain_graph, allow_unused))


def whole_parameter(parameter: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that a forward computes with in place of this shard.

    The call doesn't communicate, but an operator on the result may gather it. Any other tensor is
    returned as it is.
    """
    return _C.whole_parameter(parameter)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's rows of a sharded tensor, as a plain tensor that shares their memory.

    It is the same as `tensor.to_local()`, and doesn't communicate. A plain tensor is returned as it
    is. If you write to a shard's rows, every rank must do so.
    """
    return _C.local_tensor(tensor)


def full_tensor(shard: torch.Tensor, parameter: torch.Tensor | None = None) -> torch.Tensor:
    """Gathers a shard, its gradient or its optimizer state, and returns a plain, whole copy.

    With `parameter`, it takes a plain tensor that has the shape of this rank's rows of that
    parameter. Every rank must call it.
    """
    return _C.full_tensor(shard, parameter)


def shard_tensor(whole: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Returns a copy of `whole` that is sharded like `parameter`. One rank may call it alone."""
    return _C.shard_tensor(whole, parameter)


@contextmanager
def LocalScope() -> Iterator[None]:
    """Makes operators on sharded tensors see only this rank's rows, inside a `with` block.

    They then return plain tensors. Outside the block, an operator such as a norm or a random fill
    acts on the whole parameter.
    """
    with closing(_C.LocalScope()):
        yield


@contextmanager
def no_sync(module: nn.Module) -> Iterator[None]:
    """Accumulates gradients without communication, inside a `with` block.

    It turns `set_requires_gradient_sync` off for the module and the units below it. Every rank must
    use it alike, and the block should cover both forward and backward.
    """
    with closing(_C.NoSync(controls_of(module))):
        yield


@contextmanager
def FullParameters(
    module: nn.Module, *, recurse: bool = True, writeback: bool = True
) -> Iterator[None]:
    """Gathers a module's parameters for a `with` block, like FSDP's `summon_full_params`.

    Inside it, `parameters()` returns the whole tensors, and you may use their raw pointers. With
    `recurse=False`, only the module's own unit is gathered.

    Every rank must enter the block, but any of them may write. At its end, each changed element
    takes its value from the lowest rank that changed it. An exception or `writeback=False` discards
    the writes.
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

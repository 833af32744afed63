"""What the first `fully_shard` or collective changes in torch. None of it affects a plain tensor.

Each is a place where torch reads a tensor's shape or memory without an operator.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._dynamo.output_graph import OutputGraph
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._copy import copy_parameter
from ._engine import _C
from ._meta import to_empty
from ._stock_optimizers import before_step
from ._stock_state import hold


@functools.cache
def patch_torch() -> None:
    register_optimizer_step_pre_hook(before_step)
    _C.patch_tensor_slots()
    _wrap(torch.Tensor, "__deepcopy__", _copy_tensor)
    _wrap(nn.Parameter, "__deepcopy__", _copy_parameter)
    _wrap(nn.Parameter, "data_ptr", _data_ptr)
    _wrap(torch.Tensor, "new", _new)
    _wrap(torch.Tensor, "new_tensor", _new)
    _wrap(nn.Module, "to_empty", to_empty)
    _wrap(torch.serialization, "_open_zipfile_writer", _open_at_first_write)
    _wrap(OutputGraph, "call_user_compiler", _compile)
    for name in ("_enable_profiler", "_disable_profiler"):
        _wrap(torch.autograd.profiler, name, _switch_profiler)
    _C.follow_profiler()


def _wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)


def _copy_tensor(
    original: Callable[..., object], self: torch.Tensor, memo: dict[int, Any]
) -> object:
    """A copy of the memory alone would forget that it is only some rows."""
    if _C.is_managed(self) and self.is_leaf and id(self) not in memo:
        memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
    return memo[id(self)] if id(self) in memo else original(self, memo)


def _copy_parameter(
    original: Callable[..., object], self: nn.Parameter, memo: dict[int, Any]
) -> object:
    copy_parameter(self, memo, self.device)
    return original(self, memo)


def _data_ptr(original: Callable[..., object], self: nn.Parameter) -> object:
    """Libraries compare these to find tied weights."""
    try:
        # While the profiler records shapes, an absent one is null.
        if (pointer := original(self)) or not self.numel() or not _C.twins_of(self):
            return pointer
    except RuntimeError:
        if not _C.twins_of(self):
            raise
    hold(self)
    return original(self)


def _new(
    original: Callable[..., object], self: torch.Tensor, *args: object, **kwargs: object
) -> object:
    """They take the tensor's highest dispatch key for its device."""
    return original(self.new_empty(0) if _C.is_managed(self) else self, *args, **kwargs)


@contextlib.contextmanager
def _open_at_first_write(original: Callable[..., Any], file: object) -> Iterator[object]:
    """`torch.save` would empty the file before it pickles, which is when shards are refused."""
    with contextlib.ExitStack() as stack:
        opened = functools.cache(lambda: stack.enter_context(original(file)))

        class Writer:
            def __getattr__(self, name: str) -> object:
                return getattr(opened(), name)

        yield Writer()


def _compile(
    original: Callable[..., object],
    self: OutputGraph,
    graph: torch.fx.GraphModule,
    inputs: list[object],
) -> object:
    """A compiled kernel would take some rows for the whole, so such a graph stays operators."""
    if any(isinstance(each, torch.Tensor) and _C.is_split(each) for each in inputs):
        return graph.forward
    return original(self, graph, inputs)


def _switch_profiler(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    """With `record_shapes` it reads the pointer of every operand."""
    try:
        return original(*args, **kwargs)
    finally:
        _C.follow_profiler()

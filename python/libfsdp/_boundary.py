"""Keeps a unit gathered around its module's forward, for code that reads raw pointers.

Compiled graphs and custom kernels do. Operators need none of this: they gather by themselves.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import cast

import torch
from torch import nn

from . import _stock_state
from ._engine import _C, never_compiled, refuse
from ._records import Record, controls_of, record_of


def mark(module: nn.Module) -> None:
    module.register_forward_pre_hook(_enter, prepend=True)
    module.register_forward_hook(_leave, always_call=True)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Makes another method a boundary too. Only one that reads raw pointers needs it."""
    if record_of(module) is None:
        return
    controls_of(module)
    method: Callable[..., object] = getattr(module, method_name)
    vars(module)[method_name] = functools.partial(_call_within, module, method)


def _call_within(
    module: nn.Module, method: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    result = None
    try:
        _enter(module, args)
        result = method(*args, **kwargs)
        return result
    finally:
        _leave(module, args, result)


@never_compiled
def _enter(module: nn.Module, _args: object) -> None:
    record = cast(Record, record_of(module))
    calls = record.calls[threading.get_ident()]
    calls.append(None)  # `_leave` runs even if the next lines throw.
    if torch.compiler.is_exporting() or torch._C._is_tracing():
        raise refuse(
            "a sharded model can't be exported or traced. Fill a plain instance with "
            "libfsdp.refresh_copy, and use that."
        )
    _stock_state.release_held()
    calls[-1] = _C.Call(record.marks)


@never_compiled
def _leave(module: nn.Module, _args: object, output: object) -> None:
    calls = cast(Record, record_of(module)).calls[threading.get_ident()]
    if calls and (call := calls.pop()):
        call.finish(list(_tensors_in(output, set())) if torch.is_grad_enabled() else [])


def _tensors_in(value: object, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, Mapping):
            value = list(value.values())
        elif dataclasses.is_dataclass(value):
            value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        for element in value if isinstance(value, list | tuple | set) else ():
            yield from _tensors_in(element, seen)

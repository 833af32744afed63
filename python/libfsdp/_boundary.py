"""Keeps a unit gathered around its module's forward, for code that reads raw pointers.

Compiled graphs and custom kernels do. Operators need none of this: they gather by themselves.
The casts of an `mp_policy` are made here too.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import nn

from . import _unwritten, _whole_tensor
from ._engine import _C, never_compiled, refuse
from ._policies import MixedPrecisionPolicy, cast_floats, cast_inputs, tensors_in
from ._records import Record, Unit, controls_of, follow_changes, layers_of, record_of
from ._table import show_handles, tables_below


def mark(module: nn.Module) -> None:
    cast(Record, record_of(module)).tables = tables_below(module)
    module.register_forward_pre_hook(_enter, prepend=True)
    policy = _policy_of(module)
    if policy.param_dtype and policy.cast_forward_inputs:
        module.register_forward_pre_hook(_cast_inputs, prepend=True, with_kwargs=True)
    if policy.output_dtype:
        module.register_forward_hook(_cast_output)
    module.register_forward_hook(_leave, always_call=True)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Makes another method of a sharded module behave like its `forward`.

    The unit then stays gathered while the method runs, and its `mp_policy` casts the method's
    inputs and result. Only a method that needs those casts, or that runs compiled code or custom
    kernels on the parameters, needs this. It does nothing for a plain module.
    """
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
        args, kwargs = _cast_inputs(module, args, kwargs, method)
        result = _cast_output(module, args, method(*args, **kwargs))
        return result
    finally:
        _leave(module, args, result)


class CastsOnly:
    """What torch's own `register_fsdp_forward_method` calls around a method.

    It would not end a call that raises, so this holds nothing. Operators gather by themselves.
    """

    def _pre_forward(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return _cast_inputs(module, args, kwargs)

    def _post_forward(self, module: nn.Module, args: object, output: object) -> object:
        return _cast_output(module, args, output)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"libfsdp: '{name}' is part of FSDP2's private state, which libfsdp doesn't have"
        )


@never_compiled
def abandon_calls(module: nn.Module) -> None:
    """After an interrupt, which may have come between any two lines of the hooks."""
    if record := record_of(module):
        for entered in reversed(record.calls.pop(threading.get_ident(), [])):
            if entered:
                entered[0].finish([])
        for reference in record.tables:
            if (table := reference()) is not None:
                table.hide()


def _policy_of(module: nn.Module) -> MixedPrecisionPolicy:
    return cast(Unit, cast(Record, record_of(module)).unit).mp_policy


@never_compiled
def _cast_inputs(
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    method: Callable[..., object] | None = None,
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return cast_inputs(_policy_of(module), method or layers_of(module)[-1].forward, args, kwargs)


@never_compiled
def _cast_output(module: nn.Module, _args: object, output: object) -> object:
    return cast_floats(output, _policy_of(module).output_dtype)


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
    if record.needs_divide_factor and torch.is_grad_enabled():
        raise refuse(
            f"{type(module).__name__} is sliced along an axis that a parent is sharded over, as "
            "experts are. Call its set_gradient_divide_factor with the number of ranks that have "
            "different data, or its gradients may be too large by the size of that axis."
        )
    _whole_tensor.release_held()
    _unwritten.release_loaded()
    # A forward without gradients may be one rank's alone, and plain parameters serve it as well.
    if record.tree and record.tree.has_changed and torch.is_grad_enabled():
        follow_changes(record, frozen=False)
    calls[-1] = _C.Call(record.marks), show_handles(record.tables)


@never_compiled
def _leave(module: nn.Module, _args: object, output: object) -> None:
    calls = cast(Record, record_of(module)).calls[threading.get_ident()]
    if calls and (entered := calls.pop()):
        call, shown = entered
        for table in shown:
            table.hide()
        call.finish(list(tensors_in(output, set())) if torch.is_grad_enabled() else [])

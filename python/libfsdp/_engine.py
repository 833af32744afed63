"""Loads the extension, and tells the engine what it needs to know of Python."""

import atexit
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar, cast

import torch
from torch._guards import CompileContext

from . import _C as _C

Function = TypeVar("Function", bound=Callable[..., object])


def is_tracing() -> bool:
    return CompileContext.try_get() is not None


_before_exit = _C.register_interpreter(is_tracing)
atexit.register(lambda: _before_exit(hasattr(sys, "last_value")))


def never_compiled(function: Function) -> Function:
    """Keeps a hook out of `torch.compile`'s graphs. The modules' marks alone don't."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def refuse(message: str) -> _C.UsageError:
    return _C.UsageError(f"libfsdp: {message}")


def refuse_to_pickle() -> NoReturn:
    raise refuse(
        "a sharded module can't be pickled. Save its state_dict(), or call libfsdp.save_checkpoint."
    )

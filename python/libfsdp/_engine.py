"""Loads the extension, and tells the engine what it needs to know of Python."""

import atexit
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar, cast

import torch
from torch._guards import CompileContext

from . import _C as _C

Function = TypeVar("Function", bound=Callable[..., object])

# In order: whole phrases, then spellings.
_WORDINGS = [
    (
        "Call the module through fsdp::call, or unshard() the unit first.",
        "Call the unit's module itself and not its forward, clone() the tensor, or unshard() the "
        "unit first. To save it, call libfsdp.save_checkpoint or libfsdp.full_state_dict.",
    ),
    (
        "Take those from fsdp::local_tensor",
        "Call the unit's module itself if this is its forward. Else take the rows from to_local() "
        "or libfsdp.local_tensor",
    ),
    ("set_data, set_, to() or", "assigning to .data, set_, to() or"),
    ("Pass the name in a TrainingState", "Pass a dict with that name"),
    ("in a TrainingState", "in a dict"),
    (".allow_unused = true", "allow_unused=True"),
    ("an fsdp::", "a fsdp::"),
    ("fsdp::", "libfsdp."),
    ("::", "."),
]


def _is_tracing() -> bool:
    return CompileContext.try_get() is not None


_before_exit = _C.become_host(_WORDINGS, _is_tracing)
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

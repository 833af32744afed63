"""Loads the extension, and tells the engine what it needs to know of Python."""

import atexit
import sys
from collections.abc import Callable
from typing import TypeVar, cast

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
        "fsdp::export_archive for a file that torch::load reads, or fsdp::save_checkpoint",
        "libfsdp.save_checkpoint, or save what libfsdp.full_state_dict, "
        "full_optimizer_state_dict or full_tensor returns",
    ),
    ("fsdp::import_archive or fsdp::load_state_dict", "load_state_dict"),
    ("set_data, set_, to(), torch::load or", "assigning to .data, set_, to() or"),
    ("Pass the name in a TrainingState", "Pass a dict with that name"),
    ("in a TrainingState", "in a dict"),
    (".allow_unused = true", "allow_unused=True"),
    ("sizes()", "shape"),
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

"""The weights in a Hugging Face model folder. Every rank makes these calls."""

import functools
from collections.abc import Callable

import torch
from torch import nn

from . import _transformers
from ._engine import _C, refuse
from ._extra_state import extra_state_of
from ._mirror import mirror_of, state_tensors
from ._state import LoadReport, Path

Rename = Callable[[str], str | None]


def _renamed(module: nn.Module, rename: Rename | None) -> dict[str, str] | None:
    return {name: rename(name) or "" for name in state_tensors(module)} if rename else None


def load_pretrained(
    path: Path, module: nn.Module, *, strict: bool = True, rename: Rename | None = None
) -> LoadReport:
    """Reads a Hugging Face folder's weights. `rename` gives a model's name as the files have it.

    Without one, a model of `transformers` gets its tensors as `from_pretrained` would give them.
    """
    mirror = mirror_of(module)
    converts = rename is None and _transformers.has_rules(module)
    plan = functools.partial(_transformers.Plan, module) if converts else None
    return LoadReport(*_C.load_pretrained(path, mirror, strict, _renamed(module, rename), plan))


def save_pretrained(
    folder: Path,
    module: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    max_file_bytes: int = 5_000_000_000,
    rename: Rename | None = None,
) -> None:
    """Replaces a Hugging Face folder's weights, a unit at a time, and leaves its other files."""
    mirror = mirror_of(module)
    for key in extra_state_of(module):
        if rename is None or rename(key):
            raise refuse(
                f"can't save '{key}' of the state dict, since a model folder holds only parameters "
                "and buffers. Call save_checkpoint, or pass a rename that gives None for it."
            )
    converts = rename is None and _transformers.has_rules(module)
    if converts and (misread := _transformers.first_misread_key(module)):
        raise refuse(
            f"can't save '{misread}' as the model has it, since transformers converts that tensor "
            "when it loads a folder. Call the model's own save_pretrained."
        )
    _C.save_pretrained(folder, mirror, dtype, max_file_bytes, _renamed(module, rename))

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
    """Loads the weights of a Hugging Face model folder, index or file. Every rank must call it.

    `rename` maps a tensor's name in the model to its name in the files, or to None to skip it.
    Without it, a `transformers` model gets its tensors as `from_pretrained` would give them. With
    `strict=False`, missing and unexpected tensors are returned instead of raising an error.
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
    """Writes the model's weights to a Hugging Face model folder. Every rank must call it.

    It gathers one unit at a time, atomically replaces the folder's weights, and leaves its other
    files alone. It writes no `config.json`. It raises `UsageError` for extra state that `rename`
    doesn't skip, and for a model whose tensors `transformers` would misread when it loads them.

    - `dtype`: the dtype to store floating-point tensors in. By default each keeps its own.
    - `max_file_bytes`: a larger model is split into several files, with an index.
    - `rename`: maps a tensor's name in the model to its name in the files, or to None to skip it.
    """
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

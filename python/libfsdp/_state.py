"""A model's parameters and buffers, under the plain model's names.

Except where noted, every rank makes these calls, and they raise on every rank or on none.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from ._engine import _C, refuse
from ._mirror import mirror_of, state_names

Path = str | os.PathLike[str]
Entries = list[tuple[str, torch.Tensor, tuple[list[int], int] | None]]


class Placement(NamedTuple):
    whole_sizes: list[int]
    first_row: int


class ShardedStateDict(dict[str, torch.Tensor]):
    """Its `placements` say where each tensor that holds only this rank's rows lies."""

    placements: dict[str, Placement]


@dataclass
class LoadReport:
    missing: list[str]  #: Left as they were.
    unexpected: list[str]  #: Not loaded.


def dict_of(entries: Entries, *, full: bool) -> dict[str, torch.Tensor]:
    tensors = {name: tensor for name, tensor, _ in entries}
    if full:
        return tensors
    state = ShardedStateDict(tensors)
    state.placements = {name: Placement(*place) for name, _, place in entries if place}
    return state


def entries_of(state: Mapping[str, torch.Tensor]) -> Entries:
    for name, tensor in state.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise refuse(
                f"{name!r} in the state dict is a {type(tensor).__name__}; expected tensors by name"
            )
    placements = getattr(state, "placements", {})
    # An entry of another sharded model's own state_dict() must be gathered first.
    return [
        (
            name,
            tensor if _C.is_split(tensor) or not _C.is_managed(tensor) else tensor.detach().clone(),
            placements.get(name),
        )
        for name, tensor in state.items()
    ]


def full_state_dict(
    module: nn.Module, *, rank0_only: bool = False, cpu_offload: bool = False
) -> dict[str, torch.Tensor]:
    """Copies of the whole parameters, and of rank 0's buffers and ignored parameters."""
    return dict_of(_C.state_dict(mirror_of(module), True, rank0_only, cpu_offload), full=True)


def sharded_state_dict(module: nn.Module, *, cpu_offload: bool = False) -> dict[str, torch.Tensor]:
    """Copies of this rank's shards and of its own buffers. A rank may call it alone."""
    return dict_of(_C.state_dict(mirror_of(module), False, False, cpu_offload), full=False)


def load_state_dict(
    module: nn.Module,
    state: Mapping[str, torch.Tensor] | None,
    *,
    strict: bool = True,
    rank0_only: bool = False,
) -> LoadReport:
    """Takes either kind. With `rank0_only`, the other ranks may pass None."""
    entries = entries_of(state or {})
    return LoadReport(*_C.load_state_dict(mirror_of(module), entries, strict, rank0_only))


def update_ema(average: nn.Module, model: nn.Module, decay: float) -> None:
    """`average = decay * average + (1 - decay) * model`, for a `copy.deepcopy` of the model."""
    _C.update_ema(mirror_of(average), mirror_of(model), decay)


def refresh_copy(copy: nn.Module | None, model: nn.Module, *, rank: int | None = None) -> None:
    """Writes the whole model into a plain instance, on one rank or on all."""
    _C.refresh_copy(None if copy is None else mirror_of(copy), mirror_of(model), rank)


def _renamed(module: nn.Module, rename: Callable[[str], str | None] | None) -> dict[str, str]:
    return {name: rename(name) or "" for name in state_names(module)} if rename else {}


def load_pretrained(
    path: Path,
    module: nn.Module,
    *,
    strict: bool = True,
    rename: Callable[[str], str | None] | None = None,
) -> LoadReport:
    """Reads a Hugging Face folder's weights. `rename` gives a model's name as the files have it."""
    names = _renamed(module, rename)
    return LoadReport(*_C.load_pretrained(path, mirror_of(module), strict, names))


def save_pretrained(
    folder: Path,
    module: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    max_file_bytes: int = 5_000_000_000,
    rename: Callable[[str], str | None] | None = None,
) -> None:
    """Replaces a Hugging Face folder's weights, a unit at a time, and leaves its other files."""
    _C.save_pretrained(folder, mirror_of(module), dtype, max_file_bytes, _renamed(module, rename))

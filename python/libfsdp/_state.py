"""A model's parameters, buffers and extra state, under the plain model's names.

Except where noted, every rank makes these calls, and they raise on every rank or on none.
"""

import os
from collections.abc import Container, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ._engine import _C, refuse
from ._extra_state import copy_extra_state, extra_keys_of, extra_state_of, restore_extra_state
from ._mirror import mirror_of
from ._packing import from_rank_0
from ._records import rank_of

Path = str | os.PathLike[str]
Entries = list[tuple[str, torch.Tensor, tuple[list[int], int, list[int]] | None]]


class Placement(NamedTuple):
    """Says where a rank's rows lie in the whole tensor. A zero-dim tensor counts as one row."""

    #: The shape of the whole tensor.
    whole_sizes: list[int]
    #: The index along dim 0 of this rank's first row.
    first_row: int


class ShardedStateDict(dict[str, torch.Tensor]):
    """The dict that `sharded_state_dict` returns."""

    #: Has an entry for each tensor that holds only this rank's rows. All other tensors are whole.
    placements: dict[str, Placement]
    #: For each of those that holds only a part of its rows, where that begins from dim 1 on.
    within_rows: dict[str, list[int]]


@dataclass
class LoadReport:
    """The keys that didn't match in a load with `strict=False`."""

    #: Keys that the model or optimizer has and the source lacks. They keep their values.
    missing: list[str]
    #: Keys that only the source has. They were not loaded.
    unexpected: list[str]


def dict_of(entries: Entries, *, full: bool) -> dict[str, torch.Tensor]:
    tensors = {name: tensor for name, tensor, _ in entries}
    if full:
        return tensors
    state = ShardedStateDict(tensors)
    state.placements = {name: Placement(*place[:2]) for name, _, place in entries if place}
    state.within_rows = {name: place[2] for name, _, place in entries if place and place[2]}
    return state


def _is_gathered_on_use(tensor: torch.Tensor) -> bool:
    return _C.is_managed(tensor) and not _C.is_sharded(tensor)


def entries_of(state: Mapping[str, torch.Tensor], *, but: Container[str] = ()) -> Entries:
    tensors = {name: tensor for name, tensor in state.items() if name not in but}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise refuse(
                f"{name!r} in the state dict is a {type(tensor).__name__}; expected tensors by name"
            )
    placements = {
        name: (*place, getattr(state, "within_rows", {}).get(name, []))
        for name, place in getattr(state, "placements", {}).items()
    }
    # An entry of another sharded model's own state_dict() must be gathered first.
    return [
        (
            name,
            tensor.detach().clone() if _is_gathered_on_use(tensor) else tensor,
            placements.get(name),
        )
        for name, tensor in tensors.items()
    ]


def _get(module: nn.Module, full: bool, rank0_only: bool, cpu_offload: bool) -> dict[str, Any]:
    mirror, extra = mirror_of(module), deepcopy(extra_state_of(module))
    state = dict_of(_C.state_dict(mirror, full, rank0_only, cpu_offload), full=full)
    if not rank0_only or rank_of(module) == 0:
        for key, value in extra.items():
            state[key] = value.cpu() if cpu_offload and isinstance(value, torch.Tensor) else value
    return state


def full_state_dict(
    module: nn.Module, *, rank0_only: bool = False, cpu_offload: bool = False
) -> dict[str, Any]:
    """Gathers the model, and returns copies of its whole parameters. Every rank must call it.

    The result also has rank 0's buffers and this rank's extra state. With `rank0_only`, the other
    ranks get an empty result. With `cpu_offload`, tensors move to the CPU as they arrive, so the
    device holds about one unit at a time.
    """
    return _get(module, True, rank0_only, cpu_offload)


def sharded_state_dict(module: nn.Module, *, cpu_offload: bool = False) -> dict[str, Any]:
    """Returns copies of this rank's rows, buffers and extra state. One rank may call it alone.

    The result can be loaded only on the same rank, with the same mesh and units. With
    `cpu_offload`, the copies are on the CPU.
    """
    return _get(module, False, False, cpu_offload)


def load_state_dict(
    module: nn.Module,
    state: Mapping[str, Any] | None,
    *,
    strict: bool = True,
    rank0_only: bool = False,
) -> LoadReport:
    """Loads a full or sharded state dict into the model. Every rank must call it.

    State that doesn't fit raises `UsageError`. With `strict=False`, missing and unexpected keys are
    returned instead. With `rank0_only`, rank 0 sends its full state dict to the other ranks, which
    may pass None.
    """
    mirror, state, keys = mirror_of(module), state or {}, extra_keys_of(module)
    extra = {key: state[key] for key in keys if key in state}
    entries = entries_of(state, but=extra)
    extra = from_rank_0(module, extra) if rank0_only and keys else deepcopy(extra)
    absent = [key for key in keys if key not in extra]
    if strict and absent:
        raise refuse(
            f"the state dict lacks '{absent[0]}', which the module's state_dict() holds. To load "
            "the rest, pass strict=False."
        )
    missing, unexpected = _C.load_state_dict(mirror, entries, strict, rank0_only)
    left = restore_extra_state(module, extra, strict=strict)
    return LoadReport(missing + absent, unexpected + left)


def stream_weights(
    model: nn.Module, *, dtype: torch.dtype | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each name of `state_dict()` with its whole tensor, as for an inference engine.

    Parameters come unit by unit, and the next unit is gathered while you work on one, so at most
    two are in memory unless you keep them. This rank's own buffers come last. Each tensor is a
    plain copy on the world's device. With `dtype`, floating-point tensors are cast before they are
    sent. Every rank must call it, and take the same number of weights.
    """
    return iter(_C.WeightStream(mirror_of(model), dtype).next, None)


def update_ema(average: nn.Module, model: nn.Module, decay: float) -> None:
    """Sets `average = decay * average + (1 - decay) * model`. Every rank must call it.

    `average` must be sharded like the model, as a `copy.deepcopy` of it is. Buffers, and what
    `get_extra_state` returns, are copied. A `decay` of 0 copies everything.
    """
    _C.update_ema(mirror_of(average), mirror_of(model), decay)
    copy_extra_state(average, model)


def refresh_copy(copy: nn.Module | None, model: nn.Module, *, rank: int | None = None) -> None:
    """Writes a sharded model's whole weights into `copy`, a plain second instance of the model.

    Every rank must call it. If `rank` is given, only that rank's copy is written, and the others
    may pass None. Between calls, any thread may use the copy without the other ranks.
    """
    _C.refresh_copy(None if copy is None else mirror_of(copy), mirror_of(model), rank)
    if copy is not None and rank in (None, rank_of(model)):
        copy_extra_state(copy, model)

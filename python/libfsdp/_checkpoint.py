"""Checkpoints, in the format that C++ programs write and read.

`model` and `optimizer` are each one object, or a dict of several by name. Every rank makes these
calls, and they raise on every rank or on none.
"""

import pathlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import Unpack

from ._engine import _C, refuse
from ._extra_state import compare_keys, extra_keys_of, extra_state_of, restore_extra_state
from ._mirror import mirror_of
from ._optimizer_state import follow_mirror, mirror_optimizer, missing_extra_state
from ._packing import pack, unpack
from ._records import world_of
from ._state import LoadReport, Path

Item = TypeVar("Item")
Models = nn.Module | Mapping[str, nn.Module]
Optimizers = Optimizer | Mapping[str, Optimizer] | None

# Extra state goes under these and its object's name: rank 0's among the values, which load on any
# number of ranks, and the other ranks' among their own.
_MODEL, _OPTIMIZER = _RESERVED = "libfsdp.model.", "libfsdp.optimizer."
# Files of an earlier format, or of another library, leave an object's extra state as it is.
_FIRST_WITH_EXTRA_STATE = 2


class SaveOptions(TypedDict, total=False):
    step: int | None
    values: Mapping[str, object]  #: Rank 0's are saved.
    rank_values: Mapping[str, object]  #: Each rank's own are.
    generators: Mapping[str, torch.Generator]  #: The default ones always are.
    keep_last: int | None


@dataclass
class LoadedCheckpoint(LoadReport):
    step: int | None
    saved_ranks: int
    values: dict[str, Any]
    rank_values: dict[str, Any]  #: Empty on another number of ranks.


def _by_name(given: Item | Mapping[str, Item] | None) -> dict[str, Item]:
    return {} if given is None else dict(given) if isinstance(given, Mapping) else {"": given}


def _subjects(
    model: Models,
    mirrors: Mapping[str, tuple[_C.Optimizer, object]],
    generators: Mapping[str, torch.Generator] | None,
) -> _C.Subjects:
    return _C.Subjects(
        {name: mirror_of(each) for name, each in _by_name(model).items()},
        {name: mirror for name, (mirror, _) in mirrors.items()},
        dict(generators or {}),
    )


def _place_of(model: Models) -> tuple[int, int]:
    """This rank, and the number of ranks."""
    worlds = [world for each in _by_name(model).values() if (world := world_of(each))]
    return (worlds[0].rank(), worlds[0].size()) if worlds else (0, 1)


def _without_extra_state(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not name.startswith(_RESERVED)}


def _within(name: str, keys: list[str]) -> list[str]:
    return [f"{name}.{key}" if name else key for key in keys]


def _save(
    folder: Path,
    model: Models,
    optimizer: Optimizers,
    in_background: bool,
    /,
    *,
    step: int | None = None,
    values: Mapping[str, object] | None = None,
    rank_values: Mapping[str, object] | None = None,
    generators: Mapping[str, torch.Generator] | None = None,
    keep_last: int | None = None,
) -> _C.PendingSave | None:
    mirrors = {
        name: mirror_optimizer(each, to_load=False) for name, each in _by_name(optimizer).items()
    }
    subjects = _subjects(model, mirrors, generators)
    values, rank_values = dict(values or {}), dict(rank_values or {})
    for key in [*values, *rank_values]:
        if str(key).startswith(_RESERVED):
            raise refuse(f"can't save value '{key}': such names are kept for extra state")
    own = values if _place_of(model)[0] == 0 else rank_values
    for name, module in _by_name(model).items():
        own.update(pack(_MODEL + name, extra_state_of(module)))
    for name, (_, extra) in mirrors.items():
        own.update(pack(_OPTIMIZER + name, extra))
    return _C.save_checkpoint(folder, subjects, step, values, rank_values, keep_last, in_background)


def save_checkpoint(
    folder: Path, model: Models, optimizer: Optimizers = None, **options: Unpack[SaveOptions]
) -> None:
    """If it fails or is killed, the folder holds the old checkpoint or the new one, whole."""
    _save(folder, model, optimizer, False, **options)


def save_checkpoint_async(
    folder: Path, model: Models, optimizer: Optimizers = None, **options: Unpack[SaveOptions]
) -> _C.PendingSave:
    """Writes on another thread. If it fails, the next save, load or `wait()` raises."""
    return cast(_C.PendingSave, _save(folder, model, optimizer, True, **options))


def load_checkpoint(
    folder: Path,
    model: Models,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
    generators: Mapping[str, torch.Generator] | None = None,
) -> LoadedCheckpoint:
    """Loads at any world size, mesh or wrapping, or into plain models."""
    models, optimizers = _by_name(model), _by_name(optimizer)
    mirrors = {name: mirror_optimizer(each, to_load=True) for name, each in optimizers.items()}
    subjects = _subjects(model, mirrors, generators)
    keys = {name: extra_keys_of(module) for name, module in models.items()}

    def review(values: dict[str, Any], version: int) -> tuple[list[str], list[str]]:
        missing: list[str] = []
        unexpected: list[str] = []
        if version < _FIRST_WITH_EXTRA_STATE:
            return missing, unexpected
        for name in models:
            lacking, left = compare_keys(keys[name], values.get(_MODEL + name, {}))
            missing += _within(name, lacking)
            unexpected += _within(name, left)
        for name, (_, present) in mirrors.items():
            missing += _within(
                name, missing_extra_state(present, values.get(_OPTIMIZER + name, {}))
            )
        return missing, unexpected

    found, version = _C.load_checkpoint(folder, subjects, strict, review)
    loaded, (rank, ranks) = LoadedCheckpoint(*found), _place_of(model)
    own = loaded.rank_values if rank > 0 and ranks == loaded.saved_ranks else loaded.values
    for name, each in optimizers.items():
        extra = unpack(_OPTIMIZER + name, own)
        follow_mirror(each, mirrors[name][0], extra if version >= _FIRST_WITH_EXTRA_STATE else None)
    for name, module in models.items():
        left = restore_extra_state(module, unpack(_MODEL + name, own), strict=strict)
        loaded.unexpected += [key for key in _within(name, left) if key not in loaded.unexpected]
    loaded.values = _without_extra_state(loaded.values)
    loaded.rank_values = _without_extra_state(loaded.rank_values)
    return loaded


def latest_checkpoint(parent: Path) -> pathlib.Path | None:
    """The last that was saved with an optimizer, or else the last. Any rank may call it."""
    return _C.latest_checkpoint(parent)


def keep_last_checkpoints(parent: Path, count: int) -> None:
    """As `keep_last`, for the series of the latest checkpoint that has a number in its name."""
    _C.keep_last_checkpoints(parent, count)

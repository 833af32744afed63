"""Checkpoints, in the format that C++ programs write and read.

`model` and `optimizer` are each one object, or a dict of several by name. Every rank makes these
calls, and they raise on every rank or on none.
"""

import pathlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, TypeVar, cast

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
    #: The training step, which a load returns in `LoadedCheckpoint.step`.
    step: int | None
    #: Values of your own that are the same on all ranks. Rank 0's are saved. Each is None, a bool,
    #: a number, a string, a tensor, or a list, tuple or dict of those.
    values: Mapping[str, object]
    #: Values of your own that differ between ranks. Each rank's are saved.
    rank_values: Mapping[str, object]
    #: Random-number generators of your own, by name. The default generators are always saved.
    generators: Mapping[str, torch.Generator]
    #: After the save, deletes all but this many of the most recently saved checkpoints of the same
    #: series. A series is the folders with one parent whose names differ only in their number, such
    #: as `step-100` and `step-200`.
    keep_last: int | None


@dataclass
class LoadedCheckpoint(LoadReport):
    """What `load_checkpoint` returns: the keys that didn't match, and what the save stored."""

    #: The step that was given to the save, if any.
    step: int | None
    #: The number of ranks that wrote the checkpoint, or 0 if another library wrote it.
    saved_ranks: int
    #: The saved `values`. Any tensors among them are on the CPU.
    values: dict[str, Any]
    #: This rank's saved `rank_values`. It is empty if the number of ranks has changed.
    rank_values: dict[str, Any]
    #: Whether `load_latest_checkpoint` has found it in the hosts' memory, and not on disk.
    from_memory: bool = False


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
    manner: Literal["now", "in background", "in memory"],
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
    return _C.save_checkpoint(folder, subjects, step, values, rank_values, keep_last, manner)


def save_checkpoint(
    folder: Path, model: Models, optimizer: Optimizers = None, **options: Unpack[SaveOptions]
) -> None:
    """Writes a checkpoint to a folder that all ranks can reach. Every rank must call it.

    `model` and `optimizer` are each one object, or a dict of several by name. If the save fails,
    every rank raises. Even if it is killed, the folder holds either the complete old checkpoint or
    the complete new one.
    """
    _save(folder, model, optimizer, "now", **options)


def save_checkpoint_async(
    folder: Path, model: Models, optimizer: Optimizers = None, **options: Unpack[SaveOptions]
) -> _C.PendingSave:
    """Does the same as `save_checkpoint`, but writes on another thread while training goes on.

    It returns once this rank's part of `model` and `optimizer` is copied to host memory. If the
    save fails, the result's `wait()` raises the error, or else the next save or load does.
    """
    return cast(_C.PendingSave, _save(folder, model, optimizer, "in background", **options))


def save_checkpoint_in_memory(
    parent: Path, model: Models, optimizer: Optimizers = None, **options: Unpack[SaveOptions]
) -> _C.PendingSave:
    """Keeps a checkpoint in the hosts' memory, for `load_latest_checkpoint` to resume from.

    Each rank's part of `model` and `optimizer` stays on its own host, and another thread copies it
    to the next host while training goes on, so any one host may be lost. `parent` is the folder of
    the job's checkpoints on disk. Each save replaces the one before, so there is no `keep_last`.
    An exit with status 0 frees the memory. Every rank must call it.
    """
    return cast(_C.PendingSave, _save(parent, model, optimizer, "in memory", **options))


def load_checkpoint(
    folder: Path,
    model: Models,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
    generators: Mapping[str, torch.Generator] | None = None,
) -> LoadedCheckpoint:
    """Restores models and optimizers from a checkpoint. Every rank must call it.

    `model` and `optimizer` are each one object, or a dict of several by name. The number of ranks,
    the mesh and the units may differ from those of the save, and a model may be plain. `generators`
    are restored by name, and the default generators whenever an optimizer is.

    A damaged file raises `CheckpointError`, and state that doesn't fit raises `UsageError`. With
    `strict=False`, missing and unexpected keys are returned instead.
    """
    return cast(LoadedCheckpoint, _load(folder, model, optimizer, strict, generators, latest=False))


def load_latest_checkpoint(
    parent: Path,
    model: Models,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
    generators: Mapping[str, torch.Generator] | None = None,
) -> LoadedCheckpoint | None:
    """Resumes a job from memory or from disk, or returns None. Every rank must call it.

    It loads the job's checkpoint in memory, if the hosts still have all of one that was saved after
    the `latest_checkpoint` in `parent`, and otherwise that one. `model`, `optimizer`, `strict` and
    `generators` are as for `load_checkpoint`.
    """
    return _load(parent, model, optimizer, strict, generators, latest=True)


def _load(
    folder: Path,
    model: Models,
    optimizer: Optimizers,
    strict: bool,
    generators: Mapping[str, torch.Generator] | None,
    *,
    latest: bool,
) -> LoadedCheckpoint | None:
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

    if (result := _C.load_checkpoint(folder, subjects, strict, review, latest)) is None:
        return None
    found, version = result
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
    """Returns the checkpoint in `parent` to resume from, or None. One rank may call it alone.

    That is the last one saved with an optimizer, or if none has an optimizer, the last one saved.
    """
    return _C.latest_checkpoint(parent)


def keep_last_checkpoints(parent: Path, count: int) -> None:
    """Deletes old checkpoints as `save_checkpoint`'s `keep_last` does. One rank may call it alone.

    It keeps `count` checkpoints in the series of the latest one that has a number in its name.
    """
    _C.keep_last_checkpoints(parent, count)

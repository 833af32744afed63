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

from ._engine import _C
from ._mirror import mirror_of
from ._optimizer_state import follow_mirror, mirror_optimizer
from ._state import LoadReport, Path

Item = TypeVar("Item")
Models = nn.Module | Mapping[str, nn.Module]
Optimizers = Optimizer | Mapping[str, Optimizer] | None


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
    optimizer: Optimizers,
    generators: Mapping[str, torch.Generator] | None,
    *,
    to_load: bool,
) -> tuple[_C.Subjects, dict[str, _C.Optimizer]]:
    models = {name: mirror_of(each) for name, each in _by_name(model).items()}
    mirrors = {
        name: mirror_optimizer(each, to_load=to_load) for name, each in _by_name(optimizer).items()
    }
    return _C.Subjects(models, mirrors, dict(generators or {})), mirrors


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
    subjects, _ = _subjects(model, optimizer, generators, to_load=False)
    return _C.save_checkpoint(
        folder,
        subjects,
        step,
        dict(values or {}),
        dict(rank_values or {}),
        keep_last,
        in_background,
    )


def save_checkpoint(
    folder: Path, model: Models, optimizer: Optimizers = None, **options: Unpack[SaveOptions]
) -> None:
    """If it fails or is killed, a checkpoint that was in the folder is still whole."""
    _save(folder, model, optimizer, False, **options)


def save_checkpoint_async(
    folder: Path, model: Models, optimizer: Optimizers = None, **options: Unpack[SaveOptions]
) -> _C.PendingSave:
    """Writes on another thread. The end of the program waits for it, and reports a failure."""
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
    subjects, mirrors = _subjects(model, optimizer, generators, to_load=True)
    loaded = LoadedCheckpoint(*_C.load_checkpoint(folder, subjects, strict))
    for name, each in _by_name(optimizer).items():
        follow_mirror(each, mirrors[name])
    return loaded


def latest_checkpoint(parent: Path) -> pathlib.Path | None:
    """The checkpoint in `parent` with the highest step. Any rank may call it."""
    return _C.latest_checkpoint(parent)


def keep_last_checkpoints(parent: Path, count: int) -> None:
    """Of the checkpoints whose names end in a digit, removes all but the `count` latest."""
    _C.keep_last_checkpoints(parent, count)

"""Keeps the units in step with a model that gains parameters after `fully_shard`.

A parameter that gets another shape or dtype needs nothing from here: the engine sees that itself.
"""

import functools
import weakref
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from ._copy import Shard
from ._engine import _C
from ._mirror import Mirror
from ._records import RECORD, Record, Tree, record_of
from ._table import tables_below


def watch_tree(root: nn.Module, shard: Shard) -> None:
    """After `fully_shard`. A root that was sharded before stays in its tree."""
    record = record_of(root)
    tree = (record and record.tree) or Tree(weakref.ref(root), functools.partial(_follow, shard))
    for module in root.modules():
        if (record := vars(module).get(RECORD)) and record.unit:
            record.tree = tree


def refresh_controls(root: nn.Module) -> None:
    """Each unit's module learns of the units and the tables that are now below it."""
    record = record_of(root)
    top = record.tree.root() if record and record.tree else None
    mirror = Mirror()
    mirror.add(root if top is None else top)
    for module, record in _units_below(root if top is None else top):
        record.controls = _C.Controls(mirror.nodes[module])
        record.tables = tables_below(module)


def _units_below(root: nn.Module) -> Iterator[tuple[nn.Module, Record]]:
    """Children come before their parent."""
    for module in reversed(list(root.modules())):
        if (record := vars(module).get(RECORD)) and record.controls:
            yield module, record


def _gains_of(module: nn.Module) -> Iterator[nn.Parameter]:
    """Down to the next units: parameters that have no unit, or whose module is new."""
    record = vars(module).get(RECORD)
    for parameter in module.parameters(recurse=False):
        if not _C.is_ignored(parameter) and not (record and _C.handle_and_shard(parameter)):
            yield parameter
    for child in module.children():
        below = vars(child).get(RECORD)
        if not below or (below.unit and not below.controls):
            yield from _gains_of(child)


def _follow(shard: Shard, root: nn.Module, frozen: bool) -> None:
    top = record_of(root)
    if top is None or top.unit is None or top.tree is None or _C.is_recomputing():
        return
    if any(entered for calls in top.calls.values() for entered in calls):
        return  # The root is in mid-forward.
    top.tree.has_changed = False
    units = list(_units_below(root))
    if not any(frozen or p.requires_grad for module, _ in units for p in _gains_of(module)):
        return
    for module, record in units:
        if record.unit and (parameters := list(_gains_of(module))):
            syncs = record.unit.sync_batch_norm or top.unit.sync_batch_norm
            # Such as quantized weights, which can't be sharded.
            foreign = [p for p in parameters if type(p) is not nn.Parameter and not p.requires_grad]
            gradients = _take_gradients(parameters)
            try:
                shard([module], replace(record.unit, sync_batch_norm=syncs), None, [], foreign)
            finally:
                for parameter, gradient in gradients:
                    parameter.grad = gradient


def _take_gradients(parameters: list[nn.Parameter]) -> list[tuple[nn.Parameter, torch.Tensor]]:
    taken = [(p, p.grad) for p in parameters if p.grad is not None and not _C.handle_and_shard(p)]
    for parameter, _ in taken:
        parameter.grad = None
    return taken

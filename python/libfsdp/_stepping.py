"""Stepping an optimizer during backward."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ._engine import _C, refuse
from ._mirror import mirror_of
from ._scope import closing
from ._stock_optimizers import rebind_optimizer
from .optim import Muon

_NEED_WHOLE_PARAMETERS = (Muon, torch.optim.Muon, torch.optim.Adafactor, torch.optim.LBFGS)


@contextmanager
def step_in_backward(module: nn.Module, *optimizers: Optimizer) -> Iterator[None]:
    """Inside a `with` block, each backward steps the optimizers itself. Every rank must enter it.

    It steps one unit at a time, as soon as that unit's gradients are reduced, and then frees those.
    The weights come out the same as from a step after backward. Hooks on the parameters run as
    their unit is reduced too, before its step.

    To accumulate gradients, run the earlier backwards outside the block, or under `no_sync`. It
    raises `UsageError` for an optimizer that needs whole parameters, such as Muon, and so does any
    later use of a freed gradient, such as clipping.
    """
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, _NEED_WHOLE_PARAMETERS):
            raise refuse(
                "step_in_backward takes only optimizers that work element by element, and got "
                f"{type(optimizer).__name__}. Step it after backward."
            )
        rebind_optimizer(optimizer)

    def step(shards: list[torch.Tensor]) -> None:
        for optimizer in optimizers:
            _step_only(optimizer, set(shards))

    parameters = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    with closing(_C.SteppingScope(mirror_of(module), parameters, step)):
        yield


def _step_only(optimizer: Optimizer, chosen: set[torch.Tensor]) -> None:
    """Other parameters may have gradients too, from an earlier backward."""
    groups, before = optimizer.param_groups, _shared_state(optimizer)
    lists = [group["params"] for group in groups]
    try:
        for group in groups:
            group["params"] = [parameter for parameter in group["params"] if parameter in chosen]
        if any(group["params"] for group in groups):
            optimizer.step()
    finally:
        for group, parameters in zip(groups, lists, strict=True):
            group["params"] = parameters
    if changed := _shared_state(optimizer) - before:
        field = min(name for name, _ in changed)
        raise refuse(
            f"a step of {type(optimizer).__name__} changes its '{field}', which belongs to no one "
            "parameter, so it can't step one unit at a time. Step it after backward."
        )


def _shared_state(optimizer: Optimizer) -> set[tuple[str, object]]:
    """Its numbers, and the versions of its tensors, outside the state of each parameter."""
    named = {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
    tables: list[dict[Any, object]] = [vars(optimizer), named, *optimizer.param_groups]
    tables += [value for value in named.values() if isinstance(value, dict)]
    return {
        (name, (place, (id(value), value._version) if isinstance(value, torch.Tensor) else value))
        for place, table in enumerate(tables)
        for name, value in table.items()
        if isinstance(value, torch.Tensor) or type(value) in (int, float)
    }

"""Looks at each `torch.optim` optimizer before it first steps a sharded model."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ._dtensor import from_real_dtensor, is_real_dtensor, stand_ins
from ._engine import _C, never_compiled, refuse

# Fields of stock optimizers that a zero-dim parameter's state could be mistaken for.
_SCALARS = ("step", "mu_product", "eta", "mu")

_roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_checked: weakref.WeakKeyDictionary[Optimizer, tuple[object, int]] = weakref.WeakKeyDictionary()


def watch_optimizers(roots: list[nn.Module]) -> None:
    _roots.update(roots)
    _checked.clear()


@never_compiled
def before_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    state, counted = _checked.get(optimizer, (None, 0))
    if state is not optimizer.state or counted != count:  # A load replaces the state.
        rebind_optimizer(optimizer)
        _checked[optimizer] = (optimizer.state, count)


def rebind_optimizer(optimizer: Optimizer) -> None:
    """Makes an optimizer train the shards, and keeps only this rank's rows of any whole state.

    You rarely need to call it, since the optimizer's first step does, as does a save or a load. It
    raises `UsageError` for SparseAdam, and for a trained parameter that is neither in a unit nor
    ignored.
    """
    for group in optimizer.param_groups:
        group["params"][:] = [stand_ins.get(p, p) for p in group["params"]]  # type: ignore[no-untyped-call]
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    pairs = {p: pair for p in parameters if (pair := _C.handle_and_shard(p))}
    _refuse_strays([p for p in parameters if p not in pairs], beside_shards=bool(pairs))
    if pairs and isinstance(optimizer, torch.optim.SparseAdam):
        raise refuse("SparseAdam needs sparse gradients, and reduced ones are dense. Use Adam.")
    for parameter, (_, shard) in pairs.items():
        if parameter in optimizer.state:
            optimizer.state[shard] = _rows_of(optimizer.state.pop(parameter), shard)
    for group in optimizer.param_groups:
        group["params"][:] = [pairs[p][1] if p in pairs else p for p in group["params"]]


def _rows_of(state: dict[str, Any], shard: torch.Tensor) -> dict[str, Any]:
    for field, value in state.items():
        if is_real_dtensor(value):
            value = state[field] = from_real_dtensor(value, shard)
        if (
            isinstance(value, torch.Tensor)
            and value.shape == shard.shape
            and field not in _SCALARS
            and not _C.is_managed(value)
        ):
            state[field] = _C.cut_state(value, shard)
    return state


def _names_of(parameters: set[torch.Tensor]) -> list[str]:
    return [name for root in list(_roots) for name, p in root.named_parameters() if p in parameters]


def _describe(parameters: set[torch.Tensor]) -> str:
    if names := _names_of(parameters):
        return f"'{max(names, key=len)}'"
    return f"a parameter of shape {min(list(p.shape) for p in parameters)}"


def _refuse_strays(plain: list[torch.Tensor], *, beside_shards: bool) -> None:
    strays = {p for p in plain if p.requires_grad and not _C.is_ignored(p)}
    if strays and (beside_shards or _names_of(strays)):
        raise refuse(
            f"the optimizer trains {_describe(strays)}, which is in no unit, so the ranks would "
            "not train it together. Call fully_shard on the root module, or name this one in "
            "ignored_params."
        )


def step_adafactor(
    original: Callable[..., object],
    parameters: list[torch.Tensor],
    *lists: Any,  # noqa: ANN401
    **options: Any,  # noqa: ANN401
) -> object:
    """Stands in for the function behind `torch.optim.Adafactor`, which would gather each matrix."""
    if not any(map(_C.is_sharded, parameters)):
        return original(parameters, *lists, **options)
    _, *tensors, steps = lists
    before = [(int(step), [each[i] for each in tensors]) for i, step in enumerate(steps)]
    numbers = {
        "lr": float(options["lr"]),
        "eps1": -1 if options["eps1"] is None else options["eps1"],
    }
    after = _C.step_adafactor(parameters, before, options | numbers)
    for step, (_, olds), (_, news) in zip(steps, before, after, strict=True):
        step += 1
        for old, new in zip(olds, news, strict=True):
            if new is not old:
                old.copy_(new)
    return None

"""Looks at each `torch.optim` optimizer before it first steps a sharded model."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._engine import _C, never_compiled, refuse

# They compute from a parameter's shape, or need sparse gradients.
_NOT_ELEMENT_WISE = ("LBFGS", "Adafactor", "Muon", "SparseAdam")
# Fields of stock optimizers that a zero-dim parameter's state could be mistaken for.
_SCALARS = ("step", "mu_product", "eta", "mu")

_roots: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_checked: weakref.WeakKeyDictionary[Optimizer, tuple[object, int]] = weakref.WeakKeyDictionary()
_watching: list[object] = []


def watch_optimizers(roots: list[nn.Module]) -> None:
    if not _watching:
        _watching.append(register_optimizer_step_pre_hook(_before_step))
    _roots.update(roots)
    _checked.clear()


@never_compiled
def _before_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    state, counted = _checked.get(optimizer, (None, 0))
    if state is not optimizer.state or counted != count:  # A load replaces the state.
        rebind_optimizer(optimizer)
        _checked[optimizer] = (optimizer.state, count)


def rebind_optimizer(optimizer: Optimizer) -> None:
    """Gives the optimizer the shards in place of whole parameters, and cuts whole state to rows.

    Its first step does this by itself, and so does a save or a load.
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    twins = {p: pair for p in parameters if (pair := _C.twins_of(p))}
    _refuse_strays([p for p in parameters if p not in twins], beside_shards=bool(twins))
    for name in _NOT_ELEMENT_WISE:
        if isinstance(optimizer, getattr(torch.optim, name)) and any(
            _C.is_split(shard) for _, shard in twins.values()
        ):
            raise refuse(
                f"{name} can't be right on shards, which are some rows of each parameter. Use an "
                "element-wise optimizer, or libfsdp.replicate for these parameters."
            )
    for parameter, (whole, shard) in twins.items():
        if parameter in optimizer.state:
            optimizer.state[shard] = _rows_of(optimizer.state.pop(parameter), whole, shard)
    for group in optimizer.param_groups:
        group["params"][:] = [twins[p][1] if p in twins else p for p in group["params"]]
    if twins and _keep_rows_known not in optimizer._optimizer_state_dict_post_hooks.values():
        optimizer.register_state_dict_post_hook(_keep_rows_known, prepend=True)


def _rows_of(state: dict[str, Any], whole: torch.Tensor, shard: torch.Tensor) -> dict[str, Any]:
    for field, value in state.items():
        if (
            isinstance(value, torch.Tensor)
            and value.shape == whole.shape
            and field not in _SCALARS
            and not _C.is_managed(value)
        ):
            state[field] = _C.shard_tensor(value, shard)
    return state


def _refuse_strays(plain: list[torch.Tensor], *, beside_shards: bool) -> None:
    strays = {p for p in plain if p.requires_grad and not _C.is_ignored(p)}
    if not strays:
        return
    names = [name for root in list(_roots) for name, p in root.named_parameters() if p in strays]
    if names or beside_shards:
        shape = list(next(p for p in plain if p in strays).shape)
        which = f"'{max(names, key=len)}'" if names else f"a parameter of shape {shape}"
        raise refuse(
            f"the optimizer trains {which}, which is in no unit, so the ranks would not train it "
            "together. Call fully_shard on the root module once it has all its parameters, or "
            "name this one in ignored_params."
        )


class Rows(torch.Tensor):
    """An entry of an optimizer's `state_dict()`. A plain deep copy would forget that it is rows."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        return torch.Tensor._make_subclass(Rows, self.clone())


def _keep_rows_known(_optimizer: Optimizer, saved: dict[str, Any]) -> None:
    def known(value: object) -> object:
        if isinstance(value, torch.Tensor) and _C.is_split(value):
            return torch.Tensor._make_subclass(Rows, value)
        return value

    saved["state"] = {
        key: {field: known(value) for field, value in state.items()}
        if isinstance(state, dict)
        else state
        for key, state in saved["state"].items()
    }

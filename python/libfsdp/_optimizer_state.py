"""A `torch.optim` optimizer's state and options, under the model's names."""

from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch import nn
from torch.optim import Optimizer

from ._engine import _C, refuse
from ._mirror import mirror_of
from ._state import LoadReport, dict_of, entries_of
from ._stock_optimizers import rebind_optimizer

# These say how to compute a step, and stay as the loading program has them.
_NOT_SAVED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


class OptimizerStateDict(TypedDict):
    type: str
    param_groups: list[dict[str, Any]]  #: The options, and under "params" the names.
    scalar_fields: list[str]
    state: dict[str, torch.Tensor]  #: Named `<parameter>.<field>`.


def _implied(optimizer: Optimizer) -> dict[str, bool]:
    """Options that LibTorch's optimizers lack. They are saved only if they differ from these."""
    decoupled = isinstance(optimizer, torch.optim.AdamW)
    return {"maximize": False, "decoupled_weight_decay": decoupled}


def _plain(option: object) -> object:
    if isinstance(option, tuple):
        return tuple(map(_plain, option))
    return option.item() if isinstance(option, torch.Tensor) and option.numel() == 1 else option


def _tensors_of(state: Mapping[str, object]) -> dict[str, torch.Tensor]:
    tensors = {}
    for field, value in state.items():
        if isinstance(value, torch.Tensor):
            tensors[field] = value
        elif type(value) in _NUMBERS:
            tensors[field] = torch.tensor(value, dtype=_NUMBERS[type(value)], device="cpu")
        elif value is not None:
            kind = type(value).__name__
            raise refuse(f"the optimizer's '{field}' is a {kind}; expected a tensor or a number")
    return tensors


def mirror_optimizer(optimizer: Optimizer, *, to_load: bool) -> _C.Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise refuse(f"expected a torch.optim.Optimizer, and got {type(optimizer).__name__}")
    rebind_optimizer(optimizer)
    mirror, implied = _C.Optimizer(type(optimizer).__name__), _implied(optimizer)
    for group in optimizer.param_groups:
        options = {
            name: _plain(value)
            for name, value in group.items()
            if name not in _NOT_SAVED and not (name in implied and value == implied[name])
        }
        states = [
            {} if to_load else _tensors_of(optimizer.state.get(p, {})) for p in group["params"]
        ]
        mirror.add_group(group["params"], options, states)
    return mirror


def follow_mirror(optimizer: Optimizer, mirror: _C.Optimizer) -> None:
    """Through the optimizer's own `load_state_dict`, which knows where each field belongs."""
    saved, implied = optimizer.state_dict(), _implied(optimizer)
    is_stock = any(
        kind.__module__.startswith("torch.optim.")
        for kind in type(optimizer).__mro__
        if kind is not Optimizer
    )
    for group, (options, states) in zip(saved["param_groups"], mirror.groups(), strict=True):
        defaults = {name: value for name, value in implied.items() if name in group}
        for name, value in (defaults | options).items():
            old = group.get(name)
            group[name] = torch.full_like(old, value) if isinstance(old, torch.Tensor) else value
        for key, state in zip(group["params"], states, strict=True):
            if state:
                saved["state"][key] = {f: _restored(f, t, is_stock) for f, t in state.items()}
            elif state is not None:
                saved["state"].pop(key, None)
    optimizer.load_state_dict(saved)


def _restored(field: str, tensor: torch.Tensor, is_stock: bool) -> object:
    if is_stock and field == "step":  # LibTorch counts in integers.
        return tensor.to("cpu", tensor.dtype if tensor.is_floating_point() else torch.float32)
    is_number = tensor.dim() == 0 and tensor.dtype in _NUMBERS.values()
    return tensor.item() if is_number and not is_stock else tensor


def _get(
    module: nn.Module, optimizer: Optimizer, full: bool, rank0_only: bool, cpu_offload: bool
) -> OptimizerStateDict:
    mirror = mirror_optimizer(optimizer, to_load=False)
    kind, groups, scalars, entries = _C.optimizer_state_dict(
        mirror_of(module), mirror, full, rank0_only, cpu_offload
    )
    return {
        "type": kind,
        "param_groups": [{"params": names, **options} for names, options in groups],
        "scalar_fields": sorted(scalars),
        "state": dict_of(entries, full=full),
    }


def full_optimizer_state_dict(
    module: nn.Module, optimizer: Optimizer, *, rank0_only: bool = False, cpu_offload: bool = False
) -> OptimizerStateDict:
    """Copies of the whole state. Every rank calls it."""
    return _get(module, optimizer, True, rank0_only, cpu_offload)


def sharded_optimizer_state_dict(
    module: nn.Module, optimizer: Optimizer, *, cpu_offload: bool = False
) -> OptimizerStateDict:
    """Copies of this rank's rows of it. Every rank calls it."""
    return _get(module, optimizer, False, False, cpu_offload)


def load_optimizer_state_dict(
    module: nn.Module,
    optimizer: Optimizer,
    state: OptimizerStateDict | None,
    *,
    strict: bool = True,
    rank0_only: bool = False,
) -> LoadReport:
    """Takes either kind. With `rank0_only`, the other ranks may pass None."""
    state = state or {"type": "", "param_groups": [], "scalar_fields": [], "state": {}}
    if absent := OptimizerStateDict.__required_keys__ - state.keys():
        raise refuse(
            f"the optimizer's state dict has no '{min(absent)}'. One that optimizer.state_dict() "
            "made goes to optimizer.load_state_dict."
        )
    groups = [
        (group["params"], {name: value for name, value in group.items() if name != "params"})
        for group in state["param_groups"]
    ]
    mirror = mirror_optimizer(optimizer, to_load=True)
    saved = state["type"], groups, set(state["scalar_fields"]), entries_of(state["state"])
    report = _C.load_optimizer_state_dict(mirror_of(module), mirror, *saved, strict, rank0_only)
    follow_mirror(optimizer, mirror)
    return LoadReport(*report)

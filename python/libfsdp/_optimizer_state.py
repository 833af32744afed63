"""A `torch.optim` optimizer's state and options, under the model's names."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import NotRequired, TypedDict

from ._engine import _C, refuse
from ._mirror import mirror_of
from ._packing import from_rank_0, pack, unpack
from ._records import rank_of
from ._state import LoadReport, dict_of, entries_of
from ._stock_optimizers import rebind_optimizer

# These say how to compute a step, and stay as the loading program has them.
_NOT_SAVED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_NAMED = "state."
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


class OptimizerStateDict(TypedDict):
    """An optimizer's options and state, keyed by the parameters' names in the plain model."""

    #: The name of the optimizer's type, such as "AdamW".
    type: str
    #: Each group's options, with the names of its parameters under "params".
    param_groups: list[dict[str, Any]]
    #: The fields of the state, such as "step", that have one value for a whole parameter.
    scalar_fields: list[str]
    #: The state, with keys of the form `<parameter>.<field>`.
    state: dict[str, torch.Tensor]
    #: The rest of `optimizer.state_dict()`. Its additional keys appear as they are, state that is
    #: kept under a name appears as `state.<name>`, and "state" lists the fields that are None.
    extra_state: NotRequired[dict[str, Any]]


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


def _own_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    saved = optimizer.state_dict()
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if "state" not in saved or [len(g["params"]) for g in saved.get("param_groups", ())] != sizes:
        raise refuse(
            f"{type(optimizer).__name__}.state_dict() has {list(saved)}; expected 'state', and "
            "'param_groups' with all its parameters"
        )
    return saved


def _extra_state_in(saved: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {number for group in saved["param_groups"] for number in group["params"]}
    named = {key: value for key, value in saved["state"].items() if key not in numbers}
    others = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
    for key in [*named, *others]:
        if not isinstance(key, str) or (key in others and key.startswith(_NAMED)):
            raise refuse(
                f"can't save {key!r} of the optimizer's state dict; expected a string as its key, "
                f"which doesn't begin with '{_NAMED}'"
            )
    extra = {_NAMED + key: value for key, value in named.items()} | others
    for number in sorted(numbers & saved["state"].keys()):
        for field in (field for field, value in saved["state"][number].items() if value is None):
            extra.setdefault("state", {}).setdefault(number, {})[field] = None
    return extra


def mirror_optimizer(optimizer: Optimizer, *, to_load: bool) -> tuple[_C.Optimizer, dict[str, Any]]:
    """From its own `state_dict()`, so with its hooks. Also returns its extra state."""
    if not isinstance(optimizer, Optimizer):
        raise refuse(f"expected a torch.optim.Optimizer, and got {type(optimizer).__name__}")
    rebind_optimizer(optimizer)
    saved = _own_state_dict(optimizer)
    mirror, implied = _C.Optimizer(type(optimizer).__name__), _implied(optimizer)
    for live, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        options = {
            name: _plain(value)
            for name, value in group.items()
            if name not in _NOT_SAVED and not (name in implied and value == implied[name])
        }
        states = [
            {} if to_load else _tensors_of(saved["state"].get(number, {}))
            for number in group["params"]
        ]
        mirror.add_group(live["params"], options, states)
    return mirror, _extra_state_in(saved)


def missing_extra_state(present: Collection[str], saved: Collection[str]) -> list[str]:
    """State under a name may come only with a step, as a parameter's does."""
    return [key for key in present if key not in saved and key.partition(".")[0] != "state"]


def follow_mirror(
    optimizer: Optimizer, mirror: _C.Optimizer, extra: Mapping[str, Any] | None
) -> None:
    """Through the optimizer's own `load_state_dict`, which knows where each field belongs.

    With no `extra`, the extra state stays as it is.
    """
    saved, implied = _own_state_dict(optimizer), _implied(optimizer)
    if extra is not None:
        saved["state"] = {key: v for key, v in saved["state"].items() if not isinstance(key, str)}
    extra = dict(extra or {})
    none_fields = extra.pop("state", {})
    for key, value in extra.items():
        (saved["state"] if key.startswith(_NAMED) else saved)[key.removeprefix(_NAMED)] = value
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
            if state is None:
                continue
            saved["state"].pop(key, None)
            fields = {f: _restored(f, t, is_stock) for f, t in state.items()}
            if fields := none_fields.get(key, {}) | fields:
                saved["state"][key] = fields
    optimizer.load_state_dict(saved)


def _restored(field: str, tensor: torch.Tensor, is_stock: bool) -> object:
    if is_stock and field == "step":  # LibTorch counts in integers.
        return tensor.to("cpu", tensor.dtype if tensor.is_floating_point() else torch.float32)
    is_number = tensor.dim() == 0 and tensor.dtype in _NUMBERS.values()
    is_number &= not _C.is_sharded(tensor)
    return tensor.item() if is_number and not is_stock else tensor


def _get(
    module: nn.Module, optimizer: Optimizer, full: bool, rank0_only: bool, cpu_offload: bool
) -> OptimizerStateDict:
    mirror, extra = mirror_optimizer(optimizer, to_load=False)
    values = pack("", extra)
    kind, groups, scalars, entries = _C.optimizer_state_dict(
        mirror_of(module), mirror, full, rank0_only, cpu_offload
    )
    state: OptimizerStateDict = {
        "type": kind,
        "param_groups": [{"params": names, **options} for names, options in groups],
        "scalar_fields": sorted(scalars),
        "state": dict_of(entries, full=full),
    }
    if extra and (not rank0_only or rank_of(module) == 0):
        state["extra_state"] = unpack("", values)
    return state


def full_optimizer_state_dict(
    module: nn.Module, optimizer: Optimizer, *, rank0_only: bool = False, cpu_offload: bool = False
) -> OptimizerStateDict:
    """Gathers the optimizer's state, and returns whole copies. Every rank must call it.

    `rank0_only` and `cpu_offload` are as for `full_state_dict`.
    """
    return _get(module, optimizer, True, rank0_only, cpu_offload)


def sharded_optimizer_state_dict(
    module: nn.Module, optimizer: Optimizer, *, cpu_offload: bool = False
) -> OptimizerStateDict:
    """Returns copies of this rank's rows of the optimizer's state. Every rank must call it.

    With `cpu_offload`, the copies are on the CPU.
    """
    return _get(module, optimizer, False, False, cpu_offload)


def load_optimizer_state_dict(
    module: nn.Module,
    optimizer: Optimizer,
    state: OptimizerStateDict | None,
    *,
    strict: bool = True,
    rank0_only: bool = False,
) -> LoadReport:
    """Loads a result of `full_optimizer_state_dict` or `sharded_optimizer_state_dict`.

    Every rank must call it. The optimizer must have the same type and groups as the saved one, or
    the call raises `UsageError`. `strict` and `rank0_only` are as for `load_state_dict`.
    """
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
    mirror, present = mirror_optimizer(optimizer, to_load=True)
    node, extra = mirror_of(module), state.get("extra_state", {})
    extra = from_rank_0(module, extra) if rank0_only else deepcopy(extra)
    lacking = missing_extra_state(present, extra)
    if strict and lacking:
        raise refuse(
            f"the state dict lacks '{lacking[0]}', which the optimizer's state_dict() holds. To "
            "load the rest, pass strict=False."
        )
    saved = state["type"], groups, set(state["scalar_fields"]), entries_of(state["state"])
    missing, unexpected = _C.load_optimizer_state_dict(node, mirror, *saved, strict, rank0_only)
    follow_mirror(optimizer, mirror, extra)
    return LoadReport(missing + lacking, unexpected)

"""Changes a Python module to match what the engine has made of its mirror."""

import weakref
from typing import Any

import torch
from torch import nn

from . import _boundary, _stock_state
from ._engine import _C
from ._mirror import Mirror
from ._module import FSDPModule, sharded_class
from ._records import COMPILED, RECORD, Record, Unit, layers_of
from .annotations import MANAGED_MODULE, USE_ORIG_PARAMS


class ParameterTable(dict[str, Any]):
    """A module's `_parameters`: it holds the shards, and its attributes the whole tensors.

    Tying weights, `functional_call` and pruning write here, so it keeps the attributes in step.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = weakref.ref(module)

    def __setitem__(self, name: str, value: torch.Tensor | None) -> None:
        twins = _C.twins_of(value) if isinstance(value, nn.Parameter) else None
        whole, shard = twins or (value, value)
        super().__setitem__(name, shard)
        vars(self.module())[name] = whole

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        vars(self.module()).pop(name, None)

    def pop(self, name: str, /, *default: object) -> object:
        if name in self:
            vars(self.module()).pop(name, None)
        return super().pop(name, *default)


def take_over(mirror: Mirror, picked: dict[nn.Module, Unit], unit: Unit) -> list[nn.Module]:
    """Returns the modules that are now managed, and their wrappers."""
    fresh = {module: node for module, node in mirror.nodes.items() if not vars(module).get(RECORD)}
    # While the mirror is whole.
    controls = {module: _C.Controls(node) for module, node in fresh.items() if node.is_root()}
    changed = []
    for module, node in fresh.items():
        shards = dict(node.parameters())
        marks = node.keep_only_marks()
        if MANAGED_MODULE not in marks:
            if marks:
                vars(module)[RECORD] = Record(node, unit=None)
            continue
        vars(module)[RECORD] = Record(node, picked.get(module, unit), controls.get(module))
        _manage(module, shards)
        layers = layers_of(mirror.outermost[module])
        changed += layers
        if module in controls:
            # Outside the compiled code, but inside what a checkpoint runs again.
            _boundary.mark(next((each for each in layers if COMPILED in each._modules), module))
            for layer in layers:
                kind: type = type(layer)
                object.__setattr__(layer, "__class__", sharded_class(kind))
    return changed


def _manage(module: nn.Module, shards: dict[str, torch.Tensor]) -> None:
    table = ParameterTable(module)
    for name, whole in module._parameters.items():
        shard = shards.get(name, whole)
        if whole is not None and shard is not None and type(shard) is torch.Tensor:
            _dress(shard, whole)
        table[name] = shard
    vars(module).update({"_parameters": table, MANAGED_MODULE: True, USE_ORIG_PARAMS: True})
    if isinstance(module, nn.RNNBase):  # It would read the weights' raw pointers, to move them.
        vars(module)["flatten_parameters"] = _keep_as_they_are
    if shards:
        _stock_state.add_hooks(module)


def _dress(shard: torch.Tensor, whole: torch.Tensor) -> None:
    if shard is not whole:  # An ignored one is.
        shard.__class__ = nn.Parameter
        shard.__dict__ = whole.__dict__
        _C.share_hooks(whole, shard)


def _keep_as_they_are() -> None:
    pass


def plain_class(module: nn.Module) -> type[nn.Module]:
    kind = type(module)
    return kind.__bases__[0] if FSDPModule in kind.__bases__ else kind


def plain_state(module: nn.Module) -> dict[str, Any]:
    """What pickling would save of the module, had it not been sharded."""
    parametrized = nn.utils.parametrize.is_parametrized(module)  # That refuses to be pickled.
    state = dict(vars(module) if parametrized else module.__getstate__())  # type: ignore[no-untyped-call]
    ours = [RECORD, MANAGED_MODULE, USE_ORIG_PARAMS, "__deepcopy__", "flatten_parameters"]
    if isinstance(state["_parameters"], ParameterTable):
        state["_parameters"] = dict(state["_parameters"])
        ours += state["_parameters"]
    state = {name: value for name, value in state.items() if name not in ours}
    our_hooks = set()
    for name in _HOOK_TABLES:
        our_hooks |= {key for key, hook in state[name].items() if _is_ours(hook)}
        kept = [(key, hook) for key, hook in state[name].items() if key not in our_hooks]
        state[name] = type(state[name])(kept)
    return state


_HOOK_TABLES = [
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
]


def _is_ours(hook: object) -> bool:
    return getattr(hook, "__module__", None) in (_boundary.__name__, _stock_state.__name__)

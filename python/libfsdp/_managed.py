"""Changes a Python module to match what the engine has made of its mirror."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import _boundary, _stock_state
from ._engine import _C
from ._mirror import Mirror
from ._module import FSDPModule, sharded_class
from ._records import COMPILED, RECORD, Record, Unit, layers_of
from ._table import ParameterTable
from .annotations import MANAGED_MODULE, USE_ORIG_PARAMS


def take_over(mirror: Mirror, picked: dict[nn.Module, Unit], unit: Unit) -> list[nn.Module]:
    """Returns the modules that are now managed, and their wrappers."""
    fresh = {module: node for module, node in mirror.nodes.items() if not vars(module).get(RECORD)}
    # While the mirror is whole.
    controls = {module: _C.Controls(node) for module, node in fresh.items() if node.is_root()}
    changed = []
    for module in mirror.nodes.keys() - fresh.keys():
        if isinstance(module._parameters, ParameterTable):
            _fill_table(module._parameters, module)
    for module, node in fresh.items():
        marks = node.keep_only_marks()
        if MANAGED_MODULE not in marks:
            if marks:
                vars(module)[RECORD] = Record(node, unit=None)
            continue
        vars(module)[RECORD] = Record(node, picked.get(module, unit), controls.get(module))
        _manage(module)
        layers = layers_of(mirror.outermost[module])
        changed += layers
        if module in controls:
            # Outside the compiled code, but inside what a checkpoint runs again.
            _boundary.mark(next((each for each in layers if COMPILED in each._modules), module))
            for layer in layers:
                object.__setattr__(layer, "__class__", _class_for(layer, sharded_class))
    return changed


def _class_for(module: nn.Module, change: Callable[[type], type]) -> type:
    """Parametrizations are properties of the outermost class, which their removal takes off."""
    kind = type(module)
    if not nn.utils.parametrize.is_parametrized(module):
        return change(kind)
    return type(kind.__name__, (change(kind.__bases__[0]),), dict(vars(kind)))


def _manage(module: nn.Module) -> None:
    table = ParameterTable(module)
    _fill_table(table, module)
    vars(module).update({"_parameters": table, MANAGED_MODULE: True, USE_ORIG_PARAMS: True})
    if isinstance(module, nn.RNNBase):  # It would read the weights' raw pointers, to move them.
        vars(module)["flatten_parameters"] = _keep_as_they_are


def _fill_table(table: ParameterTable, module: nn.Module) -> None:
    for name, parameter in list(module._parameters.items()):
        pair = None if parameter is None else _C.handle_and_shard(parameter)
        if pair and type(pair[0]) is torch.Tensor:
            _dress(*pair)
        table[name] = parameter
    has_hooks = any(map(_is_ours, module._state_dict_hooks.values()))
    if not has_hooks and any(parameter is not None for parameter in table.values()):
        _stock_state.add_hooks(module)


def _dress(handle: torch.Tensor, shard: torch.Tensor) -> None:
    handle.__class__ = nn.Parameter
    handle.__dict__ = shard.__dict__
    _C.share_hooks(handle, shard)


def _keep_as_they_are() -> None:
    pass


def plain_class(module: nn.Module) -> type[nn.Module]:
    return _class_for(module, lambda k: k.__bases__[0] if FSDPModule in k.__bases__ else k)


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

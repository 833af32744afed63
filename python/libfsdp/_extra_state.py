"""What a module's own `state_dict()` holds beside its parameters and buffers.

That is what `get_extra_state` returns, and what a state dict hook or an override adds. It goes back
through the module's own `load_state_dict`.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from ._engine import _C, refuse
from ._mirror import state_tensors
from ._records import COMPILED, layers_of


def _is_from_get_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == "_extra_state"


def _plain_key(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != COMPILED)


def _wrapped_key(module: nn.Module, key: str) -> str:
    layers = layers_of(module)
    prefix = "".join(f"{COMPILED}." for layer in layers[:-1] if COMPILED in layer._modules)
    name, dot, rest = key.partition(".")
    child = layers[-1]._modules.get(name) if dot else None
    return prefix + (key if child is None else f"{name}.{_wrapped_key(child, rest)}")


def _storage_of(tensor: torch.Tensor) -> int | None:
    """None unless it is an ordinary dense tensor."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage()._cdata if is_plain and not _C.is_managed(tensor) else None


def _other_entries(module: nn.Module) -> dict[str, Any]:
    """A view of a parameter or a buffer, under any name, is saved with that."""
    tensors = state_tensors(module)
    storages = {_storage_of(tensor) for tensor in tensors.values()}

    def is_saved_anyway(key: str, value: object) -> bool:
        if not isinstance(value, torch.Tensor) or _is_from_get_extra_state(key):
            return False
        if storage := _storage_of(value):
            return storage in storages
        return _C.views_parameter(value) or (key in tensors and not _C.is_sharded(value))

    entries = {_plain_key(key): value for key, value in module.state_dict().items()}
    return {key: value for key, value in entries.items() if not is_saved_anyway(key, value)}


def extra_state_of(module: nn.Module) -> dict[str, Any]:
    """Under the plain model's names."""
    extra = _other_entries(module)
    if changed := extra.keys() & state_tensors(module).keys():
        raise refuse(
            f"can't save '{min(changed)}': the module's state_dict() has something else under the "
            "name of that parameter or buffer. Have its hook use another name, or remove the hook."
        )
    return extra


def extra_keys_of(module: nn.Module) -> list[str]:
    tensors = state_tensors(module)
    return [key for key in _other_entries(module) if key not in tensors]


def compare_keys(keys: Collection[str], saved: Collection[str]) -> tuple[list[str], list[str]]:
    """The missing and the unexpected. Whether a hook takes a key shows only when it runs."""
    unexpected = [key for key in saved if key not in keys and _is_from_get_extra_state(key)]
    return [key for key in keys if key not in saved], unexpected


def restore_extra_state(module: nn.Module, extra: Mapping[str, Any], *, strict: bool) -> list[str]:
    """Once the parameters and buffers are loaded. Returns the keys that nothing took."""
    if not extra and not any(each._load_state_dict_post_hooks for each in module.modules()):
        return []
    state = module.state_dict()  # Hooks expect all of it.
    keys = {_plain_key(key): key for key in state}
    state.update({keys.get(key) or _wrapped_key(module, key): extra[key] for key in extra})
    report = module.load_state_dict(state, strict=False)
    left = [key for key in map(_plain_key, report.unexpected_keys) if key in extra]
    if strict and left:
        raise refuse(
            f"the module's load_state_dict doesn't take '{left[0]}', which its state_dict() held. "
            "That came after the checks, so the state is only partly loaded. Register a load "
            "pre-hook that takes it, or pass strict=False."
        )
    return left


def copy_extra_state(target: nn.Module, source: nn.Module) -> None:
    """Only what `get_extra_state` returns, since a hook's entries may be made from the weights."""
    target, source = layers_of(target)[-1], layers_of(source)[-1]
    if type(source).get_extra_state is not nn.Module.get_extra_state:
        target.set_extra_state(copy.deepcopy(source.get_extra_state()))
    for name, child in source._modules.items():
        if child is not None and (copied := target._modules.get(name)) is not None:
            copy_extra_state(copied, child)

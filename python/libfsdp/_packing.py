"""Turns the extra state of a module or an optimizer into a checkpoint's values, and back.

A value can't have a tensor inside it, so each tensor becomes a value of its own. Every tuple in the
packed state begins with a word that says what it stands for.
"""

import io
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from . import collectives
from ._engine import _C, refuse
from ._records import world_of

_DEEPEST = 16  # As for any value.


def _host_copy(tensor: torch.Tensor, key: str) -> torch.Tensor:
    if _C.is_sharded(tensor):
        raise refuse(
            f"can't save '{key}' of the state dict, which holds only this rank's rows of a tensor. "
            "Rows are saved only as a parameter, or in an optimizer's state for that parameter."
        )
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized:
        raise refuse(f"can't save '{key}' of the state dict: it is sparse, quantized or meta")
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def pack(name: str, extra: Mapping[str, object]) -> dict[str, object]:
    """The values have that name, and those of tensors begin with it."""
    values: dict[str, object] = {}

    def packed(value: Any, key: str, depth: int) -> object:  # noqa: ANN401
        kind = type(value)
        if value is None or kind in (bool, float, str):
            return value
        if kind is int:
            return value if value.bit_length() < 64 else ("int", hex(value))
        if kind is bytes:
            return "bytes", value.hex()
        if isinstance(value, torch.Tensor):
            own = f"{name}#{len(values)}.{key}"
            values[own] = _host_copy(value, key)
            return "tensor", own, value.device.type
        if depth < _DEEPEST and kind in (list, tuple):
            items = [packed(item, key, depth + 1) for item in value]
            return items if kind is list else ("tuple", *items)
        is_dict = kind in (dict, OrderedDict) and all(type(each) in (str, int) for each in value)
        if depth < _DEEPEST and is_dict:
            return {each: packed(item, key, depth + 1) for each, item in value.items()}
        raise refuse(
            f"can't save '{key}' of the state dict, which holds a {kind.__name__}. Expected "
            "tensors, None, bools, numbers, strings and bytes, in lists, tuples and dicts with "
            f"strings or integers as keys, less than {_DEEPEST} deep."
        )

    if extra:
        values[name] = {key: packed(value, key, 2) for key, value in extra.items()}
    return values


def unpack(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    def unpacked(value: Any) -> object:  # noqa: ANN401
        match value:
            case dict():
                return {key: unpacked(item) for key, item in value.items()}
            case list():
                return [unpacked(item) for item in value]
            case ("tuple", *items):
                return tuple(map(unpacked, items))
            case ("int", digits):
                return int(digits, 16)
            case ("bytes", digits):
                return bytes.fromhex(digits)
            case ("tensor", own, device):
                gpu = torch.accelerator.current_accelerator(check_available=True)
                return values[own].to(gpu) if gpu and gpu.type == device else values[own]
        return value

    return {key: unpacked(value) for key, value in values.get(name, {}).items()}


def from_rank_0(module: nn.Module, extra: Mapping[str, object]) -> dict[str, Any]:
    """Rank 0's, on every rank of the module's world."""
    world = world_of(module)
    if world is None:
        return dict(extra)
    file = io.BytesIO()
    if extra and world.rank() == 0:
        torch.save(pack("", extra), file)
    size = int(collectives.broadcast(torch.tensor(file.tell(), device="cpu"), world=world))
    if size == 0:
        return {}
    data = bytearray(file.getvalue().ljust(size))
    view = torch.frombuffer(data, dtype=torch.uint8)
    view.copy_(collectives.broadcast(view, world=world))
    return unpack("", torch.load(io.BytesIO(data), weights_only=True))

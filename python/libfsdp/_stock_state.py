"""Makes a module's own `state_dict()` and `load_state_dict()` work with whole tensors."""

from collections import OrderedDict
from typing import Any, cast

import torch
from torch import nn

from ._dtensor import from_real_dtensor, is_real_dtensor
from ._engine import _C
from ._whole_tensor import WholeTensor


def add_hooks(module: nn.Module) -> None:
    saving = module._register_state_dict_hook(_show_whole)  # type: ignore[no-untyped-call]
    cast(OrderedDict[int, object], module._state_dict_hooks).move_to_end(saving.id, last=False)
    module.register_load_state_dict_pre_hook(_load_rows)  # type: ignore[no-untyped-call]


def _show_whole(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    for name, shard in module.named_parameters(recurse=False, remove_duplicate=False):
        entry = state.get(prefix + name)
        # With keep_vars it is the shard itself, as in `parameters()`.
        if (
            isinstance(entry, torch.Tensor)
            and entry is not shard
            and _C.views_parameter(entry)
            and _C.is_sharded(entry)
        ):
            state[prefix + name] = WholeTensor.of(entry)


def _load_rows(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    _metadata: object,
    _strict: bool,
    _missing: list[str],
    _unexpected: list[str],
    errors: list[str],
) -> None:
    for name, shard in module.named_parameters(recurse=False, remove_duplicate=False):
        entry, pair = state.get(prefix + name), _C.handle_and_shard(shard)
        if pair is None or not isinstance(entry, torch.Tensor):
            continue
        if entry is shard:
            continue
        if isinstance(entry, WholeTensor):
            entry = entry.as_sharded()
        elif is_real_dtensor(entry):
            entry = from_real_dtensor(entry, shard)
        if entry.dim() == 1 and shard.dim() == 0:
            entry = entry.squeeze(0)  # As PyTorch does, for old files.
        if entry.shape == shard.shape:
            with torch.no_grad():
                shard.copy_(entry)  # The ranks check that they have the same, and take their rows.
        else:
            errors.append(
                f"size mismatch for {prefix}{name}: the state dict has {list(entry.shape)}, and "
                f"the parameter {list(shard.shape)}. A sharded_state_dict goes to "
                "libfsdp.load_state_dict."
            )
        state[prefix + name] = shard  # The module then copies or assigns it to itself.

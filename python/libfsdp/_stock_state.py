"""Makes a module's own `state_dict()` and `load_state_dict()` work with whole tensors."""

from collections import OrderedDict
from typing import Any, SupportsIndex, cast

import torch
from torch import nn

from ._engine import _C

# Units that a raw pointer was taken from, until the next forward.
_held: list[_C.Hold] = []


def hold(whole: torch.Tensor) -> None:
    _held.append(_C.hold_unit_of(whole))


def release_held() -> None:
    while _held:
        _held.pop().release()


class WholeTensor(torch.Tensor):
    """An entry of `state_dict()`. As in one process, it is the parameter and no copy of it.

    It is gathered when an operator needs it, or when a function that saves it asks for its memory.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _gathered(self) -> torch.Tensor:
        hold(self)
        return super().detach()

    def data_ptr(self) -> int:
        return self._gathered().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._gathered().untyped_storage()

    def detach(self) -> "WholeTensor":
        return torch.Tensor._make_subclass(WholeTensor, self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:  # noqa: ANN401
        return self._gathered().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def add_hooks(module: nn.Module) -> None:
    saving = module._register_state_dict_hook(_show_whole)  # type: ignore[no-untyped-call]
    cast(OrderedDict[int, object], module._state_dict_hooks).move_to_end(saving.id, last=False)
    module.register_load_state_dict_pre_hook(_load_rows)  # type: ignore[no-untyped-call]


def _show_whole(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: object) -> None:
    for name, shard in module.named_parameters(recurse=False, remove_duplicate=False):
        entry = state.get(prefix + name)
        # With keep_vars it is the shard itself, as in `parameters()`.
        if isinstance(entry, torch.Tensor) and entry is not shard and _C.handle_and_shard(shard):
            whole = _C.whole_parameter(entry)
            if whole is not entry:
                state[prefix + name] = torch.Tensor._make_subclass(WholeTensor, whole)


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

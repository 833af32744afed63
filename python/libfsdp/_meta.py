"""`to_empty` for a sharded model that was built on the meta device."""

from collections.abc import Callable

import torch
from torch import nn

from ._engine import _C, refuse
from ._records import record_of
from ._unwritten import mark_unwritten


def to_empty(
    original: Callable[..., object],
    self: nn.Module,
    *,
    device: torch.device | str | int | None,
    recurse: bool = True,
) -> object:
    """Shards have their memory already. From here on they may be read, as after any `to_empty`."""
    pairs = [pair for p in self.parameters(recurse) if (pair := _C.handle_and_shard(p))]
    if not pairs and record_of(self) is None:
        return original(self, device=device, recurse=recurse)
    for whole, shard in pairs:
        kinds = (whole.device.type, shard.device.type)
        if device is not None and torch.device(device).type not in kinds:
            raise refuse(f"to_empty can't move a sharded model from {shard.device} to {device}")
    for _, shard in pairs:
        _C.note_values(shard)

    def emptied(tensor: torch.Tensor) -> torch.Tensor:
        if _C.is_managed(tensor):
            return tensor
        return torch.full_like(
            tensor, torch.nan if tensor.is_floating_point() else 0, device=device
        )

    self._apply(emptied, recurse)  # type: ignore[no-untyped-call]
    for name, buffer in self.named_buffers(recurse=recurse):
        if not _C.is_managed(buffer):
            mark_unwritten(buffer, _describe(self, name))
    return self


def mark_meta_buffers(root: nn.Module) -> None:
    """Some operators take a meta tensor beside real ones, and give what their memory held."""
    for name, buffer in root.named_buffers():
        if buffer.is_meta:
            mark_unwritten(buffer, _describe(root, name))


def _describe(root: nn.Module, buffer: str) -> str:
    return f"buffer '{buffer}' of {type(root).__name__}"

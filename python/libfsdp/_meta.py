"""`to_empty` for a sharded model that was built on the meta device."""

import warnings
import weakref
from collections.abc import Callable

import torch
from torch import nn

from ._engine import _C, refuse

# Modules with buffers that `to_empty` has made, until their first call.
_emptied: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def to_empty(
    original: Callable[..., object],
    self: nn.Module,
    *,
    device: torch.device | str | int | None,
    recurse: bool = True,
) -> object:
    """Shards have their memory already. From here on they may be read, as after any `to_empty`."""
    twins = [pair for p in self.parameters(recurse) if (pair := _C.twins_of(p))]
    if not twins:
        return original(self, device=device, recurse=recurse)
    for whole, shard in twins:
        kinds = (whole.device.type, shard.device.type)
        if device is not None and torch.device(device).type not in kinds:
            raise refuse(f"to_empty can't move a sharded model from {shard.device} to {device}")
    for _, shard in twins:
        _C.note_values(shard)

    def emptied(tensor: torch.Tensor) -> torch.Tensor:
        if _C.is_managed(tensor):
            return tensor
        return torch.full_like(
            tensor, torch.nan if tensor.is_floating_point() else 0, device=device
        )

    _emptied.update(each for each in (self.modules() if recurse else [self]) if each._buffers)
    return self._apply(emptied, recurse)  # type: ignore[no-untyped-call]


def warn_of_empty_buffers(root: nn.Module) -> None:
    """No load fills a buffer that isn't persistent. The model may never read it, though."""
    for path, module in root.named_modules() if _emptied else ():
        if module in _emptied:
            _emptied.remove(module)
            for name, buffer in module.named_buffers(path, recurse=False):
                if buffer.numel() > 0 and buffer.isnan().all():
                    warnings.warn(
                        f"libfsdp: nothing has written buffer '{name}' since to_empty(), so it is "
                        "NaN. Initialize it, or build the model with its buffers on a real device.",
                        stacklevel=1,
                    )

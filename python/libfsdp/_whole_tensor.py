"""The entries of a sharded module's `state_dict()`."""

import functools
from typing import Any, SupportsIndex

import torch
from torch.distributed.tensor import DTensor

from ._engine import _C

# Units that a raw pointer was taken from, until the next forward.
_held: list[_C.Hold] = []
# No unit has the whole of a slice, so these are copies, by the address and version of the shard.
_copies: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}


def hold(whole: torch.Tensor) -> None:
    _held.append(_C.hold_unit_of(whole))


def release_held() -> None:
    _copies.clear()
    while _held:
        _held.pop().release()


class WholeTensor(torch.Tensor):
    """An entry of `state_dict()`. As in one process, it is the parameter and no copy of it.

    It is gathered when an operator needs it, or when a function that saves it asks for its memory.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    shard: torch.Tensor  #: A detached alias of the parameter's.

    @staticmethod
    def of(shard: torch.Tensor) -> "WholeTensor":
        whole = shard if _C.is_slice(shard) else _C.whole_parameter(shard)
        entry = torch.Tensor._make_subclass(WholeTensor, whole)
        entry.shard = shard
        return entry

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return DTensor if isinstance(self.shard, DTensor) else WholeTensor

    @functools.cached_property
    def rows(self) -> torch.Tensor:
        """Kept, since a checkpoint's threads ask again, and only one thread may use the model.

        A parameter with no values yet has new rows here, for a load to fill and pass back.
        """
        if _C.lacks_values(self.shard):
            return _C.local_tensor(
                torch.full_like(self.shard, torch.nan if self.is_floating_point() else 0)
            )
        return _C.local_tensor(self.shard)

    def as_sharded(self) -> torch.Tensor:
        if _C.lacks_values(self.shard) and "rows" in vars(self):
            return _C.from_local(self.rows, self.shard)
        return self.shard

    def to_local(self, *, grad_placements: object = None) -> torch.Tensor:
        return self.rows

    def full_tensor(self, *, grad_placements: object = None) -> torch.Tensor:
        return _C.full_tensor(self.shard, None) if _C.is_slice(self) else self.clone()

    def _gathered(self) -> torch.Tensor:
        if _C.is_slice(self):
            key = id(self.shard), self.shard._version
            if key not in _copies:
                _copies[key] = self.shard, _C.whole_copy(self.shard, "state_dict")
            return _copies[key][1]
        hold(self)
        return super().detach()

    def data_ptr(self) -> int:
        return self._gathered().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._gathered().untyped_storage()

    def detach(self) -> "WholeTensor":
        alias = torch.Tensor._make_subclass(WholeTensor, self)
        vars(alias).update(vars(self))
        return alias

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:  # noqa: ANN401
        return self._gathered().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def sharded_behind(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.shard if isinstance(tensor, WholeTensor) else tensor

"""A buffer that has no values yet. Reading it is an error, and a write makes it an ordinary tensor.

Writes from C++ or through a pointer pass Python by, so its memory holds a pattern that shows them.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ._engine import never_compiled, refuse

_NAN, _UNLIKELY = 0xFF, 0xA5

# ATen has no tags for these kinds.
_OVERWRITES = {"copy_", "fill_", "zero_", "masked_fill_", "fill_diagonal_", "_foreach_copy_"}
_OVERWRITES |= {"index_put_", "index_copy_", "index_fill_", "scatter_", "_foreach_zero_"}
_OVERWRITES |= {"broadcast_"}
_COPIES = {"clone", "_to_copy"}
_READS_WITHOUT_AN_OPERATOR = {"tolist", "numpy", "__array__", "__dlpack__"}

# The buffers that have been marked since the last forward.
_unseen: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


class _Memory:
    """What a buffer and its views share."""

    def __init__(self, tensor: torch.Tensor, name: str) -> None:
        self.name = name
        self.bytes = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.pattern = _NAN if tensor.is_floating_point() or tensor.is_complex() else _UNLIKELY
        self.bytes.fill_(self.pattern)
        self.is_written = False
        # Any value of one byte may be the pattern, so there a load shows in the version.
        self.small = tensor.detach() if tensor.dtype in (torch.int8, torch.uint8) else None
        self.version = tensor._version if self.small is not None else 0

    def look(self) -> bool:
        """Whether it is written. This waits for the device."""
        if not self.is_written and not self.bytes.is_meta:
            is_counted = self.small is not None and self.small._version != self.version
            self.is_written = is_counted or not self.bytes.eq(self.pattern).all()
        return self.is_written

    def require_values(self) -> None:
        if self.bytes.is_meta:
            raise refuse(
                f"{self.name} is read while it is on the meta device. Call to_empty() and then "
                "initialize it, or assign a tensor to it."
            )
        if not self.look():
            raise refuse(
                f"{self.name} is read, but nothing has written it since to_empty(). Initialize it: "
                "no load fills a buffer that isn't persistent."
            )


def _storage_key(tensor: object) -> int | None:
    is_dense = type(tensor) in (torch.Tensor, Unwritten)
    dense = cast(torch.Tensor, tensor)
    return dense.untyped_storage()._cdata if is_dense and dense.layout == torch.strided else None


def _takes_only_shape(name: str) -> bool:
    return name.endswith("_like") or name.startswith(("new_", "is_", "_has_"))


class _Watch(TorchDispatchMode):
    """Sees what the operators of one function do to the memories, which are by storage."""

    def __init__(self, memories: dict[int | None, _Memory]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memories = memories

    def __torch_dispatch__(
        self,
        op: torch._ops.OpOverload,
        _types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        name, parameters = op._opname, op._schema.arguments
        given = {each.name: value for each, value in zip(parameters, args, strict=False)}
        given |= kwargs or {}
        if op.is_view or torch.Tag.inplace_view in op.tags or _takes_only_shape(name):
            return op(*args, **kwargs or {})
        fills = name in _OVERWRITES or torch.Tag.nondeterministic_seeded in op.tags
        written, copied = [], None
        for parameter in parameters:
            is_target = parameter.is_out or (
                fills and parameter is parameters[0] and name[-1] == "_"
            )
            for leaf in tree_leaves(given.get(parameter.name)):
                if (memory := self.memories.get(_storage_key(leaf))) is None:
                    continue
                if is_target:
                    written.append(memory)
                elif name not in _COPIES:
                    memory.require_values()
                elif not memory.look():
                    copied = memory
        if copied:  # As by `model.to(dtype)`. The copy has no values either.
            source = cast(torch.Tensor, args[0])
            options = {key: given[key] for key in ("dtype", "device") if key in given}
            copy = torch.empty_like(source, **options)  # type: ignore[arg-type]
            self.memories[_storage_key(copy)] = _Memory(copy, copied.name)
            return copy
        result = op(*args, **kwargs or {})
        for memory in written:
            memory.is_written = not memory.bytes.is_meta
        return result


class Unwritten(torch.Tensor):
    _memory: _Memory

    @classmethod
    @never_compiled
    def __torch_function__(
        cls,
        function: Callable[..., object],
        _types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            marked = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Unwritten)]
            _release_written(marked)
            memories = {_storage_key(t): t._memory for t in marked if isinstance(t, Unwritten)}
            if getattr(function, "__name__", "") in _READS_WITHOUT_AN_OPERATOR:
                for memory in memories.values():
                    memory.require_values()
            with _Watch(memories):
                result = function(*args, **kwargs or {})
            for leaf in tree_leaves(result):
                if type(leaf) is torch.Tensor and _storage_key(leaf) in memories:
                    _mark(leaf, memories[_storage_key(leaf)])
                    marked.append(cast(Unwritten, leaf))
            _release_written(marked)
        return result

    def __deepcopy__(self, _memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:  # noqa: ANN401
        self._memory.require_values()
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _mark(tensor: torch.Tensor, memory: _Memory) -> None:
    tensor.__class__ = Unwritten
    cast(Unwritten, tensor)._memory = memory


def _release_written(tensors: Sequence[torch.Tensor]) -> None:
    """Also those whose `.data` has been assigned."""
    for tensor in tensors:
        if isinstance(tensor, Unwritten) and (
            tensor._memory.is_written or _storage_key(tensor) != _storage_key(tensor._memory.bytes)
        ):
            del tensor._memory
            tensor.__class__ = torch.Tensor  # type: ignore[assignment]


def mark_unwritten(tensor: torch.Tensor, name: str) -> None:
    """Its values are lost. The name is for the error."""
    if isinstance(tensor, Unwritten):
        tensor._memory.name = name
    elif type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.numel() > 0:
        _mark(tensor, _Memory(tensor, name))
        _unseen[id(tensor)] = tensor


def release_loaded() -> None:
    """Makes ordinary tensors of those that a load has filled, before a compiler sees them."""
    while _unseen:
        if isinstance(tensor := _unseen.popitem()[1], Unwritten):
            with torch._C.DisableTorchFunctionSubclass():
                tensor._memory.look()
                _release_written([tensor])

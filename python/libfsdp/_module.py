"""The methods that a unit's module gains."""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn, cast

import torch
from torch import nn

from ._engine import _C, refuse, refuse_to_pickle
from ._records import Record, controls_of, record_of

CommHook = Callable[[_C.GradBucket], torch.Tensor | _C.GradFuture]


class UnshardHandle:
    def wait(self) -> None:
        """The gather is ordered on the current stream already."""


class FSDPModule:
    """Every rank calls the setters alike. With `recurse`, they also reach the units below."""

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gathers the unit until `reshard()`, the end of the next backward, or a write."""
        _controls(self).unshard()
        return UnshardHandle() if async_op else None

    def reshard(self) -> None:
        _controls(self).reshard()

    def is_unsharded(self) -> bool:
        return _controls(self).is_unsharded()

    def unit_table(self) -> str:
        """The units, with their bytes a rank and their padding."""
        return _controls(self).table()

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        _controls(self).set_requires_gradient_sync(requires_gradient_sync, recurse)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        _controls(self).set_requires_all_reduce(requires_all_reduce, recurse)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        if not isinstance(reshard_after_forward, bool):
            raise refuse(f"reshard_after_forward is {reshard_after_forward!r}; expected a bool")
        _controls(self).set_reshard_after_forward(reshard_after_forward, recurse)

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        _controls(self).set_reshard_after_backward(reshard_after_backward, recurse)

    def set_gradient_divide_factor(self, factor: float, *, recurse: bool = False) -> None:
        _controls(self).set_gradient_divide_factor(factor, recurse)

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_modules_to_forward_prefetch(self, modules: Sequence[nn.Module]) -> None:
        _controls(self).set_prefetch(_marks_of(modules), True)

    def set_modules_to_backward_prefetch(self, modules: Sequence[nn.Module]) -> None:
        _controls(self).set_prefetch(_marks_of(modules), False)

    def register_comm_hook(self, hook: CommHook | None, *, recurse: bool = True) -> None:
        """Replaces the reduction of gradients. None restores it."""
        if hook is not None and not callable(hook):
            raise refuse(f"the comm hook is {hook!r}; expected a function of a GradBucket")
        _C.register_comm_hook(_controls(self), hook, recurse)

    def __reduce_ex__(self, _protocol: object) -> NoReturn:
        refuse_to_pickle()

    def _not_needed(self, *_args: object, **_kwargs: object) -> None:
        """The engine gives the same result without this setting of FSDP2's."""

    reset_iter_state = _not_needed
    set_force_sum_reduction_for_comms = _not_needed
    set_is_last_backward = _not_needed
    set_post_optim_event = _not_needed
    set_reduce_scatter_unused_params = _not_needed
    set_unshard_in_backward = _not_needed
    set_unshard_in_current_stream = _not_needed

    def _refused(self, name: str, instead: str, *_args: object, **_kwargs: object) -> NoReturn:
        raise refuse(f"{name} is not supported: {instead}")

    for _name, _instead in {
        "set_all_reduce_hook": "call register_comm_hook",
        "set_custom_reduce_scatter": "call register_comm_hook",
        "set_custom_all_reduce": "call register_comm_hook",
        "set_reduce_scatter_input_fn": "call register_comm_hook",
        "set_manual_backward_finalization": "every backward ends with its gradients in place",
        "finalize_backward": "every backward ends with its gradients in place",
        "get_all_gather_copy_in_stream": "a gather reads the shards with no copy",
        "set_keep_unsharded_storage": "buffers come from PyTorch's allocator",
        "set_custom_all_gather": "gathers use the process group's backend",
        "set_symm_mem_for_comm": "buffers come from PyTorch's allocator",
        "set_allocate_memory_from_process_group_for_comm": "buffers come from PyTorch's allocator",
        "set_reduce_scatter_max_input_buffers": "one reduce-scatter is in flight at a time",
        "set_separate_reduce_scatter_group": "reductions use the gathers' group",
    }.items():
        vars()[_name] = functools.partialmethod(_refused, _name, _instead)
    del _name, _instead


def _controls(module: FSDPModule) -> _C.Controls:
    return controls_of(cast(nn.Module, module))


def _marks_of(modules: Sequence[nn.Module]) -> list[_C.Node]:
    for module in modules:
        controls_of(module)
    return [cast(Record, record_of(module)).marks for module in modules]


@functools.cache
def sharded_class(kind: type) -> type:
    """It keeps the class's names, which libraries look it up by and write to their files."""
    if issubclass(kind, FSDPModule):
        return kind
    names = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),  # As a slice of a Sequential.
    }
    return type(kind.__name__, (kind, FSDPModule), names)

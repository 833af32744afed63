"""The methods that a unit's module gains."""

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn, cast

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem

from ._boundary import CastsOnly, abandon_calls
from ._engine import _C, refuse, refuse_to_pickle
from ._records import Record, controls_of, record_of

CommHook = Callable[[_C.GradBucket], torch.Tensor | _C.GradFuture]


class UnshardHandle:
    """What `FSDPModule.unshard(async_op=True)` returns, for compatibility with FSDP2."""

    def wait(self) -> None:
        """Does nothing, since the current stream already waits for the all-gather."""


class FSDPModule(fsdp.FSDPModule):
    """The methods that a module gains when it becomes a unit. It derives from FSDP2's class.

    Every rank must call the setters with the same arguments, outside backward. With `recurse`, a
    setter also applies to the units of the submodules. The methods of FSDP2 that libfsdp doesn't
    support raise a `UsageError` that says why, or what to call instead.
    """

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:  # type: ignore[override]
        """Gathers the unit now, so that your code may read its parameters' raw pointers.

        It stays gathered until `reshard()`, the end of the next backward, or a write to any
        parameter. `async_op` only makes the call return a handle, as FSDP2's does.
        """
        _controls(self).unshard()
        return UnshardHandle() if async_op else None

    def reshard(self) -> None:
        """Frees the unit's gathered parameters. The next use gathers them again."""
        _controls(self).reshard()

    def is_unsharded(self) -> bool:
        """Returns whether the unit's whole parameters are in this rank's memory."""
        return _controls(self).is_unsharded()

    def unit_table(self) -> str:
        """Returns a table of the units, with each one's bytes on a rank and its padding."""
        return _controls(self).table()

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """Turns the reduction of gradients on or off. Call it before forward.

        While it is off, each rank accumulates whole gradients by itself, and using a `.grad`
        raises. The next backward with it on reduces them. `no_sync` does the same for a block.
        """
        _controls(self).set_requires_gradient_sync(requires_gradient_sync, recurse)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """Turns only the all-reduce between a mesh's copies on or off.

        The reduce-scatter still runs, so the accumulated gradients stay sharded.
        """
        _controls(self).set_requires_all_reduce(requires_all_reduce, recurse)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """If False, the unit stays gathered from its forward to its backward."""
        if not isinstance(reshard_after_forward, bool):
            raise refuse(f"reshard_after_forward is {reshard_after_forward!r}; expected a bool")
        _controls(self).set_reshard_after_forward(reshard_after_forward, recurse)

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """If False, the unit stays gathered after backward, until a parameter is written."""
        _controls(self).set_reshard_after_backward(reshard_after_backward, recurse)

    def set_gradient_divide_factor(self, factor: float, *, recurse: bool = False) -> None:
        """Sets what the ranks' summed gradients are divided by, in place of the world's size.

        Unlike the other setters, it applies only to this module's own unit by default.
        """
        _controls(self).set_gradient_divide_factor(factor, recurse)
        module = cast(nn.Module, self)
        for record in filter(None, map(record_of, module.modules() if recurse else [module])):
            record.has_divide_factor, record.needs_divide_factor = True, False

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_modules_to_forward_prefetch(self, modules: Sequence[nn.Module]) -> None:  # type: ignore[override]
        """Sets the units to prefetch when this one is used in forward.

        By default, or with an empty list, libfsdp prefetches the unit that came next in earlier
        steps. It raises `UsageError` unless this module and each of those has a unit of its own.
        """
        _controls(self).set_prefetch(_marks_of(modules), True)

    def set_modules_to_backward_prefetch(self, modules: Sequence[nn.Module]) -> None:  # type: ignore[override]
        """Does the same as `set_modules_to_forward_prefetch`, for backward."""
        _controls(self).set_prefetch(_marks_of(modules), False)

    def register_comm_hook(self, hook: CommHook | None, *, recurse: bool = True) -> None:
        """Replaces the reduction of gradients with a hook. None restores the default.

        The hook takes a `GradBucket`, and returns this rank's piece of the sum over all ranks, as a
        tensor or a `GradFuture`. It runs on every rank in the same order. It must communicate only
        through the bucket, and must not use the model.
        """
        if hook is not None and not callable(hook):
            raise refuse(f"the comm hook is {hook!r}; expected a function of a GradBucket")
        _C.register_comm_hook(_controls(self), hook, recurse)

    def _get_fsdp_state(self) -> CastsOnly:  # type: ignore[override]
        return CastsOnly()

    def __reduce_ex__(self, _protocol: object) -> NoReturn:
        refuse_to_pickle()

    def _not_needed(self, *_args: object, **_kwargs: object) -> None:
        """Does nothing. libfsdp gives the same result without this method of FSDP2's."""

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


# Whatever else FSDP2's class has in this version of torch would look for its own state.
for _name in vars(fsdp.FSDPModule).keys() - vars(FSDPModule).keys():
    if _name.startswith(("set_", "get_")):
        _refusal = functools.partialmethod(
            FSDPModule._refused, _name, "libfsdp has no such setting"
        )
        setattr(FSDPModule, _name, _refusal)


def _registry(module: FSDPModule) -> dict[str, RegistryItem]:
    """PyTorch's composable `replicate` looks here for the modules that it must leave alone."""
    return {**vars(module).get(REGISTRY_KEY, {}), "fully_shard": RegistryItem()}


setattr(FSDPModule, REGISTRY_KEY, property(_registry))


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

    def call(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        try:
            return kind.__call__(self, *args, **kwargs)
        except KeyboardInterrupt:  # Torch runs no forward hook after it, not even `always_call`.
            abandon_calls(self)
            raise

    names = {
        "__call__": call,
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),  # As a slice of a Sequential.
    }
    return type(kind.__name__, (kind, FSDPModule), names)

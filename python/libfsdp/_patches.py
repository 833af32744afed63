"""What the first `fully_shard` or collective changes in torch.

Each wrapper is at a place where torch reaches a tensor's memory without an operator, or looks for a
DTensor. All leave a plain tensor as it was.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.output_graph import OutputGraph
from torch.distributed import _state_dict_utils
from torch.distributed._composable.replicate import _ReplicateState
from torch.distributed.checkpoint._state_dict_stager import StateDictStager
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._composable import hide_from_pipeline_stages, start_replicating
from ._copy import copy_parameter
from ._dtensor import (
    as_real_dtensor,
    dtensor_attributes,
    from_real_dtensor,
    is_real_dtensor,
    is_same_on,
    stand_in_for,
    to_local,
)
from ._engine import _C, is_tracing, never_compiled
from ._meta import to_empty
from ._records import note_change
from ._stock_optimizers import before_step, step_adafactor
from ._table import ParameterTable
from ._whole_tensor import hold

_DATA = vars(torch._C.TensorBase)["data"]


@functools.cache
def patch_torch() -> None:
    register_optimizer_step_pre_hook(before_step)
    nn.modules.module.register_module_parameter_registration_hook(note_change)
    nn.modules.module.register_module_module_registration_hook(note_change)
    for name, method in (("to_local", to_local), ("full_tensor", _full_tensor)):
        setattr(torch.Tensor, name, _as_method(method))
    setattr(nn.Parameter, "data", property(_DATA.__get__, _set_data))  # noqa: B010
    _wrap(torch.Tensor, "__reduce_ex__", _reduce)
    _wrap(torch.Tensor, "numpy", _numpy)
    _wrap(torch.Tensor, "__deepcopy__", _copy_tensor)
    _wrap(nn.Parameter, "__deepcopy__", _copy_parameter)
    _wrap(nn.Parameter, "data_ptr", _data_ptr)
    _wrap(torch.Tensor, "new", _new)
    _wrap(torch.Tensor, "new_tensor", _new)
    _wrap(nn.Module, "to_empty", to_empty)
    _wrap(nn.Module, "_apply", _without_swapping)
    _wrap(nn.Module, "_load_from_state_dict", _without_swapping)
    _wrap(torch.serialization, "_open_zipfile_writer", _open_at_first_write)
    _wrap(sys.modules["torch.optim._adafactor"], "adafactor", never_compiled(step_adafactor))
    _wrap(OutputGraph, "call_user_compiler", _compile)
    for name in ("_enable_profiler", "_disable_profiler"):
        _wrap(torch.autograd.profiler, name, _switch_profiler)
    _C.follow_profiler(lambda: None)
    _pose_as_dtensors()
    _wrap(_ReplicateState, "init", start_replicating)
    hide_from_pipeline_stages()


def _pose_as_dtensors() -> None:
    _C.pose_as(DTensor, is_tracing)
    for attribute in dtensor_attributes():
        setattr(torch.Tensor, attribute.name, attribute)
    setattr(nn.Parameter, "is_meta", property(_is_meta))  # noqa: B010
    nn.modules.module.register_module_parameter_registration_hook(stand_in_for)  # type: ignore[arg-type]
    _wrap(dist.ProcessGroup, "allreduce", _all_reduce)
    # These two gather, copy and stage a state dict by way of a DTensor's private fields.
    _wrap(_state_dict_utils, "_iterate_state_dict", _iterate_state_dict)
    _wrap(StateDictStager, "_offload_tensor", _offload_tensor)


def _is_meta(self: nn.Parameter) -> bool:
    """Under FSDP2 a parameter stays on the meta device until it is loaded or initialized."""
    return self.device.type == "meta" or (_C.lacks_values(self) and not is_tracing())


def _all_reduce(
    original: Callable[..., object],
    group: dist.ProcessGroup,
    /,
    *args: Any,  # noqa: ANN401
    **kwargs: Any,  # noqa: ANN401
) -> object:
    """FSDP2 doesn't shard a parameter that is added later, so its users average that gradient.

    Here it is the mean already, and averaging it changes nothing. The engine refuses all else.
    """
    match args:
        case ([tensor], dist.AllreduceOptions(reduceOp=op)) if (
            op == dist.ReduceOp.AVG and is_same_on(group, tensor)  # type: ignore[comparison-overlap]
        ):
            nothing = torch.zeros(1, device=tensor.device_mesh.device_type)
            return original(group, [nothing], dist.AllreduceOptions())
    return original(group, *args, **kwargs)


def _iterate_state_dict(
    original: Callable[..., object], value: object, *args: object, **kwargs: object
) -> object:
    return original(as_real_dtensor(value), *args, **kwargs)


def _offload_tensor(
    original: Callable[..., object],
    stager: StateDictStager,
    tensor: torch.Tensor,
    memo: dict[int, Any],
    **options: object,
) -> object:
    stand_in = as_real_dtensor(tensor)
    memo.setdefault(id(memo), []).append(stand_in)  # The memo knows it only by its address.
    return original(stager, stand_in, memo, **options)


def _as_method(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda self, *, grad_placements=None: function(self)


def _full_tensor(self: torch.Tensor) -> torch.Tensor:
    """A gradient's norm is a plain tensor, where FSDP2's has to be gathered."""
    if not _C.is_sharded(self):
        return self
    if self.requires_grad and torch.is_grad_enabled():
        return self.clone()
    return _C.full_tensor(self, None)


def _set_data(self: nn.Parameter, value: torch.Tensor) -> None:
    if isinstance(value, torch.Tensor) and (pair := _C.handle_and_shard(self)) and pair[1] is self:
        _C.assign(self, from_real_dtensor(value, self) if is_real_dtensor(value) else value)
    else:
        _DATA.__set__(self, value)


def _without_swapping(
    original: Callable[..., object], self: nn.Module, *args: object, **kwargs: object
) -> object:
    """`swap_tensors` would part a shard from its unit. Writing in place keeps the object too."""
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    if not swaps or not isinstance(self._parameters, ParameterTable):
        return original(self, *args, **kwargs)
    torch.__future__.set_swap_module_params_on_conversion(False)
    try:
        return original(self, *args, **kwargs)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(True)


def _reduce(original: Callable[..., object], self: torch.Tensor, protocol: int) -> object:
    """Whole copies of all the state might not fit on a GPU, so they go back there at the load."""
    if not _C.exports_a_copy(self):
        return original(self, protocol)
    if not _C.is_sharded(self):
        hold(self)
        return original(self, protocol)
    whole = _C.whole_copy(self, "torch.save").cpu()
    if self.is_cpu:
        return original(whole.requires_grad_(self.requires_grad), protocol)
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    return rebuild, (whole, self.dtype, str(self.device), self.requires_grad)


def _numpy(original: Callable[..., Any], self: torch.Tensor, **options: bool) -> object:
    """A write to a copy would be lost."""
    array = original(self, **options)
    if _C.exports_a_copy(self) and self.is_cpu:
        array.flags.writeable = False
    return array


def _wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)


def _copy_tensor(
    original: Callable[..., object], self: torch.Tensor, memo: dict[int, Any]
) -> object:
    """It would copy the storage, which has no memory."""
    if _C.is_managed(self) and self.is_leaf and id(self) not in memo:
        memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
    return memo[id(self)] if id(self) in memo else original(self, memo)


def _copy_parameter(
    original: Callable[..., object], self: nn.Parameter, memo: dict[int, Any]
) -> object:
    copy_parameter(self, memo, self.device)
    return original(self, memo)


def _data_ptr(original: Callable[..., object], self: nn.Parameter) -> object:
    """Adapter libraries compare those of frozen weights to find ties. A kernel only reads them."""
    pair = _C.handle_and_shard(self)
    if not pair or (self is pair[1] and self.requires_grad):
        return original(self)
    whole = _C.whole_parameter(self.detach())
    with contextlib.suppress(RuntimeError):  # Its unit is held already.
        return original(whole)
    hold(whole)
    return original(whole)


def _new(
    original: Callable[..., object], self: torch.Tensor, *args: object, **kwargs: object
) -> object:
    """They take the tensor's highest dispatch key for its device."""
    return original(self.new_empty(0) if _C.is_managed(self) else self, *args, **kwargs)


class _LateWriter(contextlib.ExitStack):
    def __init__(self, open_file: Callable[[], Any]) -> None:
        super().__init__()
        self._opened = functools.cache(lambda: self.enter_context(open_file()))

    def __getattr__(self, name: str) -> object:
        return getattr(self._opened(), name)


def _open_at_first_write(original: Callable[..., Any], file: object) -> object:
    """`torch.save` would empty a named file before it pickles, which is when a gather may fail."""
    is_named = isinstance(file, str | os.PathLike)
    return _LateWriter(lambda: original(file)) if is_named else original(file)


def _compile(
    original: Callable[..., object],
    self: OutputGraph,
    graph: torch.fx.GraphModule,
    inputs: list[object],
) -> object:
    """A compiled kernel needs the memory of the whole, so such a graph stays operators."""
    if any(isinstance(each, torch.Tensor) and _C.is_sharded(each) for each in inputs):
        return graph.forward
    return original(self, graph, inputs)


def _switch_profiler(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    """With `record_shapes` it reads the pointer of every operand."""
    results = []
    _C.follow_profiler(lambda: results.append(original(*args, **kwargs)))
    return results[0]

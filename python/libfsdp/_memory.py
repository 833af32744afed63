"""What a rank holds, and what it would hold. Neither call communicates."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy
from torch.optim import Optimizer

from . import wrap
from ._engine import _C, refuse
from ._mirror import Mirror
from ._policies import checked_offload, checked_precision
from ._records import Unit
from ._shard import checked_reshard, native_policy
from ._world import Mesh


def memory_report(module: nn.Module, *optimizers: Optimizer) -> _C.MemoryReport:
    """Returns this rank's current and peak bytes, by purpose. It doesn't communicate.

    It covers all units in the module's world, and the state of the given optimizers.
    """
    state = [
        (parameter, value)
        for optimizer in optimizers
        for parameter, fields in optimizer.state.items()
        if isinstance(parameter, torch.Tensor)
        for value in fields.values()
        if isinstance(value, torch.Tensor) and (value.dim() > 0 or _C.is_sharded(value))
    ]
    return _C.memory_report(Mirror().add(module), state)


def estimate_memory(
    module: nn.Module,
    ranks: int,
    *,
    auto_wrap: wrap.Policy | None = None,
    mesh: Mesh | None = None,
    reshard_after_forward: bool | int | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    offload_policy: OffloadPolicy | None = None,
    ignored_modules: Iterable[nn.Module] = (),
    ignored_params: Iterable[nn.Parameter] = (),
    optimizer_states: int = 2,
    backend: str | None = None,
    resident_budget: int | None = None,
    eight_bit_state: bool = False,
    step_in_backward: bool = False,
) -> _C.MemoryUse:
    """Predicts the peaks of `memory_report` for training on `ranks` ranks. It doesn't communicate.

    Pass a model that is not sharded, ideally one on the meta device. The estimate assumes that its
    submodules run in the order they were registered.

    - `auto_wrap`, `mesh`, `reshard_after_forward`, `mp_policy`, `offload_policy`, `ignored_modules`
      and `ignored_params`: as for `fully_shard`, except that a mesh must be a `Mesh`.
    - `optimizer_states`: how many tensors the optimizer keeps for each trained parameter, which is
      2 for Adam, 1 for Muon or SGD with momentum, and 0 for Adafactor.
    - `backend`: "nccl" for GPUs, or "gloo" or "shm" for CPUs. The default is the environment
      variable `FSDP_BACKEND`, or else "nccl".
    - `resident_budget`: the bytes that the job passes to `World.set_resident_budget`.
    - `eight_bit_state`: whether the optimizer is `optim.AdamW8bit`.
    - `step_in_backward`: whether the job steps inside that function's block.
    """
    if not isinstance(mesh, Mesh | None):
        raise refuse(f"an estimate's mesh is {mesh!r}; expected a libfsdp.Mesh")
    policies = checked_precision(mp_policy), checked_offload(offload_policy)
    unit = Unit(None, mesh or Mesh(), checked_reshard(reshard_after_forward), *policies)
    mirror = Mirror()
    root = mirror.add(module)
    return _C.estimate_memory(
        root,
        ranks,
        unit.shape,
        native_policy(auto_wrap, mirror, unit, {}),
        [mirror.add(each) for each in ignored_modules],
        list(ignored_params),
        optimizer_states,
        backend,
        resident_budget,
        eight_bit_state,
        step_in_backward,
    )

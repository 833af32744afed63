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
    """Current and peak bytes by kind, for all units of the module's world."""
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
) -> _C.MemoryUse:
    """The peaks of `memory_report` in training, for an unsharded model, best on the meta device."""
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
    )

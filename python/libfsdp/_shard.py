"""`fully_shard`: checks FSDP2's arguments, and hands the modules to the engine."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import Shard

from . import wrap
from ._changes import refresh_controls, watch_tree
from ._composable import make_room_for_hooks, replicated_below
from ._copy import allow_deepcopy
from ._dtensor import is_real_dtensor
from ._engine import _C, refuse
from ._managed import take_over
from ._meta import mark_meta_buffers
from ._mirror import Mirror
from ._module import FSDPModule
from ._patches import patch_torch
from ._policies import checked_offload, checked_precision
from ._records import Unit, record_of
from ._stock_optimizers import watch_optimizers
from ._world import Mesh, distributions_of, resolve_mesh

Modules = TypeVar("Modules", bound=nn.Module | Sequence[nn.Module])


def fully_shard(
    module: Modules,
    *,
    mesh: DeviceMesh | Mesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], object] | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    offload_policy: OffloadPolicy | None = None,
    ignored_params: Iterable[nn.Parameter] | None = None,
    dp_mesh_dims: None = None,
    auto_wrap: wrap.Policy | None = None,
    ignored_modules: Iterable[nn.Module] | None = None,
    sync_batch_norm: bool = False,
    keep_matrices_whole: bool = False,
    world: _C.World | None = None,
) -> Modules:
    """Shards the parameters of a module, or of a list of modules, and returns its argument.

    The parameters that no earlier call took become one unit, so shard the children first and the
    root last. Every rank must make the same calls. Each module moves to the world's device, takes
    rank 0's weights and buffers, and becomes an `FSDPModule`.

    Parameters on the meta device get their values later, from a load or from an initialization
    after `to_empty()`. Parameters that the model gains later are sharded at its next forward with
    gradients.

    - `mesh`: a `Mesh`, or a `DeviceMesh` of one or two dimensions with its ranks in ascending
      order. The default is one copy of the model, sharded over all ranks.
    - `reshard_after_forward`: whether the gathered parameters may be freed between forward and
      backward. None means True. False saves an all-gather and costs memory. A number keeps them
      sharded over that many consecutive ranks.
    - `mp_policy`: the dtypes to compute and communicate in. By default nothing is cast.
    - `offload_policy`: a `CPUOffloadPolicy` keeps the shards and their gradients in host memory.
    - `ignored_params` and `ignored_modules`: these are not moved, sharded or set to rank 0's
      values, also in later calls on their parents. Each rank keeps its own gradients for them.
    - `auto_wrap`: a policy from `libfsdp.wrap` that picks submodules to become units of their own.
    - `sync_batch_norm`: whether every BatchNorm below the module trains on the statistics of all
      ranks' batches. All ranks must then call them in the same order.
    - `keep_matrices_whole`: cuts each unit as a whole, as in C++, so that most parameters lie on
      one rank. `Muon` then sends little, but the shards are no DTensors.
    - `world`: the ranks to shard over. The default is those of the `DeviceMesh`, or else `init()`.
    - `shard_placement_fn`: it raises `UsageError` if it returns anything but None or `Shard(0)`.
    - `dp_mesh_dims`: not supported. Anything but None raises `UsageError`.
    """
    world, mesh = resolve_mesh(mesh, world)
    policies = checked_precision(mp_policy), checked_offload(offload_policy)
    unit = Unit(world, mesh, checked_reshard(reshard_after_forward), *policies, sync_batch_norm, keep_matrices_whole)
    roots = list(module) if isinstance(module, list | tuple) else [module]
    _refuse_unsupported(roots, shard_placement_fn, dp_mesh_dims)
    shard(roots, unit, auto_wrap, list(ignored_modules or ()), list(ignored_params or ()))
    return module


def _state_of(module: nn.Module) -> object:
    return module._get_fsdp_state() if isinstance(module, FSDPModule) else None


vars(fully_shard)["state"] = _state_of  # FSDP2's function has it, and torch's own code calls it.


def replicate(module: Modules, **options: Any) -> Modules:  # noqa: ANN401
    """Sets up data parallelism without sharding, like DDP. Every rank must call it.

    Every rank keeps all weights, and gradients are all-reduced. It takes the options of
    `fully_shard` except `mesh`. Pass `auto_wrap` so that the all-reduces overlap with backward.
    """
    if "mesh" in options:
        raise refuse("replicate takes no mesh. For one that also shards, call fully_shard.")
    return fully_shard(module, mesh=Mesh(shard=1), **options)


def shard(
    roots: list[Any],
    unit: Unit,
    policy: wrap.Policy | None,
    ignored_modules: list[nn.Module],
    ignored_params: Sequence[torch.Tensor],
) -> None:
    ignored_modules = ignored_modules + replicated_below(roots)
    mirror = Mirror()
    nodes = [mirror.add(root) for root in roots]
    is_again = any(record_of(root) for root in roots)
    if not all(isinstance(parameter, torch.Tensor) for parameter in ignored_params):
        raise refuse("ignored_params holds something other than a tensor")
    _refuse_unshardable(mirror, unit, ignored_modules, ignored_params)
    ignored = [mirror.add(module) for module in ignored_modules]
    picked: dict[nn.Module, Unit] = {}
    native = native_policy(policy, mirror, unit, picked)
    with _keeping_hooks(mirror, ignored_modules, ignored_params):
        _C.fully_shard(
            nodes, unit.world, unit.shape, native, unit.sync_batch_norm, ignored, ignored_params
        )
    unit = _renumbered(unit)
    for module in take_over(mirror, picked, unit):
        allow_deepcopy(module, shard)
    meshes = [each.mesh for each in (*picked.values(), unit)]
    distributions = distributions_of(cast(_C.World, unit.world), meshes)
    for root in roots:
        for parameter in root.parameters():
            _C.set_distribution(parameter, distributions)
        mark_meta_buffers(root)
        watch_tree(root, shard)
        if is_again:
            refresh_controls(root)
    patch_torch()
    watch_optimizers(roots)


@contextmanager
def _keeping_hooks(
    mirror: Mirror, ignored_modules: list[nn.Module], ignored_params: Sequence[torch.Tensor]
) -> Iterator[None]:
    """The engine takes a sharded parameter's post-accumulate hook, and runs its table itself."""
    ignored = {*ignored_params, *(p for module in ignored_modules for p in module.parameters())}
    hooked = []
    for parameter in {*ignored, *(p for m in mirror.nodes for p in m.parameters(recurse=False))}:
        if _C.is_managed(parameter) or _C.is_ignored(parameter):
            continue
        if parameter in ignored:
            make_room_for_hooks(parameter)
        elif parameter._post_accumulate_grad_hooks is not None:
            _C.unhook(parameter)
            hooked.append(parameter)
    try:
        yield
    finally:
        for parameter in hooked:
            if not _C.is_managed(parameter):  # The call has failed, or left it alone.
                parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def _renumbered(unit: Unit, **changes: Any) -> Unit:  # noqa: ANN401
    options = {name: value for name, value in vars(unit).items() if name != "number"}
    return Unit(**options | changes)


def native_policy(
    policy: wrap.Policy | None, mirror: Mirror, root: Unit, picked: dict[nn.Module, Unit]
) -> _C.Policy | None:
    if policy is None:
        return None
    if not isinstance(policy, wrap.Policy):
        raise refuse(f"auto_wrap is {policy!r}; expected a policy from libfsdp.wrap")
    checks: dict[str, Callable[[Any], object]] = {
        "mesh": lambda mesh: mesh if root.world is None else resolve_mesh(mesh, root.world)[1],
        "reshard_after_forward": checked_reshard,
        "mp_policy": checked_precision,
        "offload_policy": checked_offload,
    }
    modules = {node.address(): module for module, node in mirror.nodes.items()}

    def selects(address: int, path: str, numel: int) -> object:
        answer = policy.selects(wrap.Candidate(modules[address], path, numel))
        if not isinstance(answer, Mapping) and not answer:
            return None
        changes: dict[str, Any] = dict(answer) if isinstance(answer, Mapping) else {}
        if others := changes.keys() - checks.keys():
            raise refuse(
                f"for module '{path}', the policy may change only {', '.join(checks)}, and not "
                f"{min(others)}"
            )
        changes = {name: checks[name](value) for name, value in changes.items()}
        picked[modules[address]] = _renumbered(root, sync_batch_norm=False, **changes)
        return picked[modules[address]].shape

    return _C.Policy(selects, policy.description)


def checked_reshard(value: object) -> bool | int:
    if not isinstance(value, int | None):
        raise refuse(f"reshard_after_forward is {value!r}; expected a bool or a number of ranks")
    return True if value is None else value


def _refuse_unsupported(
    roots: list[Any], placement_of: Callable[[nn.Parameter], object] | None, mesh_dims: object
) -> None:
    for root in roots if placement_of else ():
        for name, parameter in root.named_parameters():
            is_new = not _C.handle_and_shard(parameter)
            if (
                placement_of
                and is_new
                and (found := placement_of(parameter)) not in (None, Shard(0))
            ):
                raise refuse(
                    f"shard_placement_fn gives {found!r} for '{name}', which is not supported: a "
                    "shard is always some rows of dim 0"
                )
    if mesh_dims is not None:
        raise refuse("dp_mesh_dims is not supported: pass the data-parallel part as the mesh")


def _refuse_unshardable(
    mirror: Mirror,
    unit: Unit,
    ignored_modules: list[nn.Module],
    ignored_params: Sequence[torch.Tensor],
) -> None:
    skipped = {below for module in ignored_modules for below in module.modules()}
    for module in mirror.nodes:
        if (record := record_of(module)) and record.unit is None:
            skipped.update(module.modules())
    ignored = set(ignored_params)
    for module in (module for module in mirror.nodes if module not in skipped):
        kind = type(module).__name__
        if isinstance(module, torch.jit.ScriptModule):
            raise refuse(f"can't shard {kind}: it is TorchScript. Put it in ignored_modules.")
        taken = False
        for name, parameter in module.named_parameters(recurse=False):
            if parameter in ignored or _C.is_ignored(parameter):
                continue
            taken = True
            if is_real_dtensor(parameter):
                raise refuse(
                    f"can't shard parameter '{name}' of {kind}: it is a DTensor already. Tensor "
                    "and expert parallelism are not supported."
                )
            if type(parameter) is not nn.Parameter:
                raise refuse(
                    f"can't shard parameter '{name}' of {kind}: it is a "
                    f"{type(parameter).__name__}. Put it in ignored_params, or if it is lazy, call "
                    "the module once first."
                )
        if (
            unit.sync_batch_norm
            and isinstance(module, nn.modules.batchnorm._BatchNorm)
            and not taken
        ):
            raise refuse(
                f"can't synchronize {kind}: it has no sharded weight, so its calls can't be seen. "
                "Turn on affine, or put it in ignored_modules."
            )

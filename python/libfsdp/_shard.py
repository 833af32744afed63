"""`fully_shard`: checks FSDP2's arguments, and hands the modules to the engine."""

import functools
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
from ._engine import _C, refuse
from ._managed import take_over
from ._meshes import GivenMesh, distributions_of, resolve_mesh
from ._meta import mark_meta_buffers
from ._mirror import Mirror
from ._module import FSDPModule
from ._patches import patch_torch
from ._policies import checked_offload, checked_precision
from ._records import Unit, record_of
from ._slices import Entry, as_slices, distribution_for, mark_possible_experts, other_meshes
from ._stock_optimizers import watch_optimizers
from ._world import Mesh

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
    dp_mesh_dims: object = None,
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
    - `shard_placement_fn`: returns `Shard(dim)` for a parameter, or None for `Shard(0)`. Any other
      dimension must be a multiple of the number of shards.
    - `dp_mesh_dims`: a `DataParallelMeshDims`, which names the axes of `mesh` to shard and
      replicate along. Parameters that are DTensors must then lie on all of `mesh`.

    A parameter that is a DTensor keeps its placements in forward, and is sharded over `mesh` too.
    """
    roots: list[Any] = list(module) if isinstance(module, list | tuple) else [module]
    ignored = list(ignored_modules or ()), list(ignored_params or ())
    beside = other_meshes(_checked(roots), _free_entries(roots, *ignored))
    world, mesh = resolve_mesh(mesh, world, beside, dp_mesh_dims)
    policies = checked_precision(mp_policy), checked_offload(offload_policy)
    reshard = checked_reshard(reshard_after_forward)
    unit = Unit(
        world, mesh, reshard, *policies, sync_batch_norm, keep_matrices_whole, shard_placement_fn
    )
    shard(roots, unit, auto_wrap, *ignored)
    mark_possible_experts(roots, unit)
    return module


def _checked(modules: list[Any]) -> list[nn.Module]:
    for module in modules:
        if not isinstance(module, nn.Module):
            raise refuse(f"expected a torch.nn.Module, and got {type(module).__name__}")
    return modules


def _free_modules(roots: list[nn.Module], ignored: list[nn.Module]) -> list[nn.Module]:
    modules = dict.fromkeys(module for root in roots for module in root.modules())
    earlier = [each for each in modules if (record := record_of(each)) and record.unit is None]
    left = _checked([*ignored, *earlier, *replicated_below(roots)])
    skipped = {below for module in left for below in module.modules()}
    return [module for module in modules if module not in skipped]


def _free_entries(
    roots: list[nn.Module], ignored_modules: list[nn.Module], ignored_params: Sequence[object]
) -> list[Entry]:
    """The parameters that the call is to take."""
    ignored = set(map(id, ignored_params))
    return [
        (module, name)
        for module in _free_modules(roots, ignored_modules)
        for name, each in module.named_parameters(recurse=False, remove_duplicate=False)
        if id(each) not in ignored and not _C.is_ignored(each) and not _C.handle_and_shard(each)
    ]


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
    if not all(isinstance(parameter, torch.Tensor) for parameter in ignored_params):
        raise refuse("ignored_params holds something other than a tensor")
    is_again = any(record_of(root) for root in roots)
    entries = _free_entries(roots, ignored_modules, ignored_params)
    dims = [_shard_dim(unit, *entry) for entry in entries]
    ignored_modules = ignored_modules + replicated_below(roots)
    picked: dict[nn.Module, Unit] = {}
    with as_slices(entries, unit):
        _refuse_unshardable(_free_modules(roots, ignored_modules), unit, ignored_params)
        mirror = Mirror()
        nodes = [mirror.add(root) for root in roots]
        ignored = [mirror.add(module) for module in ignored_modules]
        native = native_policy(policy, mirror, unit, picked)
        parameters = (cast(torch.Tensor, module._parameters[name]) for module, name in entries)
        by_tensor = [(p, dim) for p, dim in zip(parameters, dims, strict=True) if dim]
        arguments = unit.world, unit.shape, native, unit.sync_batch_norm, ignored, ignored_params
        with _keeping_hooks(mirror, ignored_modules, ignored_params):
            _C.fully_shard(nodes, *arguments, by_tensor)
    unit = _renumbered(unit)
    for module in take_over(mirror, picked, unit):
        allow_deepcopy(module, shard)
    meshes = [each.mesh for each in (*picked.values(), unit)]
    choose = functools.partial(
        distribution_for, distributions_of(cast(_C.World, unit.world), meshes)
    )
    for root in roots:
        for parameter in root.parameters():
            _C.set_distribution(parameter, choose)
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
        if "mesh" in changes and isinstance(root.mesh, GivenMesh) and root.mesh.shard_over:
            raise refuse(f"beside DTensors, give module '{path}' its mesh in a call of its own")
        changes = {name: checks[name](value) for name, value in changes.items()}
        picked[modules[address]] = _renumbered(root, sync_batch_norm=False, **changes)
        return picked[modules[address]].shape

    return _C.Policy(selects, policy.description)


def checked_reshard(value: object) -> bool | int:
    if not isinstance(value, int | None):
        raise refuse(f"reshard_after_forward is {value!r}; expected a bool or a number of ranks")
    return True if value is None else value


def _shard_dim(unit: Unit, module: nn.Module, name: str) -> int:
    parameter = cast(nn.Parameter, module._parameters[name])
    placement = unit.placement_of(parameter) if unit.placement_of else None
    if placement is None:
        return 0
    if type(placement) is not Shard:
        raise refuse(
            f"shard_placement_fn gives {placement!r} for '{name}' of {type(module).__name__}; "
            "expected a Shard or None. For another mesh, call fully_shard on that module first."
        )
    return placement.dim + parameter.dim() if placement.dim < 0 else placement.dim


def _refuse_unshardable(
    modules: list[nn.Module], unit: Unit, ignored_params: Sequence[torch.Tensor]
) -> None:
    ignored = set(ignored_params)
    for module in modules:
        kind = type(module).__name__
        if isinstance(module, torch.jit.ScriptModule):
            raise refuse(f"can't shard {kind}: it is TorchScript. Put it in ignored_modules.")
        taken = False
        for name, parameter in module.named_parameters(recurse=False):
            if parameter in ignored or _C.is_ignored(parameter):
                continue
            taken = True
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

"""From `torch.distributed`'s groups to the engine's worlds."""

import functools
import hashlib
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast, overload
from unittest import mock

import torch
import torch.distributed as dist

from ._engine import _C, refuse

# One a group: two would mistake each other's messages.
_worlds: dict[dist.ProcessGroup, _C.World] = {}


@dataclass(frozen=True)
class Mesh:
    """Arranges the ranks as several copies of the model, each sharded over some of the ranks.

    The two numbers must multiply to the size of the world. If you give only one, the other is
    worked out.
    """

    #: The number of copies of the model. Gradients are all-reduced between them.
    replicate: int | None = None
    #: The number of consecutive ranks that each copy is sharded over.
    shard: int | None = None


def init(
    *,
    group: dist.ProcessGroup | None = None,
    device: torch.device | str | None = None,
    timeout: timedelta | float | None = None,
    trace: str | os.PathLike[str] | None = None,
) -> _C.World:
    """Returns the world of a process group. All its ranks must make the first call together.

    `fully_shard` calls it for you, so call it first only to set an option. A `timeout` or a `trace`
    raises `UsageError` if the world exists already.

    - `group`: the default is `torch.distributed`'s default group. If there is none, libfsdp
      connects to the ranks that the launcher started, and without a launcher there is one rank.
    - `device`: the default is a GPU if the group uses NCCL, and otherwise the CPU. The GPU is the
      current one if the program has used CUDA, and otherwise that of `LOCAL_RANK`.
    - `timeout`: how long a rank waits for the others before it raises `CommError`, in seconds if it
      is a number. It can only shorten the group's own timeout.
    - `trace`: a folder in which each rank writes a trace that Perfetto can open.
    """
    wanted = None if device is None else torch.device(device)
    limit = timedelta(seconds=timeout) if isinstance(timeout, int | float) else timeout
    if limit is not None and not (isinstance(limit, timedelta) and limit > timedelta()):
        raise refuse(f"timeout is {timeout!r}; expected a positive timedelta, or seconds")
    folder = None if trace is None else os.fspath(trace)
    if group is None and not dist.is_initialized():
        world = _C.launched_world(wanted, limit, folder)
    else:
        world = _world_on(dist.group.WORLD if group is None else group, wanted, limit, folder)
    if wanted and wanted not in (world.device(), torch.device(world.device().type)):
        raise refuse(f"the group's world is on {world.device()} already, and not on {wanted}")
    return world


def _world_on(
    group: object, device: torch.device | None, timeout: timedelta | None, trace: str | None
) -> _C.World:
    if not isinstance(group, dist.ProcessGroup):
        raise refuse(f"expected a process group that this rank is in, and got {group!r}")
    if group not in _worlds:
        device = _select(device or _default_device(group), group)
        _worlds[group] = _C.world_on(
            group.group_name, device, timeout, trace, group is dist.group.WORLD
        )
        _serve_in_barriers()
    elif timeout or trace:
        option = "timeout" if timeout else "trace"
        raise refuse(f"init was given a {option}, but the world exists already. Call it first.")
    return _worlds[group]


def _default_device(group: dist.ProcessGroup) -> torch.device:
    for entry in dist.get_backend_config(group).split(","):
        kind, _, backend = entry.partition(":")
        if backend.startswith("nccl") and torch.get_device_module(kind).is_available():
            return torch.device(kind)
    return torch.device("cpu")


def _select(device: torch.device, group: dist.ProcessGroup) -> torch.device:
    """Makes the rank's GPU the current one, chosen as `init_device_mesh` would."""
    if device.type == "cpu":
        return device
    gpus = torch.get_device_module(device)
    bound = group.bound_device_id
    index: int | None = device.index
    if index is None and bound and bound.type == device.type:
        index = bound.index
    if index is None:
        index = gpus.current_device() if gpus.is_initialized() else _local_gpu(gpus.device_count())
    gpus.set_device(index)
    return torch.device(device.type, index)


def _local_gpu(count: int) -> int:
    # A scheduler may show each rank only its own GPU, and `multiprocessing.spawn` sets no variable.
    if count == 1 or "LOCAL_RANK" not in os.environ:
        return dist.get_rank() % max(count, 1)
    index = int(os.environ["LOCAL_RANK"])
    if index >= count:
        raise refuse(f"this is local rank {index}, but the host has {count} GPUs")
    return index


@functools.cache
def _serve_in_barriers() -> None:
    """A rank that saves or evaluates alone needs the shards of those that wait for it."""
    barrier = dist.ProcessGroup.barrier

    def serving(group: dist.ProcessGroup, /, *args: Any, **kwargs: Any) -> object:  # noqa: ANN401
        options = kwargs.get("opts", args[0] if args else None)
        if group in _worlds and not getattr(options, "asyncOp", False):
            _C.serve_until_barrier(_worlds[group])
        return barrier(group, *args, **kwargs)

    dist.ProcessGroup.barrier = serving  # type: ignore[assignment, method-assign]


def group_of(world: _C.World) -> dist.ProcessGroup | None:
    return next((group for group, each in _worlds.items() if each == world), None)


def group_among(ranks: list[int], backend: str | None = None) -> dist.ProcessGroup:
    """All of these ranks, and no others, make the first call together."""
    return _group_among(dist.group.WORLD, tuple(ranks), backend)


@functools.cache
def _group_among(_job: object, ranks: tuple[int, ...], backend: str | None) -> dist.ProcessGroup:
    """Torch's own name counts the groups that a rank is in, so two ranks might never meet."""
    name = hashlib.sha256(f"libfsdp {backend} {ranks}".encode()).hexdigest()[:40]
    with mock.patch.object(dist.distributed_c10d, "_process_group_name", return_value=name):
        group = dist.new_group(list(ranks), backend=backend, use_local_synchronization=True)
    return cast(dist.ProcessGroup, group)


def world_among(ranks: list[int], device: str) -> _C.World:
    is_all = len(ranks) == dist.get_world_size()
    return init(group=None if is_all else group_among(ranks), device=device)


def ranks_in(group: dist.ProcessGroup) -> list[int]:
    return dist.get_process_group_ranks(group)


def seed_ranks(seed: int | None = None, *, world: _C.World | None = None) -> int:
    """Gives each rank's default generators a different seed, and returns this rank's.

    Call it after the model is built, so that noise and dropout differ between ranks. Without
    `seed`, it draws one from the CPU generator. It doesn't communicate.
    """
    return _C.seed_ranks(seed, world or init())


@overload
def mean_over_ranks(value: float, weight: float = 1, *, world: _C.World | None = None) -> float: ...
@overload
def mean_over_ranks(
    value: torch.Tensor, weight: float = 1, *, world: _C.World | None = None
) -> torch.Tensor: ...
def mean_over_ranks(
    value: float | torch.Tensor, weight: float = 1, *, world: _C.World | None = None
) -> float | torch.Tensor:
    """Returns the mean of a number or a tensor over the ranks. Every rank must call it.

    Each rank's value counts by its `weight`, such as its number of samples. A rank with weight 0
    doesn't count, even if its value is NaN.
    """
    if isinstance(value, torch.Tensor):
        return _C.mean_of_tensor(value, weight, world or init())
    return _C.mean_of_number(value, weight, world or init())

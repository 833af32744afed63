# The extension, which csrc/python defines.

import os
import pathlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from ._meshes import Distribution

_Path: TypeAlias = str | os.PathLike[str]
_Entries: TypeAlias = list[tuple[str, Tensor, tuple[list[int], int, list[int]] | None]]
_Groups: TypeAlias = list[tuple[list[str], dict[str, Any]]]
_Report: TypeAlias = tuple[list[str], list[str]]

class Error(RuntimeError):
    """The base class of libfsdp's exceptions.

    An error inside an operator or a backward arrives as a plain `RuntimeError` instead, because
    PyTorch raises it.
    """

class UsageError(Error):
    """The program passed an invalid argument, or did something that libfsdp can't do correctly.

    The world stays usable.
    """

class CheckpointError(Error):
    """A file could not be read or written, or its contents are invalid. The world stays usable."""

class CommError(Error):
    """Another rank died, timed out or could not be reached. The world is then unusable."""

def register_interpreter(is_tracing: Callable[[], bool], /) -> Callable[[bool], None]: ...

class World:
    """The ranks that train together. `init` returns one."""
    def rank(self) -> int:
        """Returns this process's rank, from 0 to `size() - 1`."""
    def size(self) -> int:
        """Returns the number of ranks."""
    def device(self) -> torch.device:
        """Returns the device that this rank trains on."""
    def backend(self) -> str:
        """Returns the backend's name, such as "nccl", "gloo", "shm" or "shm+gloo"."""
    def set_resident_budget(self, bytes: int) -> None:
        """Sets how many bytes of gathered units may stay in memory, to save gathering them again.

        The default is 16 MiB. The unit in use and the next one are kept even if they don't fit.
        Every rank must call it with the same number.
        """
    def move_to_this_thread(self) -> None:
        """Hands the world and its models over to the calling thread.

        Only one thread may use them at a time, so the previous thread must be done with them.
        """
    def stats(self) -> dict[str, float]:
        """Returns this rank's counts of collectives, waiting time and memory.

        The keys are the fields of the C++ struct `fsdp::Stats`.
        """
    def summary(self) -> str:
        """Returns one line on how long this rank has waited, and how well prefetching worked."""
    def reset_peak_stats(self) -> None:
        """Resets the peaks in `stats()` and `memory_report` to the current figures."""

def world_on(
    group_name: str,
    device: torch.device,
    timeout: timedelta | None,
    trace: str | None,
    as_default: bool,
    /,
) -> World: ...
def launched_world(
    device: torch.device | None, timeout: timedelta | None, trace: str | None, /
) -> World: ...
def follow_profiler(change: Callable[[], object], /) -> None: ...
def serve_until_barrier(world: World, /) -> None: ...
def seed_ranks(seed: int | None, world: World, /) -> int: ...
def mean_of_number(value: float, weight: float, world: World, /) -> float: ...
def mean_of_tensor(value: Tensor, weight: float, world: World, /) -> Tensor: ...

class Node:
    def __init__(
        self,
        type: str,
        marked: Node | None,
        parameters: Sequence[tuple[str, Tensor]],
        buffers: Sequence[tuple[str, Tensor]],
        children: Sequence[tuple[str, Node]],
        /,
    ) -> None: ...
    def parameters(self) -> list[tuple[str, Any]]: ...
    def address(self) -> int: ...
    def is_root(self) -> bool: ...
    def keep_only_marks(self) -> list[str]: ...

class Policy:
    def __init__(self, selects: Callable[[int, str, int], object], description: str, /) -> None: ...

def name_matches(pattern: str, path: str, /) -> bool: ...
def fully_shard(
    roots: list[Node],
    world: World | None,
    shape: tuple[object, ...],
    auto_wrap: Policy | None,
    sync_batch_norm: bool,
    ignored_modules: list[Node],
    ignored_params: Sequence[Tensor],
    shard_dims: Sequence[tuple[Tensor, int]],
    /,
) -> None: ...
def clip_grad_norm(node: Node, max_norm: float, norm_type: float, /) -> Tensor: ...

class MemoryUse:
    """The bytes on one rank, by purpose. It prints as a table.

    Activations, the modules' buffers and the temporaries of operators are not counted.
    """

    #: This rank's shards with their padding, and any parameters that stay whole.
    shards: int
    #: The gradients of those parameters.
    gradients: int
    #: The optimizers' state.
    optimizer: int
    #: The whole parameters of the units that are in use or prefetched.
    gathered: int
    #: Gradients that are waiting to be reduced. On the CPU it includes idle buffers kept for reuse.
    pool: int
    #: All five kinds together. The peak of the total can be less than the sum of their peaks.
    total: int
    #: The part of `total` that an offload policy keeps in host memory.
    offloaded: int

class MemoryReport:
    """What `memory_report` returns. It prints as a table."""

    #: The bytes held now.
    current: MemoryUse
    #: The most bytes held since the last `World.reset_peak_stats`.
    peak: MemoryUse

def memory_report(node: Node, state: list[tuple[Tensor, Tensor]], /) -> MemoryReport: ...
def estimate_memory(
    root: Node,
    ranks: int,
    shape: tuple[object, ...],
    auto_wrap: Policy | None,
    ignored_modules: list[Node],
    ignored_params: Sequence[Tensor],
    optimizer_states: int,
    backend: str | None,
    resident_budget: int | None,
    eight_bit_state: bool,
    step_in_backward: bool,
    /,
) -> MemoryUse: ...

class Controls:
    def __init__(self, node: Node, /) -> None: ...
    def unshard(self) -> None: ...
    def reshard(self) -> None: ...
    def is_unsharded(self) -> bool: ...
    def set_requires_gradient_sync(self, value: bool, recurse: bool, /) -> None: ...
    def set_requires_all_reduce(self, value: bool, recurse: bool, /) -> None: ...
    def set_reshard_after_forward(self, value: bool, recurse: bool, /) -> None: ...
    def set_reshard_after_backward(self, value: bool, recurse: bool, /) -> None: ...
    def set_gradient_divide_factor(self, factor: float, recurse: bool, /) -> None: ...
    def set_prefetch(self, nodes: list[Node], forward: bool, /) -> None: ...
    def table(self) -> str: ...

class Call:
    def __init__(self, node: Node, /) -> None: ...
    def finish(self, outputs: list[Tensor], /) -> None: ...

class LocalScope:
    def close(self, failed: bool, /) -> None: ...

class NoSync:
    def __init__(self, controls: Controls, /) -> None: ...
    def close(self, failed: bool, /) -> None: ...

class Join:
    def __init__(
        self, step: Callable[[], object] | None, by_active_ranks: bool, world: World, /
    ) -> None: ...
    def close(self, failed: bool, /) -> None: ...

class FixedRoute:
    def __init__(self, world: World, /) -> None: ...
    def end_step(self) -> None: ...
    def is_fixed(self) -> bool: ...
    def close(self, failed: bool, /) -> None: ...

class StopSignal:
    def __init__(self, signals: list[int], world: World, /) -> None: ...
    def requested(self) -> bool: ...
    def close(self, failed: bool, /) -> None: ...

class FullParameters:
    def __init__(self, node: Node, recurse: bool, writeback: bool, /) -> None: ...
    def close(self, failed: bool, /) -> None: ...

class SteppingScope:
    def __init__(
        self, node: Node, parameters: list[Tensor], step: Callable[[list[Tensor]], None], /
    ) -> None: ...
    def close(self, failed: bool, /) -> None: ...

_States = list[tuple[int, list[Tensor | None]]]

def step_adamw_8bit(
    parameters: list[Tensor], states: _States, options: dict[str, object], /
) -> _States: ...
def step_muon(
    parameters: list[Tensor], states: _States, options: dict[str, object], /
) -> _States: ...
def step_adafactor(
    parameters: list[Tensor], states: _States, options: dict[str, object], /
) -> _States: ...

class Codec:
    def __init__(self, codec: object, /) -> None: ...
    def name(self) -> str: ...
    def row_bytes(self, width: int, /) -> int: ...
    def encode(self, rows: Tensor, /) -> Tensor: ...
    def decode(self, encoded: Tensor, rows: Tensor, /) -> None: ...

def int8_codec(block: int, /) -> Codec: ...
def fp8_codec(block: int, /) -> Codec: ...
def nf4_codec(block: int, /) -> Codec: ...
def is_encoded(tensor: Tensor, /) -> bool: ...
def unhook(leaf: Tensor, /) -> None: ...
def share_hooks(handle: Tensor, shard: Tensor, /) -> None: ...
def pose_as(dtensor: type, is_tracing: Callable[[], bool], /) -> None: ...
def distribution_of(tensor: Tensor, /) -> Distribution | None: ...
def set_distribution(
    shard: Tensor, choose: Callable[[Tensor, int, int], Distribution | None], /
) -> None: ...
def origin_of(tensor: torch.Tensor, /) -> list[int]: ...
def is_slice(tensor: Tensor, /) -> bool: ...

class SubMesh:
    def __init__(self, world: World, name: str, ranks: list[int], /) -> None: ...

def ranks_spanned(groups: list[list[int]], rank: int, /) -> list[int]: ...
def declare_slice(parameter: Tensor, mesh: SubMesh, dim: int, /) -> None: ...
def from_local(rows: Tensor, shard: Tensor, /) -> Tensor: ...
def lacks_values(tensor: Tensor, /) -> bool: ...

class WeightStream:
    def __init__(self, node: Node, dtype: torch.dtype | None, /) -> None: ...
    def next(self) -> tuple[str, Tensor] | None: ...

def handle_and_shard(tensor: Tensor, /) -> tuple[Tensor, Tensor] | None: ...
def note_values(shard: Tensor, /) -> None: ...
def ignore(parameter: Tensor, /) -> None: ...
def is_ignored(tensor: Tensor, /) -> bool: ...
def views_parameter(tensor: Tensor, /) -> bool: ...
def is_managed(tensor: Tensor, /) -> bool: ...
def is_sharded(tensor: Tensor, /) -> bool: ...
def exports_a_copy(tensor: Tensor, /) -> bool: ...
def is_recomputing() -> bool: ...
def local_tensor(tensor: Tensor, /) -> Tensor: ...
def whole_copy(tensor: Tensor, caller: str, /) -> Tensor: ...
def assign(shard: Tensor, source: Tensor, /) -> None: ...
def cut_state(whole: Tensor, shard: Tensor, /) -> Tensor: ...

class Hold:
    def release(self) -> None: ...

def hold_unit_of(tensor: Tensor, /) -> Hold: ...
def whole_parameter(parameter: Tensor, /) -> Tensor: ...
def grad(
    outputs: list[Tensor],
    parameters: list[Tensor],
    grad_outputs: list[Tensor],
    retain_graph: bool,
    allow_unused: bool,
    /,
) -> list[Tensor | None]: ...

class ReduceOp:
    """How a reduction combines the ranks' values."""

    #: The sum.
    SUM: ClassVar[ReduceOp]
    #: The mean. It doesn't take integer tensors.
    MEAN: ClassVar[ReduceOp]
    #: The minimum. It doesn't take complex tensors.
    MIN: ClassVar[ReduceOp]
    #: The maximum. It doesn't take complex tensors.
    MAX: ClassVar[ReduceOp]

def all_reduce(tensor: Tensor, op: ReduceOp, world: World, /) -> Tensor: ...
def all_gather(tensor: Tensor, world: World, /) -> Tensor: ...
def reduce_scatter(tensor: Tensor, op: ReduceOp, world: World, /) -> Tensor: ...
def broadcast(tensor: Tensor, root: int, world: World, /) -> Tensor: ...
def wait(result: Tensor, /) -> Tensor: ...
def barrier(world: World, /) -> None: ...

class GradFuture:
    """The result of a communication hook's collective, which may not have finished yet."""
    def __init__(self, finish: Callable[[], Tensor], /) -> None:
        """Wraps a function that produces the result. It runs once, when the result is needed."""
    def wait(self) -> Tensor:
        """Returns the result, and consumes the future. On the CPU the call blocks."""
    def then(self, next: Callable[[Tensor], Tensor], /) -> GradFuture:
        """Returns a future that applies `next` to this one's result, and consumes this one."""

class GradBucket:
    """What a communication hook receives: this rank's gradients of one unit and one dtype.

    It stays valid until the future that the hook returned has been waited for.
    """
    def gradient(self) -> Tensor:
        """Returns the gradients as one flat tensor, which the hook may overwrite.

        They are already divided, by default by the number of ranks, so their sum over the ranks is
        the final gradient. The tensor has one equal piece for each rank that the unit is sharded
        over. Padding, and gradients that this rank didn't compute, are zeros.
        """
    def unit(self) -> str:
        """Returns the unit's name, as error messages show it."""
    def index(self) -> int:
        """Returns a number that identifies the bucket on every rank and at every step."""
    def world_size(self) -> int:
        """Returns the number of ranks whose gradients are summed."""
    def own_piece(self, flat: Tensor, /) -> Tensor:
        """Returns this rank's piece of a tensor that is laid out like `gradient()`."""
    def reduce_scatter(self, flat: Tensor, /) -> GradFuture:
        """Sums a tensor that is laid out like `gradient()`, and gives this rank's piece.

        Every rank must call it, and it may overwrite its argument.
        """
    def all_reduce(self, tensor: Tensor, /) -> GradFuture:
        """Sums a tensor over all ranks. All must call it, and it may overwrite its argument."""
    def all_reduce_max(self, tensor: Tensor, /) -> GradFuture:
        """Does the same as `all_reduce`, but takes the maximum of each element."""

def reduce_scatter_hook(bucket: GradBucket, /) -> GradFuture:
    """Reduce-scatters the gradients, which is what libfsdp does without a hook."""

def all_reduce_hook(bucket: GradBucket, /) -> GradFuture:
    """All-reduces the whole bucket and keeps this rank's piece, which gives the same result."""

def fp16_compress_hook(bucket: GradBucket, /) -> GradFuture:
    """Sends the gradients as fp16, after agreeing on a scale at which the sum can't overflow."""

def bf16_compress_hook(bucket: GradBucket, /) -> GradFuture:
    """Sends the gradients as bf16, which halves the bytes of fp32 and keeps its range."""

def register_comm_hook(
    controls: Controls, hook: Callable[[GradBucket], Tensor | GradFuture] | None, recurse: bool, /
) -> None: ...

class Optimizer:
    def __init__(self, type: str, /) -> None: ...
    def add_group(
        self, parameters: list[Tensor], options: dict[str, Any], states: list[dict[str, Tensor]], /
    ) -> None: ...
    def groups(self) -> list[tuple[dict[str, Any], list[dict[str, Tensor] | None]]]: ...

def state_dict(node: Node, full: bool, rank0_only: bool, cpu_offload: bool, /) -> _Entries: ...
def load_state_dict(
    node: Node, entries: _Entries, strict: bool, rank0_only: bool, /
) -> _Report: ...
def optimizer_state_dict(
    node: Node, optimizer: Optimizer, full: bool, rank0_only: bool, cpu_offload: bool, /
) -> tuple[str, _Groups, set[str], _Entries]: ...
def load_optimizer_state_dict(
    node: Node,
    optimizer: Optimizer,
    type: str,
    groups: _Groups,
    scalar_fields: set[str],
    entries: _Entries,
    strict: bool,
    rank0_only: bool,
    /,
) -> _Report: ...
def full_tensor(rows: Tensor, parameter: Tensor | None, /) -> Tensor: ...
def shard_tensor(whole: Tensor, parameter: Tensor, /) -> Tensor: ...
def update_ema(average: Node, model: Node, decay: float, /) -> None: ...
def refresh_copy(copy: Node | None, model: Node, rank: int | None, /) -> None: ...

class Subjects:
    def __init__(
        self,
        models: dict[str, Node],
        optimizers: dict[str, Optimizer],
        generators: dict[str, torch.Generator],
        /,
    ) -> None: ...

class PendingSave:
    """A save that is running in the background."""
    def is_done(self) -> bool:
        """Returns whether the save has ended, in success or failure. It doesn't wait or raise."""
    def wait(self) -> None:
        """Waits until the checkpoint is complete. If the save failed, the first call raises.

        One rank may call it without the others.
        """

def save_checkpoint(
    folder: _Path,
    subjects: Subjects,
    step: int | None,
    values: dict[str, object],
    rank_values: dict[str, object],
    keep_last: int | None,
    manner: str,
    /,
) -> PendingSave | None: ...
def load_checkpoint(
    folder: _Path,
    subjects: Subjects,
    strict: bool,
    review: Callable[[dict[str, Any], int], _Report],
    latest: bool,
    /,
) -> (
    tuple[tuple[list[str], list[str], int | None, int, dict[str, Any], dict[str, Any], bool], int]
    | None
): ...
def latest_checkpoint(parent: _Path, /) -> pathlib.Path | None: ...
def keep_last_checkpoints(parent: _Path, count: int, /) -> None: ...
def load_pretrained(
    path: _Path,
    node: Node,
    strict: bool,
    names: dict[str, str] | None,
    make_plan: Callable[[dict[str, torch.Tensor]], object] | None,
    /,
) -> _Report: ...
def save_pretrained(
    folder: _Path,
    node: Node,
    dtype: torch.dtype | None,
    max_file_bytes: int,
    names: dict[str, str] | None,
    /,
) -> None: ...

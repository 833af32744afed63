"""What the package keeps on each module that `fully_shard` has seen."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

from ._engine import _C, refuse, refuse_to_pickle
from ._meshes import GivenMesh
from ._policies import MixedPrecisionPolicy, native_codecs
from ._table import ParameterTable, Tables
from ._world import Mesh

RECORD = "_fsdp_record"

# The only child of `torch.compile`'s wrapper, and of `checkpoint_wrapper`'s.
COMPILED = "_orig_mod"
_WRAPPED = (COMPILED, "_checkpoint_wrapped_module")


@dataclass(eq=False)
class Unit:
    """What a copy of the model needs, to be sharded alike."""

    world: _C.World | None  # None in an estimate.
    mesh: Mesh
    reshard_after_forward: bool | int
    mp_policy: MixedPrecisionPolicy
    offload_policy: OffloadPolicy
    sync_batch_norm: bool = False
    keep_matrices_whole: bool = False
    placement_of: Callable[[nn.Parameter], object] | None = None
    number: int = field(default_factory=itertools.count().__next__)

    @property
    def shape(self) -> tuple[object, ...]:
        offload = self.offload_policy
        wide = self.mesh if isinstance(self.mesh, GivenMesh) and self.mesh.shard_over else None
        return (
            self.mesh.replicate,
            self.mesh.shard,
            self.reshard_after_forward,
            self.mp_policy.param_dtype,
            self.mp_policy.reduce_dtype,
            offload.pin_memory if isinstance(offload, CPUOffloadPolicy) else None,
            native_codecs(self.mp_policy),
            self.keep_matrices_whole,
            wide and wide.shard_over,
            wide and wide.device_mesh.size(),
        )


@dataclass(eq=False)
class Tree:
    """What the managed modules under one root share."""

    root: weakref.ref[nn.Module]
    #: Shards what the tree has gained. Without `frozen`, only if some of that trains.
    follow: Callable[[nn.Module, bool], None]
    has_changed: bool = False  # Since the last forward with gradients.


@dataclass(eq=False)
class Record:
    marks: _C.Node
    unit: Unit | None  # That of the call which took the module. None if it is ignored.
    controls: _C.Controls | None = None  # Only for a unit's own module.
    tables: Tables = field(default_factory=list)  # The same.
    has_divide_factor: bool = False  # The program has set one.
    needs_divide_factor: bool = False  # See `mark_possible_experts`.
    tree: Tree | None = None  # None if it is ignored.
    #: By thread, each with the tables that it has shown.
    calls: defaultdict[int, list[tuple[_C.Call, list[ParameterTable]] | None]] = field(
        default_factory=lambda: defaultdict(list)
    )

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        if self.unit is not None:
            refuse_to_pickle()
        return type(None), ()  # A copy of an ignored module starts afresh.


def layers_of(module: nn.Module) -> list[nn.Module]:
    """From the outermost wrapper to the module itself."""
    layers = [module]
    while len(children := layers[-1]._modules) == 1:
        ((name, child),) = children.items()
        if name not in _WRAPPED or child is None:
            break
        layers.append(child)
    return layers


def record_of(module: nn.Module) -> Record | None:
    return vars(layers_of(module)[-1]).get(RECORD)


def note_change(module: nn.Module, *_: object) -> None:
    """A parameter or a child is being registered on the module."""
    if (record := vars(module).get(RECORD)) and record.tree:
        record.tree.has_changed = True


def follow_changes(record: Record | None, *, frozen: bool) -> None:
    if record and record.tree and (root := record.tree.root()) is not None:
        record.tree.follow(root, frozen)


def world_of(module: nn.Module) -> _C.World | None:
    """None for a plain model."""
    units = (record.unit for each in module.modules() if (record := record_of(each)))
    return next((unit.world for unit in units if unit), None)


def rank_of(module: nn.Module) -> int:
    return world.rank() if (world := world_of(module)) else 0


def controls_of(module: nn.Module) -> _C.Controls:
    record = record_of(module) if isinstance(module, nn.Module) else None
    if record is None or record.controls is None:
        raise refuse(
            f"{type(module).__name__} was neither given to fully_shard nor picked by auto_wrap"
        )
    return record.controls

"""The package's public names."""

#: FSDP2's own class, for `fully_shard`'s `offload_policy`. `OffloadPolicy()` offloads nothing.
#: `CPUOffloadPolicy(pin_memory=True)` keeps the shards and their gradients in host memory.
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

from . import codecs, collectives, default_comm_hooks, optim, wrap
from ._boundary import register_fsdp_forward_method
from ._C import (
    CheckpointError,
    CommError,
    Error,
    GradBucket,
    GradFuture,
    MemoryReport,
    MemoryUse,
    PendingSave,
    UsageError,
    World,
)
from ._checkpoint import (
    LoadedCheckpoint,
    keep_last_checkpoints,
    latest_checkpoint,
    load_checkpoint,
    load_latest_checkpoint,
    save_checkpoint,
    save_checkpoint_async,
    save_checkpoint_in_memory,
)
from ._install import install
from ._loops import FixedRoute, StopSignal, join
from ._memory import estimate_memory, memory_report
from ._module import FSDPModule, UnshardHandle
from ._optimizer_state import (
    OptimizerStateDict,
    full_optimizer_state_dict,
    load_optimizer_state_dict,
    sharded_optimizer_state_dict,
)
from ._parameters import (
    FullParameters,
    LocalScope,
    clip_grad_norm,
    full_tensor,
    grad,
    local_tensor,
    no_sync,
    shard_tensor,
    whole_parameter,
)
from ._policies import MixedPrecisionPolicy
from ._pretrained import load_pretrained, save_pretrained
from ._shard import fully_shard, replicate
from ._state import (
    LoadReport,
    Placement,
    ShardedStateDict,
    full_state_dict,
    load_state_dict,
    refresh_copy,
    sharded_state_dict,
    stream_weights,
    update_ema,
)
from ._stepping import step_in_backward
from ._stock_optimizers import rebind_optimizer
from ._world import Mesh, init, mean_over_ranks, seed_ranks

__all__ = [
    "CPUOffloadPolicy",
    "CheckpointError",
    "CommError",
    "Error",
    "FSDPModule",
    "FixedRoute",
    "FullParameters",
    "GradBucket",
    "GradFuture",
    "LoadReport",
    "LoadedCheckpoint",
    "LocalScope",
    "MemoryReport",
    "MemoryUse",
    "Mesh",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "OptimizerStateDict",
    "PendingSave",
    "Placement",
    "ShardedStateDict",
    "StopSignal",
    "UnshardHandle",
    "UsageError",
    "World",
    "clip_grad_norm",
    "codecs",
    "collectives",
    "default_comm_hooks",
    "estimate_memory",
    "full_optimizer_state_dict",
    "full_state_dict",
    "full_tensor",
    "fully_shard",
    "grad",
    "init",
    "install",
    "join",
    "keep_last_checkpoints",
    "latest_checkpoint",
    "load_checkpoint",
    "load_latest_checkpoint",
    "load_optimizer_state_dict",
    "load_pretrained",
    "load_state_dict",
    "local_tensor",
    "mean_over_ranks",
    "memory_report",
    "no_sync",
    "optim",
    "rebind_optimizer",
    "refresh_copy",
    "register_fsdp_forward_method",
    "replicate",
    "save_checkpoint",
    "save_checkpoint_async",
    "save_checkpoint_in_memory",
    "save_pretrained",
    "seed_ranks",
    "shard_tensor",
    "sharded_optimizer_state_dict",
    "sharded_state_dict",
    "step_in_backward",
    "stream_weights",
    "update_ema",
    "whole_parameter",
    "wrap",
]

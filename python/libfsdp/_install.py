"""Puts libfsdp in the place of FSDP2, for programs that call that from inside a framework."""

import sys

from torch.distributed import fsdp

from ._boundary import register_fsdp_forward_method
from ._shard import fully_shard

_REPLACEMENTS = {
    "fully_shard": (fsdp.fully_shard, fully_shard),
    "register_fsdp_forward_method": (
        fsdp.register_fsdp_forward_method,
        register_fsdp_forward_method,
    ),
}


def install() -> None:
    """Makes `torch.distributed.fsdp.fully_shard` libfsdp's, for the rest of the process.

    It does the same for `register_fsdp_forward_method`, and in every module that has imported
    either under its own name. Call it before the framework shards the model, or start the program
    with `python -m libfsdp`.
    """
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})  # Not `getattr`, which would wake a lazy module.
        for name, (theirs, ours) in _REPLACEMENTS.items():
            if names.get(name) is theirs:
                names[name] = ours

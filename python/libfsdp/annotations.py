"""The attributes that mark a managed module, from `<fsdp/annotations.h>`. It imports no torch."""

from ._build import MANAGED_MODULE, USE_ORIG_PARAMS

__all__ = ["MANAGED_MODULE", "USE_ORIG_PARAMS", "is_managed", "uses_original_parameters"]


def is_managed(module: object) -> bool:
    """Whether `fully_shard` has taken the module's parameters."""
    return getattr(module, MANAGED_MODULE, False) is True


def uses_original_parameters(module: object) -> bool:
    """Whether they keep their names, and are not merged into a flat one."""
    return getattr(module, USE_ORIG_PARAMS, False) is True

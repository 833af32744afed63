"""Lets a compiler or tool recognize sharded modules. It imports neither torch nor the engine."""

from ._build import MANAGED_MODULE, USE_ORIG_PARAMS

__all__ = ["MANAGED_MODULE", "USE_ORIG_PARAMS", "is_managed", "uses_original_parameters"]


def is_managed(module: object) -> bool:
    """Returns whether `fully_shard` has taken the module's parameters."""
    return getattr(module, MANAGED_MODULE, False) is True


def uses_original_parameters(module: object) -> bool:
    """Returns whether the module is managed and its parameters are not merged into a flat one."""
    return getattr(module, USE_ORIG_PARAMS, False) is True

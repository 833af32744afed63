"""Policies for `fully_shard`'s `auto_wrap`, which pick the submodules that become units."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import nn

from ._engine import _C

__all__ = ["Candidate", "Policy", "by_name", "by_size", "by_type", "custom"]


@dataclass(frozen=True)
class Candidate:
    """A submodule that a policy is asked about.

    A policy sees children before their parent. It never sees the module that was given to
    `fully_shard`, which takes whatever is left.
    """

    #: The submodule.
    module: nn.Module
    #: Its name below the module that was given to `fully_shard`, such as "blocks.0.attention".
    path: str
    #: The number of elements in its parameters, except those that are ignored or already in a unit.
    numel: int


@dataclass(frozen=True)
class Policy:
    """Decides which submodules become units. The functions of this module make one."""

    #: The function that decides, as `custom` describes it.
    selects: Callable[[Candidate], bool | Mapping[str, object]]
    #: The policy's name in error messages.
    description: str


def custom(selects: Callable[[Candidate], bool | Mapping[str, object]]) -> Policy:
    """Picks the modules for which your function returns True or a dict.

    A dict sets options for that unit: `mesh`, `reshard_after_forward`, `mp_policy` or
    `offload_policy`. Any other key raises `UsageError`.
    """
    return Policy(selects, "custom")


def by_type(*types: type[nn.Module]) -> Policy:
    """Picks modules of these types, or of types derived from them."""
    names = ", ".join(kind.__name__ for kind in types)
    return Policy(lambda candidate: isinstance(candidate.module, types), f"by_type({names})")


def by_size(min_numel: int) -> Policy:
    """Picks modules with at least `min_numel` parameter elements that are not in a unit yet."""
    return Policy(lambda candidate: candidate.numel >= max(min_numel, 1), f"by_size({min_numel})")


def by_name(pattern: str) -> Policy:
    """Picks modules whose whole path matches a pattern, such as `blocks.*` or `**.attention`.

    The wildcards `*` and `?` don't match a dot, and `**` does.
    """
    return Policy(
        lambda candidate: _C.name_matches(pattern, candidate.path), f"by_name({pattern!r})"
    )

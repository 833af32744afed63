"""Policies for `fully_shard`'s `auto_wrap`, which pick the submodules that become units."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import nn

from ._engine import _C

__all__ = ["Candidate", "Policy", "by_name", "by_size", "by_type", "custom"]


@dataclass(frozen=True)
class Candidate:
    """A policy sees children before their parent, and never the root."""

    module: nn.Module
    path: str
    numel: int  #: Of its parameters that are not ignored, and that no unit has taken yet.


@dataclass(frozen=True)
class Policy:
    selects: Callable[[Candidate], bool | Mapping[str, object]]
    description: str


def custom(selects: Callable[[Candidate], bool | Mapping[str, object]]) -> Policy:
    """The function returns a bool, or a dict of the unit's `mesh` or `reshard_after_forward`."""
    return Policy(selects, "custom")


def by_type(*types: type[nn.Module]) -> Policy:
    """Modules of these types, or of types derived from them."""
    names = ", ".join(kind.__name__ for kind in types)
    return Policy(lambda candidate: isinstance(candidate.module, types), f"by_type({names})")


def by_size(min_numel: int) -> Policy:
    """Modules with at least so many elements left."""
    return Policy(lambda candidate: candidate.numel >= max(min_numel, 1), f"by_size({min_numel})")


def by_name(pattern: str) -> Policy:
    """Modules whose whole path matches. `*` and `?` stay within one name, and `**` crosses dots."""
    return Policy(
        lambda candidate: _C.name_matches(pattern, candidate.path), f"by_name({pattern!r})"
    )

"""Runs one of the engine's guards for the length of a `with` statement."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Scope(Protocol):
    def close(self, failed: bool, /) -> None: ...


@contextmanager
def closing(scope: Scope) -> Iterator[None]:
    try:
        yield
    except BaseException:
        scope.close(True)
        raise
    scope.close(False)

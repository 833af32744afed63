"""For loops that end at different steps on different ranks, or on a signal."""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

from ._engine import _C, refuse
from ._scope import closing
from ._world import init


@contextmanager
def join(
    step: Callable[[], object] | None = None,
    *,
    divisor: Literal["active_ranks", "all_ranks"] = "active_ranks",
    world: _C.World | None = None,
) -> Iterator[None]:
    """A scope in which ranks may run different numbers of steps. Every rank enters it.

    At its end a rank serves the others until they get there too. It takes part in their backwards,
    and follows their `zero_grad` and `no_sync`. When they update the weights, or make any other
    call of libfsdp's that needs every rank, it runs `step`. So that must do all that the loop does
    from there to its next forward. Gradients are divided by the ranks that run the backward, or by
    all.
    """
    if step is not None and (not callable(step) or hasattr(step, "parameters")):
        raise refuse(f"join takes a function that steps the optimizer, and got a {type(step)}")
    if divisor not in ("active_ranks", "all_ranks"):
        raise refuse(f"divisor is {divisor!r}; expected 'active_ranks' or 'all_ranks'")
    with closing(_C.Join(step, divisor == "active_ranks", world or init())):
        yield


@contextmanager
def StopSignal(
    signals: Iterable[int] = (signal.SIGTERM,), *, world: _C.World | None = None
) -> Iterator[_C.StopSignal]:
    """Inside it these signals don't end the process.

    All ranks call `requested()` at a point where they can save. It says whether any has had one.
    """
    scope = _C.StopSignal(list(signals), world or init())
    with closing(scope):
        yield scope

"""Scopes around a training loop: for uneven steps, for a signal, and for a fixed route."""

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
    """Lets the ranks run different numbers of steps inside a `with` block. Every rank enters it.

    A rank that finishes early waits at the end of the block, where it takes part in the other
    ranks' all-gathers and backward passes, and follows their `zero_grad` and `no_sync`. When they
    update the weights, or make any other libfsdp call that needs every rank, it runs `step`. So
    `step` must do everything that the loop does from there to its next forward, including clipping
    and saving. A loop that only evaluates needs no `step`.

    `divisor` says what the sum of the gradients is divided by: the number of ranks that run that
    backward, or the size of the world.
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
    """Keeps `signals` from ending the process inside a `with` block, so that the job can save.

    Every rank calls `requested()` on the block's value, at a point where it can save. That returns
    whether any rank has received one of the signals, so all stop at the same step. They should then
    exit with a status other than 0, or the launcher will think the job is done.
    """
    scope = _C.StopSignal(list(signals), world or init())
    with closing(scope):
        yield scope


@contextmanager
def FixedRoute(*, world: _C.World | None = None) -> Iterator[_C.FixedRoute]:
    """For a loop whose steps all use the same units in the same order, and make the same calls.

    Every rank enters the `with` block, and calls `end_step()` on its value after each step. Once
    two steps in a row have been alike, its `is_fixed()` is true. A step then takes no vote, never
    makes the host wait for the GPU, and uses the same buffers in the same order, so it can be
    captured in a CUDA graph.

    A rank whose step differs raises `CommError`, as do the others after it. So leave the block
    before you evaluate, save or poll a `StopSignal`. The ranks compare their updates only at the
    end of the block, which raises if they differ.
    """
    scope = _C.FixedRoute(world or init())
    with closing(scope):
        yield scope

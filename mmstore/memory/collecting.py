"""Holding off Python's cycle collector while many small objects are made.

A pause raises the collector's threshold. Its switch is the program's, which may use it at any
moment, from a hook or from another thread.
"""

import functools
import gc
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

BRIEF = 512 << 20  # bytes that a disk moves in about a second

# New objects between collections during a pause. It bounds the garbage of code that runs meanwhile,
# and is no round number, so that it is not taken for a threshold of the program's.
_PAUSED = 4_000_037
_usual = 0


def uncollected(call: Callable[P, T]) -> Callable[P, T]:
    """Pause the collector during `call`, which must `resume` it before any wait that is not brief.

    Nothing that such a call makes is garbage yet, but the collector would go through all of the
    process again and again to find that out, which for 100,000 tensors takes as long as the work.
    """

    @functools.wraps(call)
    def paused(*arguments: P.args, **options: P.kwargs) -> T:
        global _usual
        if not 0 < (threshold := gc.get_threshold()[0]) < _PAUSED:
            return call(*arguments, **options)
        try:
            _usual = threshold
            gc.set_threshold(_PAUSED)
            return call(*arguments, **options)
        finally:
            resume()

    return paused


def resume() -> None:
    """End a pause, whichever thread began it. A threshold that the program has set since stays."""
    if gc.get_threshold()[0] == _PAUSED:
        gc.set_threshold(_usual)


# A child does not have the thread that would end the pause, such as a background save's.
os.register_at_fork(after_in_child=resume)

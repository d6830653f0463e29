"""Holding off Python's cycle collector while many small objects are made."""

import functools
import gc
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

BRIEF = 512 << 20  # bytes that a disk moves in about a second

_is_paused = False


def uncollected(call: Callable[P, T]) -> Callable[P, T]:
    """Pause the collector during `call`, which must `resume` it before any wait that is not brief.

    Nothing that such a call makes is garbage yet, but the collector would go through all of the
    process again and again to find that out, which for 100,000 tensors takes as long as the work.
    """

    @functools.wraps(call)
    def paused(*arguments: P.args, **options: P.kwargs) -> T:
        global _is_paused
        if not gc.isenabled():
            return call(*arguments, **options)
        try:
            _is_paused = True
            gc.disable()
            return call(*arguments, **options)
        finally:
            gc.enable()
            _is_paused = False

    return paused


def resume() -> None:
    """End a pause early, whichever thread began it."""
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


# A child does not have the thread that would end the pause, such as a background save's.
os.register_at_fork(after_in_child=resume)

"""Holding off Python's cycle collector while many small objects are made."""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def uncollected(call: Callable[P, T]) -> Callable[P, T]:
    """Pause the collector during `call`, which must be bookkeeping that never waits.

    Nothing that such a call makes is garbage yet, but the collector would go through all of the
    process again and again to find that out, which for 100,000 tensors takes as long as the work.
    """

    @functools.wraps(call)
    def paused(*arguments: P.args, **options: P.kwargs) -> T:
        if not gc.isenabled():
            return call(*arguments, **options)
        try:
            gc.disable()
            return call(*arguments, **options)
        finally:
            gc.enable()

    return paused

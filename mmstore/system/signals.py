"""Signals in the few steps that cannot be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from mmstore.errors import BusyError


def interrupting(name: str, what: str) -> BusyError:
    """Return the error for a handler's change, which cannot wait for the one it has interrupted."""
    return BusyError(
        f"{name}: {what} is in the middle of a change, which this one has interrupted. "
        "In a signal handler, set a flag or raise, and save afterwards"
    )


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a SIGINT that comes during the block at its end."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    held: list[FrameType | None] = []
    try:
        signal.signal(signal.SIGINT, lambda _, frame: held.append(frame))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, held[0])

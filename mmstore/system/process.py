"""This process and its machine: signals, forks, the exit status, the CPU and the memory."""

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from mmstore.errors import BusyError
from mmstore.system import backend

# The exit statuses that a shell reports for a process that the signal has ended.
INTERRUPTED, PIPE_CLOSED = 130, 141  # SIGINT and SIGPIPE

at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **_: None)
boot_id = backend.boot_id
physical_memory = backend.physical_memory
# Python has no call for this once the main thread has returned.
exit_with_failure = backend.exit_with_failure
is_amd = functools.cache(backend.is_amd)
# Only for a process that is mmstore's own. glibc gives each thread a malloc arena that keeps what
# is freed in it, which doubles the memory of a copy.
share_one_heap = backend.share_one_heap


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


def is_exit_orderly() -> bool:
    """Return, in an exit handler, whether no exception or signal can have cut the program short."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    can_exit = any(callable(h) and h is not signal.default_int_handler for h in handlers)
    return not (can_exit or hasattr(sys, "last_value"))

"""Telling whoever listens how far a long job has come. With no listener it costs nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class Listener(Protocol):
    """What hears of progress. `advance` may be called from several threads at once."""

    def begin(self, title: str, nbytes: int | None) -> None: ...

    def advance(self, nbytes: int) -> None: ...


_listener: ContextVar[Listener | None] = ContextVar("mmstore.progress", default=None)


@contextmanager
def reporting_to(listener: Listener) -> Iterator[None]:
    """Report the work of this block, and of the threads that `parallel_for` starts for it."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def begin(title: str, nbytes: int | None) -> None:
    """Start a stage of `nbytes`, or of a size that is not known. The one before it is over."""
    if listener := _listener.get():
        listener.begin(title, nbytes)


def advance(nbytes: int) -> None:
    """Count bytes of the present stage as done."""
    if listener := _listener.get():
        listener.advance(nbytes)

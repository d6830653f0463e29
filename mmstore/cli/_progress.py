"""A progress bar on standard error, for work that turns out to be long."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mmstore.progress import reporting_to

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 0.5  # a bar that comes and goes sooner is only a flicker


class _Bar:
    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._title, self._done = "Opening", 0
        self._total: int | None = None
        self.shown: Progress | None = None

    def begin(self, title: str, nbytes: int | None) -> None:
        with self._turn:
            self._title, self._total, self._done = title, nbytes, 0
            if self.shown:
                self.shown.remove_task(self.shown.task_ids[0])
                self.shown.add_task(title, total=nbytes)

    def advance(self, nbytes: int) -> None:
        with self._turn:
            self._done += nbytes
            if self.shown:
                # Tensors that overlap are read more than once.
                done = min(self._done, self._total or self._done)
                self.shown.update(self.shown.task_ids[0], completed=done)

    def show(self) -> None:
        display = _new_display()
        with self._turn:
            display.add_task(self._title, total=self._total, completed=self._done)
            self.shown = display
            display.start()


@contextmanager
def progress_bar() -> Iterator[None]:
    """Show the progress of the block if standard error is a terminal, and leave no trace."""
    if not sys.stderr.isatty():
        yield
        return
    bar = _Bar()
    timer = threading.Timer(_QUIET_SECONDS, bar.show)
    try:
        timer.start()
        with reporting_to(bar):
            yield
    finally:
        timer.cancel()
        timer.join()
        if bar.shown:
            bar.shown.stop()


def _new_display() -> "Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,  # it may be carrying a file
        redirect_stderr=False,
    )

"""Threads that share one piece of work. Safe across `fork`, at exit and between callers.

The caller works too, and waits only for shares that a helper has begun. So helpers that are busy,
missing or stopped by the interpreter's shutdown cost speed and never progress.
"""

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable

from mmstore.errors import UnsupportedError

# Waking a thread takes about as long as moving this many bytes.
SHARE_BYTES = 1 << 20
_SHARES_PER_THREAD = 4  # so that a core taken by another process holds up little


def thread_count() -> int:
    """Return `MMSTORE_THREADS`, or else the number of CPUs that this process may run on."""
    setting = os.environ.get("MMSTORE_THREADS")
    if not setting:
        if hasattr(os, "sched_getaffinity"):
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1
    if not setting.isdecimal() or int(setting) < 1:
        raise UnsupportedError(f"MMSTORE_THREADS must be a positive integer or unset: {setting!r}")
    return int(setting)


def spread(work: Callable[[int, int], None], items: int, nbytes: int) -> None:
    """Call `work(start, stop)` on ranges that cover `items`, which move `nbytes` in all."""
    most = min(items, nbytes // SHARE_BYTES)
    threads = min(most, thread_count()) if most > 1 else 1
    if threads == 1:
        work(0, items)
        return
    job = _Job(work, items, threads * min(_SHARES_PER_THREAD, most // threads))
    try:
        _helpers.invite(job, threads - 1)
        job.take_part()
    finally:
        job.finish()


class _Job:
    def __init__(self, work: Callable[[int, int], None], items: int, shares: int) -> None:
        self._waiting = [
            (work, items * k // shares, items * (k + 1) // shares) for k in reversed(range(shares))
        ]
        self._at_work: list[threading.Lock] = []
        self._error: Exception | None = None

    def take_part(self) -> None:
        while True:
            try:
                work, start, stop = self._waiting.pop()
            except IndexError:
                return
            work(start, stop)

    def assist(self) -> None:
        with (busy := threading.Lock()):
            self._at_work.append(busy)  # before taking a share, so that `finish` cannot miss it
            try:
                self.take_part()
            except Exception as error:
                self._error = error

    def finish(self) -> None:
        # After an interrupt too, no helper may go on writing once the caller has left.
        self._waiting.clear()
        for busy in self._at_work:
            with busy:
                pass
        if self._error:
            raise self._error


class _Helpers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._starting = threading.Lock()
        self._started = 0

    def invite(self, job: _Job, count: int) -> None:
        # No thread can be started while the interpreter shuts down, or past a process limit.
        with self._starting, contextlib.suppress(RuntimeError):
            while self._started < count and not sys.is_finalizing():
                threading.Thread(target=self._serve, name="mmstore-repack", daemon=True).start()
                self._started += 1
        for _ in range(min(count, self._started)):
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get().assist()


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.reset)  # threads do not survive a fork

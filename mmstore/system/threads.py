"""Worker threads: how many a transfer gets, and a parallel loop that bounds them all."""

import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar

from mmstore.errors import UnsupportedError
from mmstore.system import backend
from mmstore.system.process import at_fork

T = TypeVar("T")
Work: TypeAlias = Callable[[T], object]

CHUNK = 4 << 20  # bytes in one piece: large enough that the GIL does not show
BRIEF_COPY = 64 << 10  # bytes that are copied in less time than another thread takes to wake
_MAX_THREADS = 8  # enough to fill the memory bus, or a disk's queue of reads
_MAX_WRITERS = 12
_NAME = "mmstore-io"

_delegation = threading.local()  # not a context variable, which a user's thread can inherit
_reserved: set[object] = set()  # a token for each worker that a call in progress may have
at_fork(after_in_child=_reserved.clear)


def reserve_workers(locks: "list[threading.Lock]", wanted: int) -> None:
    """Append a lock for each of `wanted` workers that `thread_limit` still has room for.

    All calls in the process share the limit, so nested stages cannot multiply it.
    """
    limit = thread_limit() if wanted > 0 else 0
    for _ in range(wanted):
        # Taken first and given back, since a mutex could deadlock with a signal handler.
        locks.append(lock := threading.Lock())
        _reserved.add(lock)
        if len(_reserved) >= limit:
            _reserved.discard(lock)
            locks.pop()
            return


def release_workers(locks: "list[threading.Lock]") -> None:
    """Undo `reserve_workers`, once its workers have ended."""
    _reserved.difference_update(locks)


def reserved_workers() -> int:
    """Return how many workers count against `thread_limit` now."""
    return len(_reserved)


def acting_thread() -> int:
    """Return the identifier of this thread, or of the one that has `delegated` to it."""
    return getattr(_delegation, "thread", None) or threading.get_ident()


def delegated(call: Callable[[], T]) -> Callable[[], T]:
    """Return `call` for a worker to make once, as this thread would: inside its transaction."""
    context, thread = contextvars.copy_context(), acting_thread()

    def run() -> T:
        _delegation.thread = thread
        try:
            return context.run(call)
        finally:
            _delegation.thread = None

    return run


def threads_for(nbytes: int) -> int:
    """Return how many threads should move `nbytes` in memory."""
    return _at_most(min(_MAX_THREADS, usable_cores()), nbytes)


def readers_for(nbytes: int) -> int:
    """Return how many threads should wait for the disk to deliver `nbytes`. They need no core."""
    # None has its first chunk until nearly all have, so each has many.
    return _at_most(min(_MAX_THREADS, max(2, nbytes // (8 * CHUNK))), nbytes)


def writers_for(nbytes: int) -> int:
    """Return how many threads should write `nbytes` past the page cache."""
    # The disk needs a full queue even while some of them are staging their next chunk.
    return _at_most(min(_MAX_WRITERS, max(2, nbytes // (3 * CHUNK))), nbytes)


def _at_most(threads: int, nbytes: int) -> int:
    if sys.is_finalizing():  # a new thread would never start
        return 1
    return max(1, min(nbytes // CHUNK, threads, thread_limit()))


class Once(Generic[T]):
    """`functools.lru_cache`, but threads that miss the same key wait for one call of `make`."""

    def __init__(self, make: Callable[..., T], limit: int | None = None) -> None:
        self._make: Callable[..., T] = make
        self._lock = threading.RLock()
        self._entry: Any = functools.lru_cache(limit)(lambda *_key: (threading.RLock(), []))
        self.cache_clear = self._entry.cache_clear

    def __call__(self, *key: Any) -> T:
        with self._lock:
            making, made = self._entry(*key)
        if not made:
            with making:
                if not made:
                    made.append(self._make(*key))
        value: T = made[0]
        return value


class _Feed(Generic[T]):
    """Items that one thread makes, one ahead of those who ask for them."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items, self._process = items, os.getpid()
        # Ctrl-C can leave a bounded queue locked.
        self._asked: SimpleQueue[bool] = SimpleQueue()
        self._given: SimpleQueue[T | None] = SimpleQueue()

    def take(self) -> T | None:
        self._asked.put(True)
        return self._given.get()

    def serve(self) -> None:
        for item in self._items:
            if not self._is_asked():
                break
            self._given.put(item)
        self.stop()

    def _is_asked(self) -> bool:
        while os.getpid() == self._process:  # a signal handler may fork, and a child has no workers
            with suppress(Empty):
                return self._asked.get(timeout=1)
        raise UnsupportedError("this process was forked during the save, which its parent finishes")

    def stop(self) -> None:
        self._asked.put(False)
        self._given.put(None)


def parallel_for(
    start_worker: Callable[[], Work[T] | AbstractContextManager[Work[T]]],
    items: Iterable[T],
    threads: int,
    *,
    cancel: Callable[[], None] | None = None,
    fed: bool = False,
) -> None:
    """Hand each item to a worker, in order, and raise the first failure once all have stopped.

    Each thread calls `start_worker` once, so it can own a buffer, or a context that ends with its
    work. The threads last for this call only, which leaves nothing for a fork to break. They run
    in the caller's context, so they see what its transaction has changed. `items` is advanced by
    one thread at a time.

    With `cancel` the caller's thread only waits, so that no signal handler runs in the middle of
    the work. It is called, perhaps more than once, to hurry the workers after an interruption.

    If the workers are `fed`, the caller's thread only advances `items`. That is for items that
    take new memory, since glibc gives each thread an arena that keeps what is freed in it.
    """
    queue, turn = iter(items), threading.Lock()
    if feed := _Feed(items) if fed and threads > 1 else None:
        queue, cancel = iter(feed.take, None), feed.stop
    failures: list[BaseException] = []

    def drain() -> None:
        try:
            made = start_worker()
            with made if isinstance(made, AbstractContextManager) else nullcontext(made) as work:
                while not failures:
                    with turn:
                        item = next(queue, None)
                    if item is None:
                        return
                    work(item)
        except BaseException as error:
            failures.append(error)
            if feed:
                feed.stop()

    def assist(busy: threading.Lock) -> None:
        with busy:
            if not failures:
                drain()

    # However this call ends, no worker outlasts it: the caller is about to free the memory and
    # close the file that they use. `join` alone will not do, since a Ctrl-C in `start` leaves a
    # thread that cannot be joined yet, and one in `join` marks a running thread as finished.
    wanted, process = threads if cancel else threads - 1, os.getpid()
    locks: list[threading.Lock] = []
    workers: list[threading.Thread] = []
    try:
        reserve_workers(locks, wanted)
        with suppress(RuntimeError):  # as in an atexit handler; the caller's thread does the rest
            for busy in locks:
                run = delegated(functools.partial(assist, busy))
                worker = threading.Thread(target=run, name=_NAME)
                worker.start()
                workers.append(worker)
        if feed and workers:
            feed.serve()
        elif len(workers) < threads:
            queue = iter(items) if feed else queue
            drain()
        for worker in workers:
            worker.join()
    except BaseException as error:
        failures.append(error)
    while True:
        try:
            if failures and cancel:
                cancel()
            for busy in locks if os.getpid() == process else ():  # a signal handler may fork
                with busy:
                    pass
            release_workers(locks)
            break
        except BaseException as error:
            failures.append(error)
    if failures:
        try:
            raise failures[0]
        finally:
            # A cycle through the traceback would keep the caller's files and buffers until the
            # next collection. Not empty, or a worker that starts late would set to work.
            failures[:] = [RuntimeError()]


def usable_cores() -> int:
    """Return the number of CPUs that this process may run on, within `thread_limit`."""
    return min(backend.cpu_count(), thread_limit())


def thread_limit() -> int:
    """Return `MMSTORE_THREADS`: how many threads may work at once, one caller's included."""
    text = os.environ.get("MMSTORE_THREADS") or str(sys.maxsize)
    if not text.isdecimal() or not int(text):
        raise UnsupportedError(f"MMSTORE_THREADS must be a whole number from 1 up, got {text!r}")
    return int(text)

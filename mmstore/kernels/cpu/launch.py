"""Run steps from Python, on the threads of this process. `thread_pool` is the compiled half."""

import functools
import time
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from mmstore.errors import UnsupportedError
from mmstore.kernels.cpu import compiler
from mmstore.kernels.cpu.program import (
    ITEM_BYTES,
    KERNEL,
    LINE,
    OVERLAP,
    SCALE,
    SHARE_BYTES,
    SLOT,
    STREAM,
    Bases,
    Gather,
)
from mmstore.kernels.cpu.schedule import Buffers, Step
from mmstore.kernels.scaling import Scaling
from mmstore.layout.dtypes import Array
from mmstore.system.process import at_fork
from mmstore.system.threads import reserved_workers, thread_limit, usable_cores

ONCE: Bases = (np.zeros(1, np.int64), 0, np.zeros(1, np.int64))
_MAX_THREADS = 256
_CALL_BYTES = 1 << 28  # Ctrl-C takes effect only between calls of compiled code
_RECOUNT_SECONDS = 1e-3  # counting at every call would take as long as a small repack


class Launch(Protocol):
    """Carries out some steps at each of `bases`.

    It trusts that the buffers are flat bytes of the right lengths. They may overlap. Raises
    `UnsupportedError` if `dst` is read-only.
    """

    def __call__(self, src: Array, dst: Array, bases: Bases = ONCE) -> None: ...


def launcher(steps: Iterable[Step], scaling: Scaling | None, buffers: Buffers) -> Launch:
    """Return the call that carries out `steps`, whose kernels are compiled here."""
    calls, largest = [], 0
    for step in steps:
        program = _finished(step, scaling, stream=buffers.stream)
        items, item_bytes = step.items * buffers.repeats, program.item(ITEM_BYTES)
        most = max(1, _CALL_BYTES // item_bytes)
        calls += [(program, k, min(k + most, items)) for k in range(0, items, most)]
        largest = max(largest, items * item_bytes)
    run, board, is_shared = compiler.runner(), _pool.address, largest >= 2 * SHARE_BYTES

    def launch(src: Array, dst: Array, bases: Bases = ONCE) -> None:
        check_writable(dst)
        threads = _pool.available() if is_shared else 1
        for program, start, stop in calls:
            while status := run(board, threads, src, dst, program, bases, start, stop):
                if status != OVERLAP:
                    raise MemoryError
                src = src.copy()

    return launch


def brief_gather(step: Step, scaling: Scaling | None, index_step: int, places: Array) -> Gather:
    """Return the call that carries out `step` at each of some indices, on the caller's thread.

    It takes a third of the time to start that a `Launch` does. It trusts that `dst` is writable
    and apart from `src`, and that the kernel needs no memory.
    """
    program, items = _finished(step, scaling, stream=False), step.items * len(places)
    run, board = compiler.runner(), _pool.address

    def gather(src: Array, dst: Array, indices: Array) -> None:
        run(board, 1, src, dst, program, (indices, index_step, places), 0, items)

    return gather


def _finished(step: Step, scaling: Scaling | None, *, stream: bool) -> Array:
    variant, program, _, channels = step
    if scaling and channels:
        pairs = scaling.pairs.reshape(-1, 2)[functools.reduce(np.add.outer, channels).ravel()]
        length = program.nbytes
        program = np.concatenate([program, pairs.astype(np.float32).view(np.int64).ravel()])
        program[SCALE] = program.ctypes.data + length
    else:
        program.view(np.float64)[SCALE] = scaling.factor if scaling else 1
    program[KERNEL], program[STREAM] = compiler.compiled(variant), stream
    return program


def check_writable(dst: Array) -> None:
    """Raise `UnsupportedError` if `dst` is read-only."""
    if not dst.flags.writeable:
        raise UnsupportedError("the target is read-only; map it in a writable mode, or copy it")


class _Pool:
    """The board on which workers find their jobs, and how many threads a job may have."""

    def __init__(self) -> None:
        buffer = compiler.immortal(np.zeros(_MAX_THREADS * SLOT + LINE, np.uint8))
        self._board = buffer[-buffer.ctypes.data % LINE :][: _MAX_THREADS * SLOT].view(np.int64)
        self.address = self._board.ctypes.data
        self.threads, self.limit, self.expiry = 1, 1, 0.0

    def available(self) -> int:
        """Return the threads for a job, less those that a transfer's workers have taken."""
        if (now := time.monotonic()) > self.expiry:
            threads = min(usable_cores(), _MAX_THREADS)
            if threads > 1:
                self._board[0] = compiler.worker()
            self.threads, self.limit, self.expiry = threads, thread_limit(), now + _RECOUNT_SECONDS
        return max(1, min(self.threads, self.limit - reserved_workers()))

    def forget_workers(self) -> None:
        self._board[1:], self.expiry = 0, 0.0


_pool = _Pool()
at_fork(after_in_child=_pool.forget_workers)  # threads do not survive a fork

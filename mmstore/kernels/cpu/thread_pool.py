"""How threads share a kernel's work, as Numba source. No part of it needs the interpreter.

The caller writes a job on its stack and offers it in each worker's mailbox. Each thread starts on
its own part of the items, which is then still in its cache at the next call, and goes on to what
is left of the others'. The caller takes back any offer that is still open and waits only for
workers that have begun, so one that is busy, descheduled or missing costs speed and never progress.

A worker spins on its mailbox for a moment after a job, and then sleeps.

Only a mailbox's state orders memory. The offer releases the job and the source to the worker that
takes it, and the worker's return to idle releases the target and the status to the caller, whose
every look at the state acquires, a `replace` that fails included. The counters only need to give
each share out once.
"""

from typing import Any

import numpy as np

from mmstore.kernels.cpu import intrinsics as m
from mmstore.kernels.cpu.intrinsics import inlined
from mmstore.kernels.cpu.program import (
    DONE,
    DST,
    INDEX_STEP,
    INDICES,
    ITEM_BYTES,
    JOB_WORDS,
    KERNEL,
    OVERLAP,
    PLACES,
    PROGRAM,
    SHARE_BYTES,
    SLOT,
    SRC,
    STATUS,
    STREAM,
    Bases,
)
from mmstore.layout.dtypes import Array
from mmstore.system.c_threads import C_THREADS, SIGSET_BYTES

_SPIN_NANOSECONDS = 300_000
_LOOKS = 128  # at a mailbox between two at the clock: a few microseconds
_WAKE_BYTES = 1 << 19  # for each thread; less is done before a worker has woken
# A part is cut into shares, so that a worker that starts late or loses its core holds up little.
_GRAIN_BYTES, _MOST_SHARES = 1 << 19, 16

# A job is one slot, and then a slot for each thread that counts the shares taken from its part.
# `_FLOAT_MODE` has the rest of the first slot.
_THREADS, _SHARES, _START, _ITEMS, _FLOAT_MODE = range(JOB_WORDS, JOB_WORDS + 5)
# A mailbox is one slot of the board.
_STATE, _NUMBER, _LOCK, _THREAD, _LAST_WANTED = range(5)
# A state is one of these, the address of a job on offer, or that plus `_TAKEN`.
_UNSTARTED, _ASLEEP, _IDLE = range(3)
_TAKEN = 1

# Numba takes a name or a tuple as a constant only from a global of its own.
_GIVE_WAY, _NAP, _NAP_ARGUMENTS = C_THREADS.give_way, C_THREADS.nap, C_THREADS.nap_arguments
_SET_MASK, _FAULT_SIGNALS = C_THREADS.set_mask, C_THREADS.fault_signals


def run(
    board: int,
    threads: int,
    src: Array,
    dst: Array,
    program: Array,
    bases: Bases,
    start: int,
    stop: int,
) -> int:
    """Do the items `start` to `stop` of a program on up to `threads` threads. Return a status.

    `board` is the address of a slot that starts with the address of `serve`, and then a slot for
    each worker, zero at first.
    """
    source, target = m.address(src), m.address(dst)
    if source < target + len(dst) and target < source + len(src):
        return OVERLAP
    items = stop - start
    nbytes = items * m.entry(m.address(program), ITEM_BYTES)
    threads = max(1, min(threads, items, nbytes // SHARE_BYTES))
    shares = min(items // threads, nbytes // (threads * _GRAIN_BYTES), _MOST_SHARES)
    job = m.reserve((1 + threads) * SLOT)
    m.set_entry(job, PROGRAM, m.address(program))
    m.set_entry(job, SRC, source)
    m.set_entry(job, DST, target)
    m.set_entry(job, INDICES, m.address(bases[0]))
    m.set_entry(job, INDEX_STEP, bases[1])
    m.set_entry(job, PLACES, m.address(bases[2]))
    m.set_entry(job, STATUS, DONE)
    m.set_entry(job, _THREADS, threads)
    m.set_entry(job, _SHARES, shares if threads > 1 and shares else 1)
    m.set_entry(job, _START, start)
    m.set_entry(job, _ITEMS, items)
    for number in range(threads):
        m.set_entry(job + (1 + number) * SLOT, 0, 0)
    if threads > 1:
        m.save_float_mode(job + 8 * _FLOAT_MODE)

    missed = working = True
    while working:
        if missed:  # another caller's workers may have come free
            missed = False
            for number in range(1, threads):
                missed |= not _offer(board, number, job, nbytes > number * _WAKE_BYTES)
        working = _do_share(job, np.int64(0))  # for a literal, Numba would compile it again
    for number in range(1, threads):
        mailbox = board + number * SLOT
        if m.replace(mailbox, _STATE, job, _IDLE) == job + _TAKEN:
            # Yielding would give this core away for far longer than a share takes.
            while not _spin(mailbox, job + _TAKEN):
                m.call(_NAP, _NAP_ARGUMENTS)  # the worker may need this core
    status: int = m.entry(job, STATUS)
    return status


def serve(mailbox: int) -> None:
    """Be a worker, for as long as the process lives."""
    while True:
        job = m.observe(mailbox, _STATE)
        if job != _IDLE:
            if m.replace(mailbox, _STATE, job, job + _TAKEN) == job:
                # Whether denormals are flushed is set for each thread. Without the caller's
                # setting, values would depend on which thread happened to take a share.
                m.adopt_float_mode(job + 8 * _FLOAT_MODE)
                while _do_share(job, m.entry(mailbox, _NUMBER)):
                    pass
                m.publish(mailbox, _STATE, _IDLE)
        elif not _spin(mailbox, job) and m.replace(mailbox, _STATE, job, _ASLEEP) == job:
            m.call("PyThread_acquire_lock", (m.entry(mailbox, _LOCK), 1))


@inlined
def _offer(board: int, number: int, job: int, is_large: bool) -> bool:
    """Offer `job` to a worker, if that is worth waking it. Return False if it has another."""
    mailbox = board + number * SLOT
    state: int = m.replace(mailbox, _STATE, _IDLE, job)
    if state >= _IDLE:
        return state == _IDLE or state & ~_TAKEN == job
    # A small job is over before the worker wakes, but one that closely follows another has more
    # behind it.
    now, before = m.clock(), m.observe(mailbox, _LAST_WANTED)
    m.publish(mailbox, _LAST_WANTED, now)
    if not is_large and now - before > _SPIN_NANOSECONDS:
        return True
    if m.replace(mailbox, _STATE, state, job) != state:
        return False
    if state == _ASLEEP:
        m.call("PyThread_release_lock", (m.entry(mailbox, _LOCK),))
        return True
    # If there can be no new thread, offers to this mailbox are simply never taken.
    lock = m.call("PyThread_allocate_lock", ())
    if lock:
        m.call("PyThread_acquire_lock", (lock, 1))
        m.set_entry(mailbox, _LOCK, lock)
        m.set_entry(mailbox, _NUMBER, number)
        _start_worker(m.entry(board, 0), mailbox)
    return True


@inlined
def _start_posix_worker(function: int, mailbox: int) -> None:
    """Start a thread that takes none of the signals that are sent to the process.

    One that the program has blocked, to wait for it or put it off, would otherwise end it here.
    """
    blocked, callers = m.reserve(SIGSET_BYTES), m.reserve(SIGSET_BYTES)
    m.call("sigfillset", (blocked,))
    for fault in _FAULT_SIGNALS:
        m.call("sigdelset", (blocked, fault))
    m.call("pthread_sigmask", (_SET_MASK, blocked, callers))  # a new thread inherits the mask
    m.call("pthread_create", (mailbox + 8 * _THREAD, 0, function, mailbox))
    m.call("pthread_sigmask", (_SET_MASK, callers, 0))


@inlined
def _start_win32_worker(function: int, mailbox: int) -> None:
    """Start a thread. Windows runs the handler for Ctrl-C on a new one, so nothing is blocked."""
    # Microsoft asks for this and not `CreateThread` if the thread may call `malloc`.
    handle = m.call("_beginthreadex", (0, 0, function, mailbox, 0, 0))
    if handle:
        m.call("CloseHandle", (handle,))


# A worker has the system's default stack, so a kernel's must stay well inside macOS's 512 KiB.
_start_worker = _start_win32_worker if C_THREADS.is_win32 else _start_posix_worker


@inlined
def _do_share(job: int, number: Any) -> bool:
    """Do a share of a thread's own part, or else of another's. Return False if none is left."""
    program, threads, shares = m.entry(job, PROGRAM), m.entry(job, _THREADS), m.entry(job, _SHARES)
    for turn in range(number, number + threads):
        part = turn if turn < threads else turn - threads
        counter = job + (1 + part) * SLOT
        share = m.increment(counter, 0) if m.observe(counter, 0) < shares else shares
        if share < shares:
            share, items = part * shares + share, m.entry(job, _ITEMS)
            start = m.entry(job, _START) + items * share // (threads * shares)
            stop = m.entry(job, _START) + items * (share + 1) // (threads * shares)
            m.call_at(m.entry(program, KERNEL), (job, start, stop))
            if m.entry(program, STREAM):
                m.fence()
            return True
    return False


@inlined
def _spin(mailbox: int, state: int) -> bool:
    """Return whether a mailbox leaves `state` within a short time."""
    deadline = m.clock() + _SPIN_NANOSECONDS
    while m.clock() < deadline:
        for _ in range(_LOOKS):
            if m.observe(mailbox, _STATE) != state:
                return True
            m.pause()
        if state == _IDLE:  # a worker gives way to any thread that has real work for this core
            m.call(_GIVE_WAY, ())
    return False

"""Two simulated GPUs, on which work is done as late as CUDA's rules allow.

Nothing queued on a stream runs until something waits for it. So a missing wait gives stale bytes
every time, where a real card would give them now and then. Kernels are the real source, under g++.
"""

import bisect
import collections
import contextlib
import ctypes
import functools
import itertools
import threading
import weakref

import numpy as np

from tests.kernels.cuda.host import run_on_host

PER_THREAD, RELAXED = 2, 2  # cudaStreamPerThread, and cudaStreamCaptureModeRelaxed


def raw(start, nbytes):
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(start))


def _aligned(nbytes):
    room = np.full(nbytes + 512, 0xA5, np.uint8)
    return room[-room.ctypes.data % 512 :][:nbytes]


class OutOfMemory(MemoryError):
    pass


class Queue:
    """A stream. Each item is a call, which may in turn drain another stream up to an event."""

    def __init__(self, device, ptr):
        self.device, self.ptr = device, ptr
        self.work = collections.deque()
        self.done = 0

    def position(self):
        return self.done + len(self.work)

    def drain(self, position):
        while self.done < position:
            self.work[0]()
            self.work.popleft()
            self.done += 1


class Block:
    """An allocation. A pool hands it out again as soon as it is dropped, as real ones do."""

    def __init__(self, card, device, data, pool):
        self.device_id, self.data, self.ptr = device, data, data.ctypes.data
        weakref.finalize(self, card.release, device, data, pool)


class Card:
    def __init__(self, capacity=1 << 30):
        self.capacity = capacity
        self.used, self.peak = [0, 0], [0, 0]
        self.spare = {"torch": 0, "cupy": 0}  # bytes that a pool keeps from the other
        self.pinned = {}
        self.returned = collections.Counter()  # bytes that have gone back to each pool
        self.calls = collections.Counter()
        self.fail_at = None  # the number of the copy that raises
        self.knows_all_memory = True
        self.contexts = set()  # the GPUs on which a call has made one, which takes memory
        self.captured = None  # the stream on which a graph is being captured
        self._captured_is_blocking, self._violations = False, []
        self._per_thread = []
        self._lock, self._local = threading.RLock(), threading.local()
        self._starts, self._blocks = [], {}
        self._pool = collections.defaultdict(list)
        self._numbers = itertools.count(100)
        self._queues = {(device, 0): Queue(device, 0) for device in (0, 1)}

    @property
    def device(self):
        return getattr(self._local, "device", 0)

    def select(self, device):
        assert device in (0, 1)
        self._local.device = device

    @contextlib.contextmanager
    def selected(self, device):
        before = self.device
        self.select(device)
        try:
            yield
        finally:
            self.select(before)

    def touch(self):
        """Count a call that needs a context, which CUDA makes if the current GPU has none."""
        self.contexts.add(self.device)

    def exchange_capture_mode(self, mode):
        old, self._local.mode = getattr(self._local, "mode", 0), mode
        return old

    @contextlib.contextmanager
    def capturing(self, queue, *, blocking=False):
        """Capture an empty graph in the global mode, and fail if any thread spoils it."""
        self.captured, self._captured_is_blocking = queue, blocking
        try:
            yield
        finally:
            self.captured = None
        assert not self._violations

    def is_captured(self, queue):
        is_implicit = self._captured_is_blocking and not queue.ptr
        return bool(self.captured) and (queue is self.captured or is_implicit)

    def unsafe(self, call):
        """Count a call that a capture forbids to every thread that is not in the relaxed mode."""
        self.touch()
        if self.captured and getattr(self._local, "mode", 0) != RELAXED:
            self._violate(call)

    def _violate(self, call):
        self._violations.append(call)
        raise RuntimeError(f"{call}: operation not permitted when stream is capturing")

    def current(self, framework):
        """Return this thread's stream for each device, which each framework keeps for itself."""
        return vars(self._local).setdefault(framework, {})

    def allocate(self, nbytes, pool, device=None):
        device, nbytes = self.device if device is None else device, max(nbytes, 1)
        with self._lock, self.selected(device):
            self.unsafe("cudaMalloc")
            kept = sum(size for name, size in self.spare.items() if name != pool)
            if self.used[device] + kept + nbytes > self.capacity:
                raise OutOfMemory(f"Out of memory allocating {nbytes:,} bytes")
            self.used[device] += nbytes
            self.peak[device] = max(self.peak[device], self.used[device])
            free = self._pool[device, nbytes] if pool else []
            data = free.pop() if free else _aligned(nbytes)
            if data.ctypes.data not in self._blocks:
                bisect.insort(self._starts, data.ctypes.data)
                self._blocks[data.ctypes.data] = device, data
            return Block(self, device, data, pool)

    def release(self, device, data, pool):
        with self._lock:
            self.used[device] -= data.size
            if pool:
                self.returned[pool] += data.size
                self._pool[device, data.size].append(data)

    def device_at(self, start, nbytes=1):
        """Return the GPU that has all of a range, or `None`."""
        with self._lock:
            if index := bisect.bisect_right(self._starts, start):
                device, data = self._blocks[self._starts[index - 1]]
                if start + nbytes <= self._starts[index - 1] + data.size:
                    return device
        return None

    def pin(self, nbytes):
        self.unsafe("cudaHostAlloc")
        data = _aligned(nbytes)
        self.pinned[data.ctypes.data] = data
        return data

    def new_queue(self, device=None):
        queue = Queue(self.device if device is None else device, next(self._numbers))
        self._queues[queue.device, queue.ptr] = queue
        return queue

    def queue(self, ptr):
        """Return a stream by its handle, which must belong to the current device."""
        if ptr == PER_THREAD:
            if self.device not in (own := self.current("default")):
                own[self.device] = self.new_queue()
                self._per_thread.append(own[self.device])
            return own[self.device]
        return self._queues[self.device, ptr]

    def _enter(self, queue):
        """Keep the legacy stream and the threads' default streams in order with one another."""
        if self.is_captured(queue):
            self._violate("a use of the captured stream")
        others = [] if queue.ptr else [q for q in self._per_thread if q.device == queue.device]
        for other in [self._queues[queue.device, 0]] if queue in self._per_thread else others:
            queue.work.append(functools.partial(other.drain, other.position()))

    def submit(self, queue, call):
        with self._lock:
            self._enter(queue)
            queue.work.append(call)

    def record_event(self, queue):
        with self._lock:
            self._enter(queue)
            return queue, queue.position()

    def wait_event(self, queue, event):
        self.submit(queue, lambda: event[0].drain(event[1]))

    def synchronize(self, queue):
        with self._lock, self.selected(queue.device):
            self.unsafe("cudaStreamSynchronize")
            self._enter(queue)
            queue.drain(queue.position())

    def synchronize_all(self):
        with self._lock:
            for queue in list(self._queues.values()):
                queue.drain(queue.position())

    def pending(self):
        """Return how much work is still queued on streams other than the default ones."""
        return sum(len(queue.work) for queue in self._queues.values() if queue.ptr)

    def check(self, queue, start, nbytes):
        assert not self.knows_all_memory or self.device_at(start, nbytes) == queue.device

    def count(self, way):
        with self._lock:
            self.calls[way] += 1
            if self.fail_at == self.calls["upload"] + self.calls["download"]:
                raise RuntimeError("cudaErrorLaunchFailure: unspecified launch failure")

    def copy(self, queue, source, target, nbytes, way):
        """Queue a copy. As in CUDA, only pinned host memory is read or written late."""
        assert nbytes > 0
        self.count(way)
        for start, is_on_host in ((source, way == "upload"), (target, way == "download")):
            if not is_on_host:
                self.check(queue, start, nbytes)
        old, new = raw(source, nbytes), raw(target, nbytes)
        if way == "upload" and not self._is_pinned(source, nbytes):
            old = old.copy()
        self.submit(queue, lambda: np.copyto(new, old))
        if way == "download" and not self._is_pinned(target, nbytes):
            self.synchronize(queue)

    def launch(self, queue, code, blocks, threads, shared, source, target, table, params):
        self.calls["kernel"] += 1
        for start in (target, table):
            self.check(queue, start, 1)
        arguments = code, blocks, threads, shared, source, target, table, params
        self.submit(queue, lambda: run_on_host(*arguments))

    def _is_pinned(self, start, nbytes):
        return any(0 <= start - at <= data.size - nbytes for at, data in list(self.pinned.items()))

"""The part of CuPy that mmstore and these tests use, on a simulated card."""

import types

import numpy as np

from tests.gpu.card import PER_THREAD, OutOfMemory, raw


class CUDARuntimeError(RuntimeError):
    pass


class Runtime:
    """`cupy.cuda.runtime`. A test compares these names and arguments with the real ones."""

    CUDARuntimeError = CUDARuntimeError
    hostAllocPortable = memcpyHostToDevice = 1
    memcpyDeviceToHost, memcpyDeviceToDevice = 2, 3

    def __init__(self, card):
        self._card, self._events, self._blocks = card, {}, {}

    def getDeviceCount(self):
        return 2

    def getDevice(self):
        return self._card.device

    def setDevice(self, device):
        self._card.select(device)
        self._card.touch()

    def malloc(self, size):
        try:
            block = self._card.allocate(size, None)
        except OutOfMemory:
            raise CUDARuntimeError("cudaErrorMemoryAllocation: out of memory") from None
        self._blocks[block.ptr] = block
        return block.ptr

    def free(self, ptr):
        self._card.unsafe("cudaFree")
        del self._blocks[ptr]

    def memGetInfo(self):
        return self._card.capacity - self._card.used[self._card.device], self._card.capacity

    def hostAlloc(self, size, flags):
        return self._card.pin(size).ctypes.data

    def freeHost(self, ptr):
        self._card.unsafe("cudaFreeHost")
        del self._card.pinned[ptr]

    def streamSynchronize(self, stream):
        self._card.synchronize(self._card.queue(stream))

    def streamWaitEvent(self, stream, event, flags=0):
        self._card.wait_event(self._card.queue(stream), self._events[event])

    def eventRecord(self, event, stream):
        self._events[event] = self._card.record_event(self._card.queue(stream))

    def memcpyAsync(self, dst, src, size, kind, stream):
        way = {1: "upload", 2: "download", 3: "copy"}[kind]
        self._card.copy(self._card.queue(stream), src, dst, size, way)

    def memsetAsync(self, ptr, value, size, stream):
        self._card.check(queue := self._card.queue(stream), ptr, size)
        self._card.submit(queue, lambda: raw(ptr, size).fill(value))


def build(card):
    """Return the module."""

    class Stream:
        def __init__(self, *, non_blocking=False, ptr=None):
            self.ptr = card.new_queue().ptr if ptr is None else ptr

        def __enter__(self):
            card.current("before").setdefault(self, []).append(get_current_stream())
            card.current("cupy")[card.device] = self
            return self

        def __exit__(self, *_):
            card.current("cupy")[card.device] = card.current("before")[self].pop()

    def get_current_stream(device_id=-1):
        return card.current("cupy").get(card.device if device_id < 0 else device_id, null)

    def current_queue():
        return card.queue(get_current_stream().ptr)

    class Event:
        def __init__(self, *, disable_timing):
            self.ptr = id(self)

        def __del__(self):
            card.touch()

    class Device:
        __module__ = "cupy.cuda.device"

        def __init__(self, device=None):
            self.id = card.device if device is None else device

        def __enter__(self):
            self._scope = card.selected(self.id)
            self._scope.__enter__()

        def __exit__(self, *error):
            self._scope.__exit__(*error)

    class UnownedMemory:
        def __init__(self, ptr, size, owner, device_id):
            self.ptr, self.owner, self.device_id = ptr, owner, device_id

    class MemoryPointer:
        def __init__(self, mem, offset):
            self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def alloc(size):
        return MemoryPointer(card.allocate(size, "cupy"), 0)

    class ndarray:
        def __init__(self, shape, dtype, memptr=None, strides=None):
            self.shape, self.dtype, self.base = tuple(shape), np.dtype(dtype), None
            self.nbytes = int(np.prod(shape)) * self.dtype.itemsize
            self.strides = np.empty(shape, dtype).strides if strides is None else strides
            self.data = memptr or alloc(self.nbytes)
            self.device = Device(self.data.device_id)

        def _host(self):
            fields = {"shape": self.shape, "strides": self.strides, "data": (self.data.ptr, False)}
            fields |= {"version": 3, "typestr": f"|V{self.dtype.itemsize}"}
            return np.asarray(types.SimpleNamespace(__array_interface__=fields)).view(self.dtype)

        def _over(self, host):
            pointer = MemoryPointer(self.data.mem, host.ctypes.data - self.data.mem.ptr)
            view = ndarray(host.shape, host.dtype, pointer, host.strides)
            view.base = self if self.base is None else self.base
            return view

        def __getitem__(self, key):
            return self._over(self._host()[key])

        def transpose(self, *axes):
            return self._over(self._host().transpose(*axes))

        def __array__(self, *_, **__):
            raise TypeError("Implicit conversion to a NumPy array is not allowed")

        def __dlpack__(self, *, stream=None, **options):
            card.synchronize(current_queue())
            return self._host().__dlpack__()

        def fill(self, value):
            host = self._host()
            card.submit(current_queue(), lambda: host.fill(value))

        def take(self, indices, axis):
            host, order = self._host(), indices._host()
            result = ndarray((*self.shape[:axis], len(order), *self.shape[axis + 1 :]), self.dtype)
            out = result._host()
            card.submit(current_queue(), lambda: np.copyto(out, host.take(order, axis)))
            return result

        def get(self):
            with self.device:
                card.synchronize(current_queue())
            return self._host().copy()

    def asarray(values):
        array, values = ndarray(values.shape, values.dtype), values.copy()
        host = array._host()
        card.submit(current_queue(), lambda: np.copyto(host, values))
        return array

    class RawKernel:
        def __init__(self, code, name, options):
            self._code = code

        def compile(self):
            card.unsafe("cuModuleLoadData")

        def __call__(self, grid, block, args, *, shared_mem, stream):
            *pointers, params = args
            assert params.size == 1  # CuPy passes only such an array by value
            sizes = grid[0], block[0], shared_mem
            queue = card.queue(stream.ptr)
            card.launch(queue, self._code, *sizes, *map(int, pointers), params.tobytes())

    null, Stream.ptds = Stream(ptr=0), Stream(ptr=PER_THREAD)
    cupy = types.ModuleType("cupy")
    vars(cupy).update(ndarray=ndarray, asarray=asarray, RawKernel=RawKernel)
    pool = types.SimpleNamespace(free_all_blocks=lambda: card.spare.update(cupy=0))
    cupy.get_default_memory_pool = lambda: pool
    cupy.cuda = types.SimpleNamespace(
        runtime=Runtime(card),
        compiler=types.SimpleNamespace(CompileException=SyntaxError),
        **{kind.__name__: kind for kind in (Stream, Event, Device, UnownedMemory, MemoryPointer)},
        alloc=alloc,
        get_current_stream=get_current_stream,
    )
    return cupy

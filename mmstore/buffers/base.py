"""`Buffer`, a run of bytes, and `View`, a `Desc` laid over part of one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mmstore.errors import UnsupportedError
from mmstore.files.local import Readable
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array, as_dtype
from mmstore.layout.geometry import is_dense, origin, strided
from mmstore.layout.ranges import Range
from mmstore.system.mmap import Loan, address, borrow

Reference: TypeAlias = tuple[Callable[..., "Buffer"], tuple[Any, ...]]
CPU = "cpu"
_BYTE = np.dtype(np.uint8)


class Stored(NamedTuple):
    """Where a file has some bytes, and the checksum of each `block` of them that has one.

    `unsealed` says that they should have checksums and do not. `shadowed` says that the buffer
    may have private changes, so the file can be checked but not read in its place.
    """

    source: Readable
    start: int
    sums: Sequence[str | None] = ()
    block: int = 4 << 20
    unsealed: bool = False
    shadowed: bool = False
    pin: object = None  # keeps the bytes there, if the buffer itself may move on
    doubt: str | None = None  # why unsealed bytes must not be taken for a state of their program


class Buffer:
    """Bytes in this process. Subclasses tie them to a file, or have them on a GPU.

    A caller that knows the address of `data` gives it as `at`, since NumPy is slow to tell.
    """

    __slots__ = ("__weakref__", "_at", "_data")

    device = CPU
    checks_reads = False  # whether reading through `stored` raises where `check` would fail

    def __init__(self, data: Array, at: int = 0) -> None:
        self._data, self._at = data, at

    @property
    def data(self) -> Array:
        """The bytes, for mmstore's own use. Change them only inside `writing`."""
        return self._data

    @property
    def nbytes(self) -> int:
        """The length, known without touching the bytes."""
        return self.data.size

    @property
    def address(self) -> int:
        """Where the bytes start. The host and the GPUs have one space of addresses between them."""
        return (self._at if type(self) is Buffer else 0) or address(self.data)

    def span(self, start: int, nbytes: int, owner: object) -> "Buffer":
        """Return memory to read at the address `start` of the same device, kept by `owner`."""
        return Buffer(np.asarray(Loan(start, nbytes, owner, writable=False)))

    def why_read_only(self) -> str | None:
        """Return the cause and the remedy if the bytes may not be changed."""
        return None if self.data.flags.writeable else "it is a read-only array; pass a copy"

    def check_writable(self) -> None:
        """Raise `UnsupportedError` if the bytes may not be changed."""
        if cause := self.why_read_only():
            raise UnsupportedError(f"cannot write to this tensor: {cause}")

    def writing(
        self, ranges: Sequence[Range], *, whole: bool = False
    ) -> AbstractContextManager[object]:
        """Permit changes to `ranges` of `data`. `whole` promises that every byte is replaced."""
        self.check_writable()
        return nullcontext()

    @property
    def tracks_writes(self) -> bool:
        """Whether writes have to be announced, as in a store that was opened for writing."""
        return type(self).writing is not Buffer.writing

    def lend(self, start: int, stop: int) -> Array:
        """Return bytes that a user may keep, writable if this buffer is."""
        return borrow(self.data[start:stop], writable=not self.why_read_only())

    def lend_implicitly(self, start: int, stop: int) -> Array:
        """Like `lend`, for `np.asarray`. Most callers only read, so the file must not change."""
        return self.lend(start, stop)

    def lease(self) -> "Lease | None":
        """Return the fast path to the bytes, if there is one for the caller just now."""
        return Lease(self) if self.device == CPU else None

    def follow(self) -> "Buffer":
        """Return a buffer that has the present bytes, and keeps them if this one moves on."""
        return self

    def map_privately(self, start: int, stop: int) -> tuple[int, object] | None:
        """Return the address of a new copy-on-write mapping of read-only bytes, and its owner."""
        return None

    def flush(self, start: int, stop: int) -> None:
        """Make changes survive a power cut. Without a file there is nothing to do."""

    def stored(self) -> Stored | None:
        """Return where a file has these same bytes, and their checksums."""
        return None

    def check(self) -> bool | None:
        """Return whether the bytes match a foreign format's own checksum, if they have one."""
        return None

    def is_only_in_file(self) -> bool:
        """Return whether nothing is mapped yet, so that `stored` is the quicker way to a copy."""
        return False

    def is_stale(self) -> bool:
        """Return whether another handle has changed these bytes since `stored` was true."""
        return False

    def place(self) -> tuple[object, int] | None:
        """Return the identity of the mapped file, and the offset of these bytes in it."""
        return None

    def reference(self) -> Reference | None:
        """Return a call that finds these bytes from another process."""
        return None

    def why_copies_are_read_only(self) -> str | None:
        """Return the cause and the remedy if a write to a pickled copy could only be a mistake."""
        return None


class Lease:
    """The fast path to a buffer: `data`, and a quick test of whether that may still be used."""

    __slots__ = ("_buffer", "data", "place")

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, self.data = buffer, buffer.data
        self.place = buffer.place()

    def hold(self) -> Array | None:
        """Return what must be kept while `data` is read, or `None` if the lease has expired."""
        return self.data

    def overlaps(self, other: "Lease") -> bool:
        """Return whether both have some of the same bytes of one file."""
        here, there = self.place, other.place
        if not (here and there and here[0] == there[0]):
            return False
        return here[1] < there[1] + other.data.size and there[1] < here[1] + self.data.size

    def write(self, view: "View", array: Array, key: Any, value: Any) -> bool:
        """Do `array[key] = value`, where `array` is `view` over `data`, or return `False`."""
        if self._buffer.why_read_only():
            return False
        array[key] = value
        return True


def lent_buffer(start: int, nbytes: int, owner: object) -> Buffer:
    """Return the writable host memory at an address, which `owner` keeps."""
    return Buffer(np.asarray(Loan(start, nbytes, owner, writable=True)), start)


class View(NamedTuple):
    """A tensor's bytes: `desc.nbytes` of them, `offset` bytes into `buffer`."""

    desc: Desc
    buffer: Buffer
    offset: int = 0

    @property
    def stop(self) -> int:
        """The offset just past the last byte."""
        return self.offset + self.desc.nbytes

    @property
    def address(self) -> int:
        """Where the bytes start."""
        return self.buffer.address + self.offset

    def bytes(self) -> Array:
        """Return the flat bytes, for mmstore's own use."""
        return self.buffer.data[self.offset : self.offset + self.desc.nbytes]

    def flat(self) -> "View":
        """Return the view of these bytes as a vector, on any device."""
        return self._replace(desc=strided((self.desc.nbytes,), _BYTE, (1,)))

    def is_alias(self, other: "View") -> bool:
        """Return whether `other` is these very elements, at the same address."""
        if self.desc != other.desc or not self.desc.nbytes:
            return self == other
        return self.address == other.address

    def array(self) -> Array:
        """Return the elements of an unblocked view, for mmstore's own use."""
        return shaped(self.desc, self.bytes())

    def writing(self, *, whole: bool = False) -> AbstractContextManager[object]:
        """Permit changes to the view. `whole` promises that every element is replaced."""
        return self.buffer.writing([(self.offset, self.stop)], whole=whole and is_dense(self.desc))


def shaped(desc: Desc, data: Array) -> Array:
    """Return the array that an unblocked `desc` describes over the flat bytes `data`."""
    if desc.layout is None:
        return np.ndarray(desc.shape, desc.dtype, data)
    width = desc.dtype.itemsize
    strides = [stride * width for stride in desc.strides]
    return np.ndarray(desc.shape, desc.dtype, data, origin(desc) * width, strides)


def has_element_strides(array: Array) -> bool:
    """Return whether a `Desc` can describe `array`, which a field of a record array may not be."""
    return array.flags.forc or not any(stride % array.itemsize for stride in array.strides)


def view_of_array(array: Array) -> View:
    """Return a view that shares the memory of `array`, which must have element strides."""
    dtype, width = as_dtype(array.dtype), array.itemsize
    desc = strided(array.shape, dtype, tuple([stride // width for stride in array.strides]))
    if array.flags.c_contiguous:
        return View(desc, Buffer(array.reshape(-1).view(np.uint8)))
    start = address(array) - origin(desc) * width
    # Not `flags.writeable`, which warns when it is asked of what `broadcast_arrays` returns.
    loan = Loan(start, desc.nbytes, array, writable=not array.__array_interface__["data"][1])
    return View(desc, Buffer(np.asarray(loan)))


def gpu_index(device: str) -> int:
    """Return the number in a GPU's name from `as_device`."""
    return int(device.removeprefix("cuda:"))

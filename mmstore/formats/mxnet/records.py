"""One array as MXNet stores it, in each version of the record. Sparse ones are read as dense."""

import functools
import math
import struct
from collections.abc import Callable
from typing import IO, Any, TypeAlias

import numpy as np

from mmstore.buffers.base import Buffer, View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.errors import FormatError, LayoutError, UnsupportedError
from mmstore.files.local import LocalFile
from mmstore.layout.desc import MAX_RANK, Desc, Shape
from mmstore.layout.dtypes import DTYPES, Array, DType
from mmstore.system.file import cut_short
from mmstore.tensor.tensor import Tensor

V1, V2, V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA

# By code. Those from 8 to 11 came with MXNet 2.
DTYPE_NAMES = (
    *("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"),
    *("int16", "uint16", "uint32", "uint64", "bfloat16"),
)
_STORAGES = ("default", "row_sparse", "csr")  # each has as many index arrays as its code says
MAGIC = b"\x12\x01" + bytes(14)
_PIECE = 1 << 20  # elements placed at a time, since each needs an index of 8 bytes
# For some rows: which stored values they have, and where each lies in the whole flat array.
_Places: TypeAlias = Callable[[int, int], tuple[slice, Array]]


def invalid(cause: str) -> FormatError:
    """Return the error for a file that breaks the format's rules."""
    return FormatError(f"invalid MXNet file: {cause}. Copy or download it again")


class Records:
    """Reads from `stream`, up to `end`. `locate` gives the buffer for a range of the stream."""

    def __init__(
        self, source: LocalFile, stream: IO[bytes], end: int, locate: Callable[[int, int], Buffer]
    ) -> None:
        self._source, self._stream, self._end, self._locate = source, stream, end, locate

    def take(self, nbytes: int) -> bytes:
        """Return the next bytes."""
        self._check_room(nbytes)
        return self._stream.read(nbytes)

    def numbers(self, form: str) -> tuple[Any, ...]:
        """Return the next numbers, which `form` describes as for `struct`."""
        return struct.unpack(f"<{form}", self.take(struct.calcsize(f"<{form}")))

    def array(self) -> Callable[..., Tensor] | None:
        """Return what makes the next array, given its role and attributes, or `None` for a gap."""
        (version,) = self.numbers("I")
        (storage,) = self.numbers("i") if version in (V2, V3) else (0,)
        if not 0 <= storage < len(_STORAGES):
            raise invalid(f"the array before byte {self._stream.tell():,} has storage {storage}")
        stored_shape = self._shape() if storage else ()
        # The oldest record has no version, and starts with its rank.
        shape = self._shape() if version in (V1, V2, V3) else self._sizes(version, "I")
        if -1 in shape if version == V3 else not shape:
            return None
        self.take(8)  # the device that it was on
        dtype = self._dtype()
        desc = self._desc(shape, dtype)
        if not storage:
            return functools.partial(_tensor, self._view(desc), {})
        indices = [(self._dtype(), self._shape()) for _ in range(storage)]
        # MXNet writes the count of values before it waits for the array to be computed, so that
        # may be an old one. It goes by the length of the last index array itself.
        values = self._view(self._desc(indices[-1][1][:1] + stored_shape[1:], dtype))
        views = [self._view(self._desc(sizes, kind)) for kind, sizes in indices]
        try:
            dense = densified(self._source, desc, values, views)
        except ValueError as error:
            raise invalid(f"the array before byte {self._stream.tell():,} {error}") from None
        return functools.partial(_tensor, dense, {"stype": _STORAGES[storage]})

    def _check_room(self, nbytes: int) -> None:
        if (needed := self._stream.tell() + nbytes) > self._end:
            raise cut_short(self._source.name, self._end, needed)

    def _shape(self) -> Shape:
        (rank,) = self.numbers("i")
        return (-1,) if rank == -1 else self._sizes(rank, "q")

    def _sizes(self, rank: int, form: str) -> Shape:
        if not 0 <= rank <= MAX_RANK:
            raise invalid(
                f"the array before byte {self._stream.tell():,} has {rank:,} axes, "
                f"and the limit is {MAX_RANK}"
            )
        return self.numbers(f"{rank}{form}")

    def _dtype(self) -> DType:
        (code,) = self.numbers("i")
        if not 0 <= code < len(DTYPE_NAMES):
            raise UnsupportedError(
                f"the array before byte {self._stream.tell():,} has dtype code {code}, which is "
                "not supported. Cast it in MXNet, or if it is damaged copy it again"
            )
        return DTYPES[DTYPE_NAMES[code]]

    def _desc(self, shape: Shape, dtype: DType) -> Desc:
        try:
            return Desc(shape, dtype)
        except LayoutError as error:
            raise invalid(f"before byte {self._stream.tell():,}, {error}") from None

    def _view(self, desc: Desc) -> View:
        self._check_room(desc.nbytes)
        start = self._stream.seek(desc.nbytes, 1) - desc.nbytes
        return View(desc, self._locate(start, desc.nbytes))


def _tensor(view: View, own: dict[str, Any], role: str | None, attrs: dict[str, Any]) -> Tensor:
    return Tensor(view, role=role, attrs={**own, **attrs})


def densified(source: LocalFile, desc: Desc, values: View, indices: list[View]) -> View:
    """Return the array `desc` that has `values` at `indices`, or raise `ValueError`.

    One index array means `row_sparse`, and two `csr`. Their values are checked on first use.
    """
    shapes = [view.desc.shape for view in (values, *indices)]
    count = shapes[0][:1]
    if len(indices) == 1:
        fits = bool(desc.shape) and shapes == [count + desc.shape[1:], count]
    else:  # an array of zeros may leave out the starts of its rows
        starts = (desc.shape[0] + 1,) if len(desc.shape) == 2 else None
        fits = shapes == [count, starts, count] or (shapes == [(0,)] * 3 and starts is not None)
    if not count or not fits or any(view.desc.dtype.kind != "i" for view in indices):
        raise ValueError(f"has shape {desc.shape}, which does not fit its sparse parts, {shapes}")
    width, itemsize = math.prod(desc.shape[1:]), desc.dtype.itemsize

    @functools.cache
    def finder() -> _Places:
        arrays = [view.array().astype(np.int64, copy=False) for view in indices]
        found = (_rows if len(arrays) == 1 else _entries)(desc.shape[0], width, *arrays)
        if found is None:
            raise FormatError(
                f"{source.name}: invalid MXNet file: the indices of a sparse array of shape "
                f"{desc.shape} are out of range or out of order. Copy or download it again"
            )
        return found

    def read(out: Array, offset: int) -> None:
        out[:] = 0
        if not values.desc.nbytes:
            return
        stored = values.bytes().view(f"u{itemsize}")
        for at in range(0, out.size, _PIECE * itemsize):
            part = out[at : at + _PIECE * itemsize]
            first, skipped = divmod(offset + at, itemsize)
            piece = np.zeros(-(-(skipped + part.size) // itemsize), stored.dtype)
            span, places = finder()(first // width, (first + piece.size - 1) // width + 1)
            inside = (places >= first) & (places < first + piece.size)
            piece[places[inside] - first] = stored[span][inside]
            part[:] = piece.view(np.uint8)[skipped : skipped + part.size]

    return View(desc, LazyBuffer(source.name, desc.nbytes, source.mode, read))


def _rows(height: int, width: int, rows: Array) -> _Places | None:
    if rows[0] < 0 or rows[-1] >= height or (rows[1:] <= rows[:-1]).any():
        return None

    def places(start: int, stop: int) -> tuple[slice, Array]:
        first, last = np.searchsorted(rows, [start, stop]).tolist()
        found = rows[first:last, None] * width + np.arange(width)
        return slice(first * width, last * width), found.ravel()

    return places


def _entries(height: int, width: int, starts: Array, columns: Array) -> _Places | None:
    if starts[0] or starts[height] != columns.size or (starts[1:] < starts[:-1]).any():
        return None
    if columns.min() < 0 or columns.max() >= width:
        return None

    def places(start: int, stop: int) -> tuple[slice, Array]:
        span = slice(starts[start], starts[stop])
        rows = np.repeat(np.arange(start, stop), np.diff(starts[start : stop + 1]))
        return span, rows * width + columns[span]

    return places

"""One array as MXNet stores it, in each version of the record."""

import functools
import struct
from collections.abc import Callable
from typing import IO, Any

from mmstore.buffers.base import Buffer, View
from mmstore.errors import FormatError, LayoutError, UnsupportedError
from mmstore.files.local import LocalFile
from mmstore.formats.mxnet.sparse import densified
from mmstore.layout.desc import MAX_RANK, Desc, Shape
from mmstore.layout.dtypes import DTYPES, DType
from mmstore.system.file import cut_short
from mmstore.tensor.tensor import Tensor

V1, V2, V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA

# By code. Those from 8 to 11 came with MXNet 2.
DTYPE_NAMES = (
    *("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"),
    *("int16", "uint16", "uint32", "uint64", "bfloat16"),
)
_STORAGES = ("default", "row_sparse", "csr")  # each has as many index arrays as its code says


def invalid(cause: str) -> FormatError:
    """Return the error for a file that breaks the format's rules."""
    return FormatError(f"invalid MXNet file: {cause}. Copy or download it again")


class Records:
    """Reads from `stream`, up to `end`. `locate` gives the memory for a range of the stream."""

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

"""What a memory descriptor of oneDNN 3 says, asked through the C API of the caller's library."""

import ctypes
from typing import Any, NamedTuple

from mmstore.errors import LayoutError, UnsupportedError, an

_STRIDES, _RANK, _DIMS, _DTYPE, _OFFSET, _PADDED_DIMS, _PADDED_OFFSETS = 14, *range(256, 262)
_FORMAT_KIND, _BLOCK_COUNT, _BLOCK_SIZES, _BLOCK_AXES = range(262, 266)
_BLOCKED, _INVALID_ARGUMENTS, _RUNTIME_VALUE = 2, 2, -(2**63)
_FORMATS = {
    0: "it is empty, as from a query for an operand that the primitive lacks",
    1: "its format is `any`. Query the primitive descriptor for the one that oneDNN has picked",
    3: "its format is opaque, as Winograd's and packed RNN weights are. Use oneDNN's own reorder",
    4: "its format is sparse. Use oneDNN's own reorder",
    5: "it is a host scalar, which has no layout",
}
_DTYPES = {
    1: "float16",
    2: "bfloat16",
    3: "float32",
    4: "int32",
    5: "int8",
    6: "uint8",
    7: "float64",
    8: "bool",
    9: "float8_e5m2",
    10: "float8_e4m3fn",
    13: "float8_e8m0fnu",
    16: "int64",
}
_PACKED = {11: "s4", 12: "u4", 14: "f4_e2m1", 15: "f4_e3m0"}


class Descriptor(NamedTuple):
    """The fields of a memory descriptor. With `has_extra`, its bytes are not just its elements."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]
    blocks: tuple[tuple[int, int], ...]
    padded_shape: tuple[int, ...]
    nbytes: int
    has_extra: bool

    def check(self, padded_shape: tuple[int, ...], nbytes: int) -> None:
        """Raise unless there is no more to it than elements that are padded and span as given."""
        if self.has_extra and self.nbytes > nbytes:
            raise _refusal(
                f"it appends {self.nbytes - nbytes:,} bytes of compensation to the weights, as "
                "oneDNN does for an int8 source (s8s8), one with a zero point (asymmetric) and an "
                "RNN. Use oneDNN's own reorder, or a uint8 source with no zero point"
            )
        if self.has_extra:
            raise _refusal(
                "it has a scale adjustment or another extra flag, which changes the stored values. "
                "Use oneDNN's own reorder"
            )
        if (self.padded_shape, self.nbytes) != (padded_shape, nbytes):
            raise _refusal(
                f"it is padded to {self.padded_shape} in {self.nbytes:,} bytes, where its blocks "
                f"give {padded_shape} in {nbytes:,}. Use oneDNN's own reorder"
            )


def read_descriptor(library: Any, handle: ctypes.c_void_p | int) -> Descriptor:
    """Return what a `dnnl_memory_desc_t` says, or raise if it has no strides and blocks."""
    if not hasattr(library, "dnnl_memory_desc_query"):
        raise UnsupportedError(f"expected the ctypes.CDLL of oneDNN 3, got {library!r}")
    address = handle.value if isinstance(handle, ctypes.c_void_p) else handle
    if type(address) is not int or address <= 0:
        given = an(type(address).__name__) if address else "a null pointer"
        raise UnsupportedError(f"expected a dnnl_memory_desc_t as a ctypes.c_void_p, got {given}")
    handle = ctypes.c_void_p(address)

    def query(what: int, result: Any) -> Any:
        # Indexing gives a new function, whatever `argtypes` the caller has set on its own.
        if status := library["dnnl_memory_desc_query"](handle, what, ctypes.byref(result)):
            raise _refusal(f"dnnl_memory_desc_query failed with status {status}")
        return result

    def vector(what: int, count: int) -> tuple[int, ...]:
        return tuple(query(what, ctypes.POINTER(ctypes.c_int64)())[:count])

    kind, dtype, rank = (query(q, ctypes.c_int()).value for q in (_FORMAT_KIND, _DTYPE, _RANK))
    if kind != _BLOCKED:
        raise _refusal(_FORMATS.get(kind, f"its format kind, {kind}, is unknown"))
    if dtype not in _DTYPES:
        cause = f"{_PACKED[dtype]} has two elements in a byte" if dtype in _PACKED else "is unknown"
        raise _refusal(f"its data type {cause}. Use oneDNN's own reorder")
    shape, strides = vector(_DIMS, rank), vector(_STRIDES, rank)
    if _RUNTIME_VALUE in shape + strides:
        raise _refusal("it has run-time dimensions or strides. Pass one that has them all")
    if query(_OFFSET, ctypes.c_int64()).value or any(vector(_PADDED_OFFSETS, rank)):
        raise _refusal("it is a sub-memory with an offset. Pass its parent, and slice the tensor")
    count = query(_BLOCK_COUNT, ctypes.c_int()).value
    blocks = tuple(zip(vector(_BLOCK_AXES, count), vector(_BLOCK_SIZES, count), strict=True))
    size = library["dnnl_memory_desc_get_size"]
    size.restype = ctypes.c_size_t
    padded, has_extra = vector(_PADDED_DIMS, rank), _has_extra(library, handle, rank)
    return Descriptor(shape, _DTYPES[dtype], strides, blocks, padded, size(handle), has_extra)


def _has_extra(library: Any, handle: ctypes.c_void_p, rank: int) -> bool:
    """No query gives the extra flags, but oneDNN will not permute a descriptor that has any."""
    copy, identity = ctypes.c_void_p(), (ctypes.c_int * rank)(*range(rank))
    status = library["dnnl_memory_desc_permute_axes"](ctypes.byref(copy), handle, identity)
    if status not in (0, _INVALID_ARGUMENTS):
        raise _refusal(f"dnnl_memory_desc_permute_axes failed with status {status}")
    library["dnnl_memory_desc_destroy"](copy)
    return bool(status)


def _refusal(cause: str) -> LayoutError:
    return LayoutError(f"no Desc describes this oneDNN memory descriptor: {cause}")

"""Lists and scalars as tensors, with every value checked as a cast from its own type would be."""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from mmstore.buffers.base import view_of_array
from mmstore.contents.table import Contents, Item
from mmstore.copy.casts import Cast, check_casts
from mmstore.copy.read import fetch
from mmstore.copy.run import converted
from mmstore.errors import Error, MismatchError, UnsupportedError
from mmstore.kernels.casts import cast
from mmstore.layout.desc import MAX_RANK, Desc, Shape
from mmstore.layout.dtypes import Array, DType, as_dtype, check_cast, dtype_name, native_order
from mmstore.tensor.arrays import source_view

_SEQUENCES = (list, tuple, range)
_NUMBERS = (int, float, complex, np.generic)
_REMEDY = "Store the tensor in a dtype that holds it, or pass an array that has been cast"
# Values of one type, and where in the flat result they start, or where each of them goes.
_Part: TypeAlias = tuple[Array, int | Array]


def is_listed(value: object) -> bool:
    """Return whether `value` is for `array_of`: a list, a tuple, a range or a Python number."""
    return isinstance(value, (*_SEQUENCES, int, float, complex))


def array_of(value: Any, dtype: DType | None, where: str, name: str) -> Array:
    """Return nested numbers and arrays as one array of `dtype`, or of the dtype that they share.

    `np.array` would take a large integer through float64 if a float, or one of another sign, is
    beside it. Here floats may be rounded, and any other change raises `MismatchError`.

    >>> array_of([2**63 - 1, 2.0], np.dtype("int64"), "a.mms", "ids").tolist()
    [9223372036854775807, 2]
    """
    try:
        shape, parts = _parts([value], 0)
        dtype = _shared_dtype([values for values, _ in parts]) if dtype is None else dtype
        for values, _ in parts:
            check_cast(values.dtype, dtype)
        parts = [(_from_huge(v, dtype) if v.dtype == object else v, at) for v, at in parts]
    except Error as error:
        raise type(error)(f"{where}: {name!r}: {error}") from None
    casts = [Cast(name, view_of_array(v), dtype) for v, _ in parts if v.dtype != dtype]
    check_casts(where, casts, _REMEDY)
    flat = np.empty(math.prod(shape), dtype)
    for values, at in parts:
        flat[slice(at, at + values.size) if isinstance(at, int) else at] = cast(values, dtype)
    return flat.reshape(shape[1:])


def _parts(level: Sequence[Any], depth: int) -> tuple[Shape, list[_Part]]:
    """Return the shape of a sequence that lies `depth` lists deep, and its values by type."""
    shape, above = [len(level)], set[int]()
    while (kinds := set(map(type, level))) and all(issubclass(k, _SEQUENCES) for k in kinds):
        # One that holds itself twice would fill the memory long before the limit.
        if depth + len(shape) > MAX_RANK or id(level[0]) in above:
            raise UnsupportedError(f"the list is nested past the limit of {MAX_RANK} axes")
        above.add(id(level[0]))
        shape += _only({(length,) for length in set(map(len, level))})
        level = list(itertools.chain.from_iterable(level))
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        return tuple(shape), list(_numbers(level, kinds))
    found = [_item_parts(item, depth + len(shape) - 1) for item in level]
    size = math.prod(inner := _only({own for own, _ in found}))
    joined = [(v, at + row * size) for row, (_, parts) in enumerate(found) for v, at in parts]
    return (*shape, *inner), joined


def _item_parts(item: Any, depth: int) -> tuple[Shape, list[_Part]]:
    if is_listed(item):
        shape, parts = _parts([item], depth)
        return shape[1:], parts
    view = source_view(item)
    if view.buffer.stored():
        fetch(Contents({"row": Item(view)}))  # or damage could be saved under a new checksum
    desc = Desc(view.desc.shape, native_order(view.desc.dtype))
    if type(item) is not np.ndarray or view.desc != desc:
        view = converted(view, desc)
    return desc.shape, [(view.array().reshape(-1), 0)]


def _numbers(numbers: Sequence[Any], kinds: set[type]) -> Iterator[_Part]:
    for kind in sorted(kinds, key=str):  # so that the same value is named in every run
        if len(kinds) == 1:
            yield _of_kind(numbers, kind), 0
        else:
            places = [at for at, number in enumerate(numbers) if type(number) is kind]
            yield _of_kind([numbers[at] for at in places], kind), np.array(places)


def _of_kind(numbers: Sequence[Any], kind: type) -> Array:
    """Return numbers of one type exactly: as objects, if they are integers that no dtype has."""
    if issubclass(kind, int) and kind is not bool:
        for dtype in (np.int64, np.uint64):
            with suppress(OverflowError):
                return np.array(numbers, dtype)
        return np.array(numbers, object)
    values = np.array(numbers)
    as_dtype(values.dtype)
    return values


def _only(shapes: set[Shape]) -> Shape:
    if len(shapes) > 1:
        first, second, *_ = sorted(shapes)
        raise MismatchError(
            f"the list is ragged, with items of shapes {first} and {second}. Pad them, or keep "
            "them end to end with their offsets in a second tensor"
        )
    return shapes.pop()


def _shared_dtype(arrays: list[Array]) -> DType:
    """Return the dtype that NumPy would choose, except that integers never become floats."""
    dtypes = {np.dtype(np.int64) if a.dtype == object else a.dtype for a in arrays}
    try:
        shared = np.result_type(*dtypes or [np.float64])
    except TypeError:
        names = ", ".join(sorted(map(dtype_name, dtypes)))
        raise UnsupportedError(f"no dtype holds all of {names}; pass an array") from None
    if shared.kind == "f" and dtypes and all(dtype.kind in "biu" for dtype in dtypes):
        shared = np.dtype(np.int64 if any((a < 0).any() for a in arrays) else np.uint64)
    return as_dtype(shared)


def _from_huge(integers: Array, dtype: DType) -> Array:
    """Return Python's integers of any size as `dtype`, which must have each exactly."""
    values = integers.tolist()
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        lost = next(value for value in values if not low <= value <= high)
    else:
        doubles = [float(value) if abs(value) <= sys.float_info.max else 0.0 for value in values]
        floats = cast(np.array(doubles), dtype)
        pairs = zip(values, floats.tolist(), strict=True)
        if (lost := next((old for old, new in pairs if old != new), None)) is None:
            return floats
    text = str(lost) if lost.bit_length() < 1024 else f"of {lost.bit_length():,} bits"
    raise MismatchError(
        f"{dtype_name(dtype)} cannot hold the integer {text}. Nothing was changed. {_REMEDY}"
    )

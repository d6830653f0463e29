"""Laying torch's dtypes and lazy flags over the bytes of a storage."""

from collections.abc import Callable

import numpy as np

from mmstore.buffers.base import Buffer, View
from mmstore.errors import CorruptError, FormatError
from mmstore.files.local import LocalFile
from mmstore.formats.checked import CheckedDecoded
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import DTYPES, Array, dtype_name, is_extended
from mmstore.layout.geometry import strided


class Storages:
    """Makes flat views of the storages of `source`. What is converted is converted once."""

    def __init__(self, source: LocalFile, *, big_endian: bool) -> None:
        self._source, self._big_endian = source, big_endian
        self._derived: dict[tuple[View, str], View] = {}

    def typed(self, buffer: Buffer, offset: int, nbytes: int, name: str) -> View:
        """Return some bytes as the dtype called `name`. complex32 is widened to complex64."""
        dtype = DTYPES["float16" if name == "complex32" else name]
        swapped = self._big_endian and dtype.itemsize > 1
        stored = dtype.newbyteorder(">") if swapped and not is_extended(dtype) else dtype
        view = View(strided((nbytes // dtype.itemsize,), stored, (1,)), buffer, offset)
        if swapped and is_extended(dtype):  # which has no big-endian form
            return self._derive(view, "swap", view.desc, _swap)
        if name == "complex32":
            return self._derive(view, name, Desc(nbytes // 4, "complex64"), _widen)
        return view

    def resolved(self, view: View, flags: dict[str, bool]) -> View:
        """Return the values of a storage that a tensor sees with its lazy `flags`."""
        for flag, function in (("conj", np.conjugate), ("neg", np.negative)):
            if flags.get(flag):
                if dtype_name(view.desc.dtype) == "bool":
                    raise ValueError(f"bool has no {flag}")
                view = self._derive(view, flag, view.desc, function)
        return view

    def values(self, view: View) -> Array:
        """Return the checked elements of a tensor that is part of the structure."""
        if view.desc.nbytes < view.desc.dtype.itemsize * np.prod(view.desc.shape, dtype=object):
            raise ValueError("a tensor that is needed whole is a broadcast")
        if view.buffer.check() is False:
            raise CorruptError(
                f"{self._source.name}: the checksum does not match for the scales of a quantized "
                "tensor or the state of a generator. Copy or download it again"
            )
        return view.array()

    def _derive(
        self, view: View, how: str, desc: Desc, function: Callable[[Array, Array], object]
    ) -> View:
        def fill(out: Array, _: int) -> None:
            function(view.array(), out.view(desc.dtype))

        if (view, how) not in self._derived:
            source = self._source
            buffer = CheckedDecoded(source.name, desc.nbytes, source.mode, fill, view.buffer.check)
            buffer.is_whole = True
            self._derived[view, how] = View(desc, buffer)
        return self._derived[view, how]


def window(storage: View, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
    """Return the part of a flat `storage` that a tensor has. The numbers count elements."""
    dtype = storage.desc.dtype
    if min((offset, *shape, *strides)) < 0:
        raise ValueError("a size, a stride or the offset is negative")
    desc, start = strided(shape, dtype, strides), offset * dtype.itemsize
    if not desc.nbytes:
        return View(desc, storage.buffer)
    if start + desc.nbytes > storage.desc.nbytes:
        raise FormatError(
            f"the tensor ends at byte {start + desc.nbytes:,} of a storage that has "
            f"{storage.desc.nbytes:,}. Save it again; if the storage was freed, gather it first"
        )
    return View(desc, storage.buffer, storage.offset + start)


def _swap(values: Array, out: Array) -> None:
    np.copyto(out.view("<u2"), values.view(">u2"))


def _widen(halves: Array, out: Array) -> None:
    np.copyto(out.view(np.float32), halves[: 2 * out.size])

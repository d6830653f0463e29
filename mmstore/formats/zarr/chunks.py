"""The bytes of a Zarr array in row-major order, decoded a band of chunks at a time."""

import functools
import math
import threading
import weakref
from typing import Any

import numpy as np
import zarr
from zarr.core.buffer import cpu

from mmstore.buffers.base import Reference
from mmstore.buffers.lazy import LazyBuffer
from mmstore.errors import CorruptError
from mmstore.formats.zarr import grid
from mmstore.formats.zarr.arrays import chunk_shape, has_checksums, open_array
from mmstore.formats.zarr.bounds import bounded
from mmstore.formats.zarr.nodes import Node
from mmstore.formats.zarr.sources import Source
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import Array

_BAND = 16 << 20  # bytes decoded at a time, if the chunks allow
_MAX_BAND = 128 << 20  # past this, chunks are decoded once for each band that they reach into


class LastBand:
    """The one band that a hierarchy keeps, for the next read, which is likely to go on in it."""

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.key: object = None
        self.data = np.empty(0, np.uint8)


class _Bands:
    """Serves `LazyBuffer`. A band is one run of the bytes, and is of whole chunks if they fit."""

    def __init__(
        self, source: Source, path: str, array: "zarr.Array[Any]", desc: Desc, last: LastBand
    ) -> None:
        self._source, self._path, self._array = source, path, array
        self._desc, self._last = desc, last

    def __call__(self, out: Array, offset: int) -> None:
        desc, width, last = self._desc, self._desc.dtype.itemsize, self._last
        cell = self._band_shape(out.size)
        while out.size:
            element = np.unravel_index(offset // width, desc.shape)
            box = grid.box_at(map(int, np.floor_divide(element, cell)), desc.shape, cell)
            start = sum([side.start * step for side, step in zip(box, desc.strides, strict=True)])
            skip, nbytes = offset - start * width, math.prod(grid.extent(box)) * width
            part = out[: nbytes - skip]
            if part.size == nbytes:
                self._decode(box, part)
            else:
                with last.turn:
                    if last.key != (self._path, box):
                        last.key, last.data = None, np.empty(nbytes, np.uint8)
                        self._decode(box, last.data)
                        last.key = self._path, box
                    np.copyto(part, last.data[skip : skip + part.size])
            out, offset = out[part.size :], offset + part.size

    def _band_shape(self, wanted: int) -> Shape:
        desc = self._desc
        chunk = tuple(map(min, chunk_shape(self._array), desc.shape))
        axis = next((axis for axis, size in enumerate(chunk) if size > 1), len(chunk))
        row = Desc((*chunk[: axis + 1], *desc.shape[axis + 1 :]), desc.dtype)
        if row.nbytes > max(_MAX_BAND, wanted):
            return grid.cell_shape(desc, _MAX_BAND)
        return grid.cell_shape(desc, _BAND, row.shape)

    @functools.cached_property
    def _bounded(self) -> "zarr.Array[Any]":
        return bounded(self._array)

    def _decode(self, box: grid.Box, out: Array) -> None:
        array = self._array
        target = out.view(array.dtype.newbyteorder("=")).reshape(grid.extent(box))
        with self._source.unchanged(), self._source.reading(self._path, CorruptError):
            buffer = cpu.NDBuffer.from_numpy_array(target)
            self._bounded.get_basic_selection(box, out=buffer, prototype=cpu.buffer_prototype)


class ArrayMemory(LazyBuffer):
    """The bytes of `array`, which `open_array` made of `node`, as the row-major `desc`."""

    def __init__(
        self,
        source: Source,
        node: Node,
        array: "zarr.Array[Any]",
        desc: Desc,
        mode: str,
        last: LastBand,
    ) -> None:
        super().__init__(
            source.name, desc.nbytes, mode, _Bands(source, node.path, array, desc, last)
        )
        self._origin = source, node, desc
        if has_checksums(node.document):
            # For `Store.verify` alone. `fetch` calls a `check` that the class has, which would
            # decode each chunk twice, since decoding is what checks it.
            self.check = functools.partial(_decodes, weakref.proxy(self))  # type: ignore[method-assign]

    def reference(self) -> Reference | None:
        return None if self.mode == "c" else (_find, self._origin)


def _decodes(buffer: LazyBuffer) -> bool:
    buffer.try_decoding()
    return True


def _find(source: Source, node: Node, desc: Desc) -> ArrayMemory:
    with source.unchanged():
        return ArrayMemory(source, node, open_array(source, node), desc, "r", LastBand())

"""Writing a Zarr 3 group, a shard at a time."""

import collections
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.core.buffer import cpu
from zarr.core.sync import sync as wait
from zarr.storage import StorePath

from mmstore.contents.table import Contents, Item
from mmstore.copy.streaming import Streamed
from mmstore.errors import UnsupportedError
from mmstore.formats.base import row_major
from mmstore.formats.zarr import dtypes as dtypes  # registers them
from mmstore.formats.zarr import grid
from mmstore.formats.zarr.hierarchy import (
    MAX_DOCUMENT,
    Document,
    Hierarchy,
    array_document,
    encode,
    group_document,
)
from mmstore.formats.zarr.options import Options
from mmstore.formats.zarr.paths import join
from mmstore.formats.zarr.strings import Strings, take_strings
from mmstore.formats.zarr.targets import replacing
from mmstore.layout.desc import Desc
from mmstore.layout.dtypes import Array

_THREADS = 8
_IN_FLIGHT = 64 << 20  # bytes being encoded; Zarr needs about three times as many to do it

_Job = tuple[int, Callable[[], object]]


def write(contents: Contents, path: str, sync: bool, options: Mapping[str, Any]) -> None:
    """Put a group that holds `contents` in place of whatever Zarr is at `path`."""
    contents, strings = take_strings(contents)
    chosen, tree = Options.parse(options, path), Hierarchy(contents, strings)
    if (size := len(encode(tree.root))) > MAX_DOCUMENT:
        raise UnsupportedError(
            f"{path}: the names, structure and attributes take {size:,} bytes, past the limit of "
            f"{MAX_DOCUMENT:,}. Keep large values in arrays"
        )
    with replacing(path, sync=sync) as store:

        def jobs() -> Iterator[_Job]:
            for group in tree.groups:
                yield 0, partial(_describe, store, group, group_document())
            for array, item in tree.items.items():
                yield from _array_jobs(store, array, item, row_major(item), chosen)
            for array, text in strings.items():
                yield 0, partial(_write_strings, store, array, text, chosen)

        _run(jobs())
        _describe(store, "", tree.root)  # last, since it is what says that the rest is there


def _describe(store: Store, path: str, document: Document) -> None:
    wait(store.set(join(path, "zarr.json"), cpu.Buffer.from_bytes(encode(document))))


def _array(store: Store, path: str, document: Document) -> "zarr.Array[Any]":
    # Every chunk is written, so one that is missing has been lost.
    config: Any = {"write_empty_chunks": True, "order": "C"}
    return zarr.Array(zarr.AsyncArray(json.loads(encode(document)), StorePath(store, path), config))


def _write_strings(store: Store, path: str, strings: Strings, options: Options) -> None:
    shape = strings.values.shape
    document = array_document(Desc(shape), strings.attrs, shape, options.string_codecs())
    document.update(data_type="string", fill_value="")
    _describe(store, path, document)
    _array(store, path, document).set_basic_selection(
        ..., strings.values, prototype=cpu.buffer_prototype
    )


def _array_jobs(
    store: Store, path: str, item: Item, desc: Desc, options: Options
) -> Iterator[_Job]:
    dtype = desc.dtype
    cell, codecs = options.layout(desc)
    document = array_document(desc, item.attrs, cell, codecs)
    yield 0, partial(_describe, store, path, document)
    array = _array(store, path, document)
    runs = _Runs(Streamed(item.view, desc, []).slabs())
    for index in grid.indices(desc.shape, cell):
        box = grid.box_at(index, desc.shape, cell)
        shape = grid.extent(box)
        values = runs.take(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
        yield (
            values.nbytes,
            partial(array.set_basic_selection, box, values, prototype=cpu.buffer_prototype),
        )


class _Runs:
    """Cuts a stream of slabs anew."""

    def __init__(self, slabs: Iterator[Array]) -> None:
        self._slabs, self._rest = slabs, np.empty(0, np.uint8)

    def take(self, nbytes: int) -> Array:
        out, filled = np.empty(nbytes, np.uint8), 0
        while filled < nbytes:
            slab = self._rest if self._rest.size else next(self._slabs)
            part, self._rest = slab[: nbytes - filled], slab[nbytes - filled :]
            out[filled : filled + part.size] = part
            filled += part.size
        return out


def _run(jobs: Iterable[_Job]) -> None:
    """Run jobs side by side, and return or raise only once none is running.

    They are made on the caller's thread, whose transaction and CUDA stream say what the values are.
    """
    running: collections.deque[tuple[int, Future[object]]] = collections.deque()
    with ThreadPoolExecutor(_THREADS, "mmstore-io") as pool:
        for nbytes, job in jobs:
            running.append((nbytes, pool.submit(job)))
            # The next job is taken to be as large as this one.
            while running and (
                len(running) > _THREADS or sum([n for n, _ in running]) + nbytes > _IN_FLIGHT
            ):
                running.popleft()[1].result()
        for _, future in running:
            future.result()

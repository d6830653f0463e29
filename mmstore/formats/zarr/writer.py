"""Writing a Zarr 3 group a shard at a time: its options, its arrays, and what it may replace."""

import collections
import dataclasses
import errno
import json
import math
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import msgspec
import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.core.buffer import cpu
from zarr.core.sync import sync as wait
from zarr.storage import LocalStore, StorePath

from mmstore.contents.table import Contents, Item
from mmstore.copy.slabs import slabs_as
from mmstore.errors import UnsupportedError
from mmstore.files import fsspec as urls
from mmstore.files.stream import is_url
from mmstore.formats.base import row_major
from mmstore.formats.zarr import dtypes as dtypes  # registers them
from mmstore.formats.zarr.metadata import (
    MAX_DOCUMENT,
    RECORD,
    VERSION,
    Document,
    Hierarchy,
    Record,
    Strings,
    array_document,
    box_at,
    box_shape,
    cell_indices,
    cell_shape,
    codec,
    encode_document,
    group_document,
    take_strings,
)
from mmstore.formats.zarr.paths import MARKERS, METADATA, join
from mmstore.formats.zarr.stores import UrlStore
from mmstore.layout.desc import Desc, Shape
from mmstore.layout.dtypes import Array, dtype_name, is_narrow
from mmstore.system.atomic_directory import files_below, replacing_directory
from mmstore.system.names import is_reserved, verbatim
from mmstore.system.threads import release_workers, reserve_workers

# The levels of each compressor, and its default.
_LEVELS = {"zstd": (range(-7, 23), 1), "blosc": (range(10), 1), "gzip": (range(10), 1)}
_MAX_CHUNK = 1 << 30  # Blosc takes less than 2 GiB
_MAX_IN_SHARD = 1 << 16
_THREADS = 8
_IN_FLIGHT = 64 << 20  # bytes being encoded; Zarr needs about three times as many to do it
_Job = tuple[int, Callable[[], object]]
# A chunk in either version, one that Zarr was killed while writing, or a file manager's note.
_DISPOSABLE = re.compile(r"c|(c\.)?\d+(\.\d+)*|.*\.[0-9a-f]{32}\.partial|\.DS_Store|Thumbs\.db")


@dataclasses.dataclass(frozen=True, slots=True)
class Options:
    """Sizes are upper bounds, before compression. `None` turns compression or sharding off."""

    compression: str | None = "zstd"
    level: int | None = None
    chunk_bytes: int = 1 << 20
    shard_bytes: int | None = 32 << 20

    @classmethod
    def parse(cls, options: Mapping[str, Any], path: str) -> Self:
        """Return the options, or raise `UnsupportedError` that says what there is to choose."""

        def check(name: str, valid: bool, need: str) -> None:
            if not valid:
                raise UnsupportedError(
                    f"{path}: the Zarr option {name!r} must be {need}, got {getattr(self, name)!r}"
                )

        def check_number(name: str, allowed: range) -> None:
            value = getattr(self, name)
            need = f"an integer from {allowed[0]:,} to {allowed[-1]:,}"
            check(name, type(value) is int and value in allowed, need)

        names = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in options if name not in names]:
            raise UnsupportedError(
                f"{path}: Zarr has no option {unknown[0]!r}; its options are {', '.join(names)}"
            )
        self = cls(**options)
        check("compression", self.compression in [*_LEVELS, None], f"{', '.join(_LEVELS)} or None")
        if self.level is not None:
            check("level", self.compression is not None, "left out when there is no compression")
            check_number("level", _LEVELS[str(self.compression)][0])
        check_number("chunk_bytes", range(1, _MAX_CHUNK + 1))
        if self.shard_bytes is not None:
            check_number("shard_bytes", range(1, 1 << 40))
        return self

    def layout(self, desc: Desc) -> tuple[Shape, list[Document]]:
        """Return the shape of what each key holds, which is one row-major run, and the codecs."""
        chunk = cell_shape(desc, self.chunk_bytes)
        plain, checksum = codec("bytes", endian="little"), codec("crc32c")
        codecs = [plain, *self._compressor(desc.dtype.itemsize), checksum]
        room = min(self.shard_bytes or 0, Desc(chunk, desc.dtype).nbytes * _MAX_IN_SHARD)
        shard = cell_shape(desc, room, chunk)
        if shard == chunk:  # an index of one chunk would only cost a second read
            return chunk, codecs
        index = {"index_codecs": [plain, checksum], "index_location": "end"}
        return shard, [codec("sharding_indexed", chunk_shape=chunk, codecs=codecs, **index)]

    def string_codecs(self) -> list[Document]:
        """Return the codecs for an array of strings."""
        return [{"name": "vlen-utf8", "configuration": {}}, *self._compressor(1), codec("crc32c")]

    def _compressor(self, width: int) -> list[Document]:
        if self.compression is None:
            return []
        level = _LEVELS[self.compression][1] if self.level is None else self.level
        if self.compression == "blosc":
            shuffle = {"shuffle": "shuffle", "typesize": width, "blocksize": 0}
            return [codec("blosc", cname="zstd", clevel=level, **shuffle)]
        more = {"checksum": False} if self.compression == "zstd" else {}
        return [codec(self.compression, level=level, **more)]


def write(contents: Contents, path: str, sync: bool, options: Mapping[str, Any]) -> None:
    """Put a group that holds `contents` in place of whatever Zarr is at `path`."""
    for name, item in contents.items.items():
        if is_narrow(dtype := item.view.desc.dtype):
            raise UnsupportedError(
                f"{path}: tensor {name!r} has dtype {dtype_name(dtype)}, which Zarr lacks. "
                "Leave it out, or use another format"
            )
    contents, strings = take_strings(contents)
    chosen, tree = Options.parse(options, path), Hierarchy(contents, strings)
    if (size := len(encode_document(tree.root))) > MAX_DOCUMENT:
        raise UnsupportedError(
            f"{path}: the names, structure and attributes take {size:,} bytes, past the limit of "
            f"{MAX_DOCUMENT:,}. Keep large values in arrays"
        )
    with replacing(path, [*tree.groups, *tree.items, *strings], sync=sync) as store:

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
    wait(store.set(join(path, "zarr.json"), cpu.Buffer.from_bytes(encode_document(document))))


def _array(store: Store, path: str, document: Document) -> "zarr.Array[Any]":
    # Every chunk is written, so one that is missing has been lost.
    config: Any = {"write_empty_chunks": True, "order": "C"}
    return zarr.Array(
        zarr.AsyncArray(json.loads(encode_document(document)), StorePath(store, path), config)
    )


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
    runs = _Runs(slabs_as(item.view, desc))
    for index in cell_indices(desc.shape, cell):
        box = box_at(index, desc.shape, cell)
        shape = box_shape(box)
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
    workers: list[threading.Lock] = []
    try:
        reserve_workers(workers, _THREADS)
        with ThreadPoolExecutor(len(workers) or 1, "mmstore-io") as pool:
            for nbytes, job in jobs:
                if not workers:
                    job()
                    continue
                running.append((nbytes, pool.submit(job)))
                # The next job is taken to be as large as this one.
                while running and (
                    len(running) > len(workers)
                    or sum([n for n, _ in running]) + nbytes > _IN_FLIGHT
                ):
                    running.popleft()[1].result()
            for _, future in running:
                future.result()
    finally:
        release_workers(workers)


@contextmanager
def replacing(path: str, nodes: list[str], *, sync: bool) -> Iterator[Store]:
    """Give an empty store for `nodes`, which is what `path` holds if the block ends well."""
    if path.lower().endswith(".zip"):
        raise UnsupportedError(f"{path}: a Zarr is written as a directory; save it, then zip that")
    if is_url(path):
        import fsspec
        from fsspec.implementations.local import LocalFileSystem

        fs, inner = fsspec.url_to_fs(path)
        if not isinstance(fs, LocalFileSystem):
            yield _new_remote(path.rstrip("/"), fs, inner.rstrip("/"))
            return
        path = inner
    with replacing_directory(path, _check_directory, sync=sync) as new:
        _make_directories(root := verbatim(new), nodes, path)
        yield LocalStore(root)


def _make_directories(root: str, nodes: list[str], name: str) -> None:
    """Give each node a directory of its own, which Zarr would share if two names found one."""
    for node in sorted(filter(None, nodes), key=_creation_order):
        if is_reserved(node):
            raise UnsupportedError(
                f"{name}: a Zarr has a directory for each part of a name, and on this system none "
                f"can be called {node!r}. Rename it, or use another format"
            )
        try:
            os.mkdir(os.path.join(root, *node.split("/")))
        except FileExistsError:
            raise UnsupportedError(
                f"{name}: a Zarr has a directory for each part of a name, and this file system "
                f"takes {node!r} for that of another. Rename it, or use another format"
            ) from None


def _creation_order(node: str) -> tuple[int, bool]:
    # NTFS gives a long name an alias such as WEIGHT~2, but never one that is taken.
    return node.count("/"), "~" not in node.rpartition("/")[2]


def _check_directory(path: str) -> None:
    if not os.path.isdir(path):
        cause = "Not replacing a file with a Zarr directory. Choose another path, or remove it"
        raise FileExistsError(errno.EEXIST, cause, path)
    _check(path, files_below(path))


def _check(name: str, keys: Iterable[str]) -> None:
    """Refuse to delete anything but a Zarr."""
    keys = list(keys)
    if keys and set(MARKERS).isdisjoint(keys):
        cause = "Not replacing a directory that is not a Zarr. Choose another path, or remove it"
        raise FileExistsError(errno.EEXIST, cause, name)
    for key in keys:
        last = key.rpartition("/")[2]
        if last not in METADATA and not _DISPOSABLE.fullmatch(last):
            cause = f"Not replacing a Zarr that also holds {key!r}. Move that out of it first"
            raise FileExistsError(errno.EEXIST, cause, name)


def _new_remote(url: str, fs: Any, root: str) -> Store:
    """Return the store for a new group, whose root says that it is incomplete until it is not.

    Object storage cannot exchange two directories, so a failure would lose a group that is there.
    Only what an unfinished save has left is cleared.
    """
    top, record = f"{root}/zarr.json", Record(VERSION, complete=False)
    unfinished = encode_document(group_document({RECORD: msgspec.to_builtins(record)}))
    old = _files_below(fs, root, url)
    _check(url, [path.removeprefix(root).lstrip("/") for path in old])
    if old and (top not in old or urls.retried(url, lambda: fs.cat_file(top)) != unfinished):
        cause = (
            "Not replacing a Zarr at a URL, since a failure would lose both the old and the new. "
            "Choose another URL, or remove it first"
        )
        raise FileExistsError(errno.EEXIST, cause, url)
    for path in old:
        if path != top:
            urls.remove(fs, path, url)
    urls.retried(url, lambda: fs.pipe_file(top, unfinished))
    return UrlStore.from_url(url)


def _files_below(fs: Any, root: str, url: str) -> list[str]:
    """Not fsspec's `find`, which on most file systems takes a failed listing for an empty one."""
    files, folders = [], [root]
    for folder in folders:
        for entry in urls.listing(fs, folder, url):
            name = entry["name"]
            if entry["type"] != "directory" and not name.endswith("/"):
                files.append(name)
            elif name.rstrip("/") != folder:  # some servers list a folder in itself
                folders.append(name.rstrip("/"))
    return files

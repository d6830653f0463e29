"""`Store.as_zarr()`: a Zarr store whose chunks are a file's own bytes."""

import asyncio
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xxhash
from zarr.abc.store import ByteRequest
from zarr.core.buffer import Buffer as ZarrBuffer
from zarr.core.buffer import BufferPrototype, default_buffer_prototype

from mmstore.buffers.base import Buffer, Reference, View
from mmstore.buffers.lazy import LazyBuffer
from mmstore.buffers.slicing import subview
from mmstore.contents.table import Contents
from mmstore.copy.slabs import slabs_as
from mmstore.errors import MismatchError
from mmstore.formats.zarr import dtypes as dtypes  # registers them
from mmstore.formats.zarr.metadata import (
    Document,
    Hierarchy,
    array_document,
    box_at,
    cell_counts,
    cell_indices,
    cell_shape,
    codec,
    encode_document,
    group_document,
)
from mmstore.formats.zarr.paths import ancestors, join
from mmstore.formats.zarr.stores import ReadOnlyStore, as_slice
from mmstore.layout.desc import Desc, Shape, axis_order
from mmstore.layout.dtypes import Array, dtype_name, native_order
from mmstore.layout.tags import block_size
from mmstore.system.mmap import borrow

_CHUNK = 4 << 20  # large for Dask's cost per task, and small to repack for a few elements
_CHUNK_KEY = re.compile(r"c(/(0|[1-9][0-9]{0,18}))*")


class MappedStore(ReadOnlyStore):
    """A Zarr 3 group with an uncompressed array for each tensor.

    A chunk of a row-major tensor is a view of its mapping, and any other is repacked on request.
    """

    supports_listing = True

    def __init__(self, contents: Contents, reopen: Callable[[], Contents] | None = None) -> None:
        super().__init__()
        self._contents, self._reopen = contents, reopen
        self._tree = Hierarchy(contents)
        self._members: dict[str, list[str]] = {path: [] for path in ["", *self._tree.groups]}
        for path in [*self._tree.groups, *self._tree.items]:
            parent, _, name = path.rpartition("/")
            self._members[parent].append(name)

    def __repr__(self) -> str:
        return f"<Zarr store over {self._contents.name!r}>"

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, MappedStore):
            return self is other
        # A copy of the values is a store of its own.
        return self._places == other._places and all(place[-1] for place in self._places)

    def __hash__(self) -> int:
        return hash(tuple(self._tree.items))

    def __reduce__(self) -> tuple[Any, ...]:
        contents = self._contents
        buffers = dict.fromkeys([item.view.buffer for item in contents.items.values()])
        # Another process cannot find private changes, or those of an open transaction.
        if self._reopen and all(m.reference() or m.why_read_only() for m in buffers):
            return _reopened, (self._reopen, self._fingerprint)
        sent = {m: _Sent(m.reference() or (Buffer, (m.data,))) for m in buffers}
        items = {
            name: item._replace(view=item.view._replace(buffer=sent[item.view.buffer]))  # type: ignore[arg-type]
            for name, item in contents.items.items()
        }
        return MappedStore, (dataclasses.replace(contents, items=items),)

    async def get(
        self,
        key: str,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> ZarrBuffer | None:
        if text := self._metadata(key):
            data = np.frombuffer(text, np.uint8)
        elif chunk := self._chunk(key):
            data = await _chunk_bytes(*chunk)
        else:
            return None
        buffer = (prototype or default_buffer_prototype()).buffer
        return buffer.from_bytes(data[as_slice(byte_range, data.size)])  # type: ignore[arg-type]

    async def exists(self, key: str) -> bool:
        return bool(self._metadata(key) or self._chunk(key))

    async def getsize(self, key: str) -> int:
        if chunk := self._chunk(key):
            return chunk[1].nbytes
        return await super().getsize(key)

    def keys(self, prefix: str) -> Iterator[str]:
        for path in [*self._members, *self._tree.items]:
            start = f"{path}/" if path else ""
            if start.startswith(prefix) or prefix.startswith(start):
                yield from (key for key in self._keys_of(path) if key.startswith(prefix))

    def children(self, path: str) -> Iterable[str]:
        if path in self._members:
            return ["zarr.json", *self._members[path]]
        below = (key[len(path) + 1 :] for key in self.keys(f"{path}/"))
        return dict.fromkeys(key.partition("/")[0] for key in below)

    def _keys_of(self, path: str) -> Iterator[str]:
        yield join(path, "zarr.json")
        if item := self._tree.items.get(path):
            for index in cell_indices(item.view.desc.shape, _chunk_shape(item.view.desc)):
                yield "/".join([path, "c", *map(str, index)])

    def _metadata(self, key: str) -> bytes | None:
        if key == "zarr.json":
            return self._root
        path, _, name = key.rpartition("/")
        known = path and (path in self._members or path in self._tree.items)
        return encode_document(self._document(path)) if known and name == "zarr.json" else None

    def _document(self, path: str) -> Document:
        if path in self._members:
            return group_document()
        item = self._tree.items[path]
        desc = item.view.desc
        return array_document(
            desc, item.attrs, _chunk_shape(desc), [codec("bytes", endian="little")]
        )

    @functools.cached_property
    def _root(self) -> bytes:
        # xarray looks for the consolidated form first, and warns if there is none.
        nodes = {path: self._document(path) for path in [*self._tree.groups, *self._tree.items]}
        inline = {"kind": "inline", "must_understand": False, "metadata": nodes}
        return encode_document({**self._tree.root, "consolidated_metadata": inline})

    def _chunk(self, key: str) -> tuple[View, Desc] | None:
        """Return the elements that `key` holds, and the shape that they are padded to."""
        path = next((path for path in ancestors(key) if path in self._tree.items), None)
        if path is None or not _CHUNK_KEY.fullmatch(rest := key[len(path) + 1 :]):
            return None
        view = self._tree.items[path].view
        shape, cell = view.desc.shape, _chunk_shape(view.desc)
        index = [int(number) for number in rest.split("/")[1:]]
        if len(index) != len(shape) or not all(map(int.__lt__, index, cell_counts(shape, cell))):
            return None
        part = subview(view, [range(s.start, s.stop) for s in box_at(index, shape, cell)])
        assert part, "a chunk is made of whole blocks"
        return part, Desc(cell, native_order(view.desc.dtype))

    @functools.cached_property
    def _places(self) -> list[tuple[Any, ...]]:
        """What each tensor is, and the arguments that find its bytes if there are any."""
        places = []
        for name, item in self._contents.items.items():
            desc, buffer, offset = item.view
            where = reference[1] if (reference := buffer.reference()) else None
            places.append((name, desc.shape, dtype_name(desc.dtype), offset, where))
        return places

    @functools.cached_property
    def _fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(repr(self._places).encode())


@dataclasses.dataclass
class _Sent:
    """Stands for a buffer in a pickle, and unpickles as one."""

    reference: Reference

    def __reduce__(self) -> Reference:
        return self.reference


def _reopened(reopen: Callable[[], Contents], fingerprint: str) -> MappedStore:
    store = MappedStore(reopen(), reopen)
    # Zarr's arrays keep their metadata, and would read other tensors' bytes by it.
    if store._fingerprint != fingerprint:
        raise MismatchError(
            f"{store._contents.name}: tensors have been added, replaced or removed since as_zarr() "
            "was called. Call it again, or on a snapshot: mmstore.open(path, at=label)"
        )
    return store


@functools.lru_cache(1024)
def _chunk_shape(desc: Desc) -> Shape:
    """Return a shape that is made of whole blocks, and is close together in memory."""
    block = tuple([block_size(desc.blocks, axis) for axis in range(len(desc.shape))])
    cell = cell_shape(desc, _CHUNK, block, axis_order(desc))
    return tuple([max(1, min(sizes)) for sizes in zip(cell, desc.shape, strict=True)])


async def _chunk_bytes(part: View, chunk: Desc) -> Array:
    if part.desc == chunk and not isinstance(part.buffer, LazyBuffer):
        return borrow(part.buffer.lend_implicitly(part.offset, part.stop), writable=False)
    # Not the loop's own threads: if the source is a Zarr too, decoding it waits for one of them.
    thread = ThreadPoolExecutor(1, "mmstore-io")
    try:
        return await asyncio.wrap_future(thread.submit(_repacked, part, chunk))
    finally:
        thread.shutdown(wait=False)


def _repacked(part: View, chunk: Desc) -> Array:
    desc = Desc(part.desc.shape, chunk.dtype)
    data = np.concatenate(list(slabs_as(part, desc)))
    if desc == chunk:
        return data
    padded = np.zeros((*chunk.shape, chunk.dtype.itemsize), np.uint8)
    padded[tuple(map(slice, desc.shape))] = data.reshape(*desc.shape, -1)
    return padded.reshape(-1)
